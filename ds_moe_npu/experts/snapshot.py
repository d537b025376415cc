"""Noticing, cheaply enough for every forward pass, that something which the experts read has changed.

`Reach` follows the names in the experts' code through their attributes, classes, closures and global variables. It does
not read the code of libraries, so it also says whether the experts call any that could have state of its own.

Given the lines that a trace has run, it reads only those. That is enough: for the experts to take another branch,
something that those lines read has to change first.
"""

import argparse
import builtins
import contextlib
import dis
import functools
import gc
import inspect
import io
import operator
import re
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from itertools import chain, pairwise
from logging import Logger
from numbers import Number
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from ds_moe_npu.experts.trace import ZERO3_LINEAR

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"}
# ZeRO-3 adds these to each module. They would make equal experts look different.
_ZERO3S_ATTRIBUTES = re.compile(r"ds_|(pre|post)_bwd_fn|applied_pre_backward|(all|_original|_external)_param")
_LITERALS = (type(None), type(...), bool, int, float, str, bytes, range, torch.dtype, torch.device)
# Objects that are compared as they are, and not looked into. Their methods may read more.
_CONSTANTS = (*_LITERALS, Number, np.bool_, Enum, PurePath, re.Pattern, Logger)
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, torch.jit.ScriptFunction)
_TABLES = ("_parameters", "_buffers", "_modules")
_CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque, tuple, frozenset)
_WRAPPERS = (CellType, MethodType, functools.partial, staticmethod, classmethod, property, slice)
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
# The garbage collector shows all that these hold.
_TRANSPARENT = frozenset({object, *_NAMESPACES, *_CONTAINERS, *_WRAPPERS})
# Formatting an object, or comparing two namespaces, reads attributes that the code does not name.
_FORMATTING, _COMPARING = {"format", "format_map", "str"}, {"__eq__", "count", "index"}
_IMMUTABLE_TYPE = 1 << 8  # the flag that most classes written in C have
_MAX_ITEMS = 1000  # of a container that is watched
_MAX_OBJECTS = 10_000  # that the experts have in common
# Their code is not read.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "torch_npu", "numpy", "deepspeed", "pydantic", "ds_moe_npu"}
_OUR_EXPERTS = ("ds_moe_npu.experts.", "ds_moe_npu.cli.")  # These define experts, which are read as a user's are.
# The qualified names of libraries' classes and functions whose results depend only on their arguments, on what `Reach`
# watches in them, or on the job's accelerator.
_PURE = re.compile(
    rf"""
    (math | torch\.nn\.(functional|modules) | torch\.autograd\.function | torch\._tensor | {ZERO3_LINEAR})\..*
    | torch\.(Tensor | __getattr__ | _VariableFunctionsClass\..* | _C\._nn\..* | _C\._FunctionBase)
    | torch\.(dtype | functional\.split | amp\.autocast_mode\.decorate_(fwd|bwd))
    | builtins\.(abs | bool | enumerate | float | int | isinstance | len | list | max | min | range | super | tuple)
    | builtins\.(hasattr | zip | \w+Error | (Base)?Exception)
    | os\.(_Environ | encode | decode)
    | collections\.abc\.((Mutable)?Mapping | Collection | Sized | Iterable | Container)
    | deepspeed\.accelerator\.\w+\.device_name
    """,
    re.VERBOSE,
)
_RANDOM = re.compile(r"(_?random|secrets|numpy\.random|torch\.random)\..*|torch\._C\.Generator|posix\.urandom")
# They are called without being named.
_ENTRY_POINTS = ("forward", "backward", "setup_context", "__call__", "__getattr__")
_NOT_CALLED_ON_INSTANCES = {"__init__", "__post_init__", "__setstate__", "__repr__"}
_SCRIPT_LOGIC = re.compile(
    r"prim::(?!Constant|ListConstruct|ListUnpack|Tuple)|aten::(size|numel|len|is_|detach|requires_grad)"
)


ExecutedLines = dict[CodeType, set[int]]  # for each function that was entered


@contextlib.contextmanager
def recording_lines(executed: ExecutedLines) -> Iterator[None]:
    """Note the functions that this thread enters, and the lines that it runs in those whose code `Reach` reads."""

    def on_call(frame: FrameType, _event: str, _argument: object) -> Any:
        lines = executed.setdefault(frame.f_code, set())

        def on_line(frame: FrameType, _event: str, _argument: object) -> Any:
            lines.add(frame.f_lineno)

        return on_line if _is_read(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}") else None

    debugger = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(debugger)


class Snapshot:
    """The identity of what some objects hold. A check is a few passes at C speed. Tensor values are not watched."""

    def __init__(self) -> None:
        self.objects: list[Any] = []  # all that each refers to
        self.dicts: list[Any] = []  # their keys, which the garbage collector leaves out
        self.sized: list[Any] = []  # how many items each has
        self.namespaces: list[Any] = []  # what each has under the name at the same index, if anything
        self.names: list[str] = []

    def take(self, *parts: "Snapshot") -> "Snapshot":
        """Note how things are now, those of `parts` included."""
        for field in ("objects", "dicts", "sized", "namespaces", "names"):
            getattr(self, field).extend(chain.from_iterable(getattr(part, field) for part in parts))
        self._sizes, self._values = self._look()
        return self

    def _look(self) -> tuple[list[int], list[Any]]:
        values = [*gc.get_referents(*self.objects), *chain(*self.dicts), *map(dict.get, self.namespaces, self.names)]
        return [len(values), *map(len, self.sized)], values

    def holds(self) -> bool:
        sizes, values = self._look()
        return sizes == self._sizes and all(map(operator.is_, values, self._values))

    def watch(self, namespace: dict[str, Any], names: Collection[str]) -> list[Any]:
        """Watch these names, and return their values."""
        self.namespaces += [namespace] * len(names)
        self.names += names
        return [*map(namespace.get, names)]


class Reach:
    """All that the code of some experts can read, or only its `executed` lines if those are given.

    Attributes:
        names: the attributes and strings that the code names.
        own: a snapshot of each expert's own state, which is what `deepcopy` would duplicate.
        shared: likewise for the classes, closures and global variables.
        keys: one for each expert. Experts with equal keys have equal state, and so compute the same.
        not_own: by id, what the experts hold and a copy of one should share: tensors, code, and what is never read.
        unwatched: the experts' own objects whose changes cannot be watched, such as arrays.
        is_complete: whether all that the code reads is watched. If not, only running an expert shows what it does now,
            and every attribute counts as read. Pass False to assume that from the start.
        reads_whole_objects: whether the code formats or compares objects. What that reads is not watched.
        obstacle: why the experts must run one by one whatever their trace shows, if they must.
    """

    def __init__(
        self, experts: Sequence[nn.Module], executed: ExecutedLines | None = None, *, is_complete: bool = True
    ) -> None:
        self.names, self.is_complete, self._executed = set(_ENTRY_POINTS), is_complete, executed
        self.reads_whole_objects = False
        # Code that a walk finds may name more, so it is repeated. The first expert usually shows all the code.
        for some in (experts[:1], experts):
            before = None
            while before != (len(self.names), self.is_complete):
                before = len(self.names), self.is_complete
                self._walk(some)
        for snapshot in (self.shared, *self.own):
            snapshot.take()

    def _walk(self, experts: Sequence[nn.Module]) -> None:
        self.own, self.shared, self.obstacle = [Snapshot() for _ in experts], Snapshot(), ""
        self.not_own: dict[int, Any] = {}
        self.unwatched: list[Any] = []
        self._classes: set[type] = {*_LITERALS, *_TRANSPARENT, type, ModuleType}
        self._parts: set[int] = set()  # the ids of the experts' own objects
        self._pending = self._attributes(Tensor)
        self.keys = [tuple(self._own_state(*each)) for each in zip(experts, self.own, strict=True)]
        seen: dict[int, Any] = {}
        while self._pending and not self.obstacle:
            value = self._pending.pop()
            if (value if type(value) is int else id(value)) in self._parts:  # a copy would not be found there
                self.obstacle = "has a part that its code also finds in a global variable, a class or a closure"
            elif issubclass(type(value), _CONSTANTS):
                self._add_class(type(value))
            elif id(value) not in seen:
                seen[id(value)] = value
                self._pending += self._shared_contents(value)
                if len(seen) > _MAX_OBJECTS:
                    self.obstacle = "can reach more code and state than can be watched"
        if self.names & _COMPARING:
            in_common = _count_namespaces(seen.values())
            self.reads_whole_objects |= any(in_common + _count_namespaces(own.objects) > 1 for own in self.own)

    def _own_state(self, expert: nn.Module, snapshot: Snapshot) -> Iterator[Any]:
        """Fill the snapshot, and yield a description of the state that is the same for a copy."""
        pending: list[Any] = [expert]
        order: dict[int, int] = {}
        for value in pending:
            kind = type(value)
            if issubclass(kind, (*_CONSTANTS, *_CODE)):
                self._pending += [] if kind in _LITERALS else [value]
                self.not_own[id(value)] = value
                yield kind, value
            elif id(value) in order:
                yield order[id(value)]
            elif issubclass(kind, Tensor):
                order[id(value)], self.not_own[id(value)] = len(order), value
                yield kind, value.shape
            elif issubclass(kind, torch.jit.ScriptModule):
                self.obstacle = "has TorchScript"
            elif (contents := self._contents(value, snapshot)) is None:
                self.unwatched.append(value)
                self.obstacle = f"holds state whose changes cannot be watched: {kind.__name__}"
            else:
                order[id(value)], namespace = len(order), _namespace(value)
                names = [name for name in namespace if name not in _TORCHS_ATTRIBUTES]
                names = [name for name in names if name in self.names or not _ZERO3S_ATTRIBUTES.match(name)]
                # Where the code is not all known, it may read an attribute without naming it.
                read = [name for name in names if name in self.names or not self.is_complete]
                snapshot.sized.append(namespace)
                snapshot.watch(namespace, names)
                self.not_own |= {id(each): each for name, each in namespace.items() if name not in _TABLES}
                pending += [*contents, *map(namespace.get, read)]
                yield kind, len(contents), *read
                if issubclass(kind, nn.Module):
                    snapshot.sized += map(namespace.get, HOOKS)
                    snapshot.objects += (tables := [namespace[name] for name in _TABLES])
                    pending += [part for table in tables for part in table.values()]
                    yield from map(tuple, tables)
        for value in pending:
            if id(value) in order and type(value) is not tuple:
                self._parts.add(id(value))
            if id(value) in order and not issubclass(type(value), Tensor):
                self.not_own.pop(id(value), None)

    def _contents(self, value: Any, snapshot: Snapshot) -> list[Any] | None:
        """Watch an object, and return what it holds apart from its `__dict__`. None if it may hold more."""
        self._add_class(kind := type(value))
        if not _is_transparent(kind) or (issubclass(kind, _CONTAINERS) and len(value) > _MAX_ITEMS):
            return None
        namespace = _namespace(value)
        snapshot.objects.append(value)
        if issubclass(kind, _CONTAINERS):
            snapshot.sized.append(value)
            snapshot.dicts += [value] if issubclass(kind, dict) else []
            return [*chain(*dict.items(value))] if issubclass(kind, dict) else [*value]
        skipped = {id(kind), id(namespace), *map(id, namespace.values())} if kind not in _WRAPPERS else ()
        return [each for each in gc.get_referents(value) if id(each) not in skipped]

    def _shared_contents(self, value: Any) -> list[Any]:
        """Watch something that the experts have in common, and return what their code may find in it."""
        kind, name = type(value), _qualified_name(value)
        if _RANDOM.fullmatch(name) or (issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)):
            self.obstacle = "draws random numbers" if _RANDOM.fullmatch(name) else "reads an iterator"
        if value is torch.is_inference_mode_enabled:  # a trace always runs outside that mode
            self.obstacle = "asks whether inference mode is on"
        if kind is torch.jit.ScriptFunction:  # no mode sees what it asks of a tensor
            if _SCRIPT_LOGIC.search(str(value.inlined_graph)):
                self.obstacle = "has a scripted function that is more than arithmetic"
            return []
        if value is get_accelerator:  # what counts is which of the accelerator's methods the code calls
            methods = (getattr(type(get_accelerator()), each, None) for each in self.names)
            return [*filter(inspect.isfunction, methods)]
        if kind is FunctionType:
            return self._function_contents(value, name)
        if kind is BuiltinFunctionType:
            self.is_complete &= _PURE.fullmatch(name) is not None
            return [] if isinstance(value.__self__, ModuleType | type) else [value.__self__]
        self._add_class(kind)
        if issubclass(kind, ModuleType):
            return self._attributes(value)
        if issubclass(kind, type):
            self._add_class(value)
            # The code may make an instance, and constructors are not read: they lead to much that no expert runs.
            constructor = getattr(value.__init__, "__globals__", None)
            self.is_complete &= constructor is None or _is_library(constructor.get("__name__", ""))
            return []
        if issubclass(kind, weakref.ref):
            return [value()]
        if issubclass(kind, Tensor | nn.Module) or (contents := self._contents(value, self.shared)) is None:
            self.is_complete = False
            return []
        if issubclass(kind, Mapping | weakref.WeakSet):  # such as `os.environ`
            contents += _namespace(value).values()
        return contents + self._attributes(value)

    def _function_contents(self, function: FunctionType, name: str) -> list[Any]:
        """Watch a function, and return its closure, its defaults, and the global variables and modules that it uses."""
        self.shared.objects.append(function)
        attributes = self._attributes(function)
        if self._executed is not None and function.__code__ not in self._executed:
            return attributes
        self.is_complete &= _is_pure(name)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure = [cell for variable, cell in cells if variable != "__class__"]  # that one is for `super()`
        if not _is_read(name):
            return closure
        names, variables, imports = _names_in(function.__code__, self._executed)
        if _compares_tensor_class(function.__code__):  # a trace's tensors have a class of their own
            self.obstacle = "compares the class of a tensor"
        self.names |= names | (variables & {"hasattr"})
        self.is_complete &= not (imports or _reads_unnamed(function.__code__))
        self.reads_whole_objects |= bool((names | variables) & _FORMATTING)
        found = self.shared.watch(function.__globals__, variables)
        found += self.shared.watch(vars(builtins), variables - function.__globals__.keys())
        defaults = function.__defaults__, function.__kwdefaults__
        return [*attributes, *closure, *defaults, *found, *map(sys.modules.get, imports)]

    def _add_class(self, cls: type) -> None:
        """Watch a class and its bases, and queue the methods and attributes that the code can use."""
        for base in () if cls in self._classes else set(cls.__mro__) - self._classes:
            self._classes.add(base)
            self.is_complete &= _is_pure(name := _qualified_name(base))
            if not _is_library(name):
                methods = {each for each, value in vars(base).items() if isinstance(value, FunctionType)}
                self.names |= {each for each in methods if each.startswith("__")} - _NOT_CALLED_ON_INSTANCES
            if not _is_library(name) or issubclass(base, nn.Module):
                self._pending += self._attributes(base)

    def _attributes(self, owner: Any) -> list[Any]:
        """Watch the attributes that the code names, and return their values."""
        namespace = gc.get_referents(vars(owner))[0] if isinstance(owner, type) else _namespace(owner)
        # A new attribute may hide one of a class. A module's new attribute matters only to code that asks for it.
        if not isinstance(owner, ModuleType) or "hasattr" in self.names:
            self.shared.sized.append(namespace)
        return self.shared.watch(namespace, self.names & namespace.keys())


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[tuple[CodeType, int | None, dis.Instruction]]:
    """The instructions of some code and of the functions and comprehensions in it, each with its code and line."""
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    own = [(code, lines.get(each.offset), each) for each in dis.get_instructions(code)]
    return own + [each for inner in code.co_consts if isinstance(inner, CodeType) for each in _instructions(inner)]


def _names_in(code: CodeType, executed: ExecutedLines | None) -> tuple[set[str], set[str], set[str]]:
    """The attributes and strings, the global variables and the imports of some code.

    An operator that formats or compares counts as the method that does the same.
    """
    names: set[str] = set()
    variables: set[str] = set()
    imports: set[str] = set()
    for owner, line, instruction in _instructions(code):
        if executed is not None and line not in executed.get(owner, ()):
            continue
        if re.search("FORMAT|MODULO", instruction.opname) or instruction.argrepr in ("%", "%="):
            names.add("format")
        elif instruction.opname in ("COMPARE_OP", "CONTAINS_OP"):
            names.add("__eq__")
        elif isinstance(instruction.argval, str | tuple):
            # The attributes in a `case` pattern are one tuple.
            operands = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            strings = [each for each in operands if isinstance(each, str)]
            if instruction.opname == "IMPORT_NAME":
                imports.update(strings)
            elif "GLOBAL" in instruction.opname:
                variables.update(strings)
            elif re.search("ATTR|METHOD|CONST|IMPORT_FROM", instruction.opname):
                names.update(strings)
    return names, variables, imports


def _count_namespaces(values: Iterable[Any]) -> int:
    """How many are namespaces, or a class that makes them."""
    return sum(issubclass(each if issubclass(type(each), type) else type(each), _NAMESPACES) for each in values)


def _compares_tensor_class(code: CodeType) -> bool:
    """Whether a line of this code is like `type(x) is Tensor`."""
    asking, naming = (
        {line for _, line, each in _instructions(code) if each.argval in words}
        for words in (("type", "__class__"), ("Tensor", "Parameter"))
    )
    return bool(asking & naming)


@functools.lru_cache(maxsize=1024)
def _reads_unnamed(code: CodeType) -> bool:
    """Whether this code may use an attribute that it does not name, or try one that does not exist yet."""
    instructions = [instruction for _, _, instruction in _instructions(code)]
    in_hasattr = False
    for previous, instruction in pairwise(instructions):
        in_hasattr |= previous.argval == "hasattr"
        if in_hasattr and "CALL" in instruction.opname:
            if previous.opname != "LOAD_CONST":
                return True
            in_hasattr = False
    return any(each.opname == "POP_EXCEPT" or each.argval == "__dict__" for each in instructions)


def _qualified_name(value: Any) -> str:
    """That of a module, class or function, or else of the object's class."""
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):  # a wrapper may have taken another function's names
        return f"{value.__globals__.get('__name__')}.{value.__code__.co_name}"
    named = value if isinstance(value, type | BuiltinFunctionType) else type(value)
    return f"{named.__module__ or 'builtins'}.{named.__qualname__}"


def _is_library(name: str) -> bool:
    return name.partition(".")[0] in _LIBRARIES and not name.startswith(_OUR_EXPERTS)


def _is_read(name: str) -> bool:
    """Whether `Reach` reads this function. The `forward` of torch's modules shows which attributes they use."""
    return not _is_library(name) or (name.startswith("torch.nn.") and name.endswith(".forward"))


def _is_pure(name: str) -> bool:
    """Whether this is code that `Reach` reads, or a library's that is known to have no state."""
    return not _is_library(name) or _PURE.fullmatch(name) is not None


def _is_transparent(kind: type) -> bool:
    """Whether no class written in C hides a part of its instances."""
    return all(
        not base.__flags__ & _IMMUTABLE_TYPE and not isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        for base in set(kind.__mro__) - _TRANSPARENT
    )


def _namespace(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
