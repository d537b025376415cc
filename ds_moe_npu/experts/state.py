"""The state that a module's attributes lead to: which of it can be watched for a change, and which cannot."""

import functools
import random
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from enum import Enum
from logging import Logger
from numbers import Number
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

_DEPTH = 3  # as in `self.config.mlp.scale`
_CONSTANT = (type(None), Number, np.bool_, str, bytes, range, Enum, PurePath, re.Pattern, torch.dtype, torch.device)
# The probe refuses any use of a tensor's values. The others belong to the program, and not to one expert.
_OPAQUE = (Tensor, Logger, ModuleType, type, torch.jit.ScriptFunction)
_CONTAINERS = (dict, OrderedDict, defaultdict, list, set, deque, tuple, frozenset)
# Classes written in C that hide nothing from `_views`.
_TRANSPARENT = frozenset({object, SimpleNamespace, functools.partial, *_CONTAINERS})


class State:
    """All that can be reached from `roots`, without entering the objects in `known`.

    Attributes:
        views: live views into what can change in place, such as a list or a config object.
        hidden: objects whose changes the views would miss, such as a generator, an array, or a list nested too deeply.
        functions: those that have state of their own, in a closure or in default arguments.
        shared: what a copy need not, or cannot, duplicate.
    """

    def __init__(self, roots: Iterable[Any], known: Iterable[Any]) -> None:
        self.views: list[Iterable[Any]] = []
        self.hidden: list[Any] = []
        self.functions: list[FunctionType] = []
        self.shared: list[Any] = []
        self._seen = {id(value): value for value in known}
        level = list(roots)
        for depth in range(_DEPTH + 1):
            found: list[Iterable[Any]] = []
            for value in self._changeable(level):
                if depth < _DEPTH and (views := _views(value)) is not None:
                    found += views
                else:
                    self.hidden.append(value)
            self.views += found
            level = [value for view in found for value in view]

    def _changeable(self, values: Iterable[Any]) -> Iterator[Any]:
        """Looks through whatever cannot change itself, such as a tuple."""
        for value in values:
            kind = type(value)
            if issubclass(kind, _CONSTANT) or kind is object or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if value is random or value is np.random:
                self.hidden.append(value)
            elif kind is CellType:
                self.views.append(contents := _Fields(value, ["cell_contents"]))
                yield from self._changeable(contents)
            elif issubclass(kind, _OPAQUE):
                self.shared.append(value)
            elif issubclass(kind, tuple | frozenset):
                yield from self._changeable(value)
            elif kind is MethodType:
                yield from self._changeable([value.__self__])
            elif kind is BuiltinFunctionType:
                if not isinstance(value.__self__, ModuleType | type | None):  # a copy would keep the same owner
                    self.hidden.append(value)
            elif kind is FunctionType:
                cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
                held = [cell for name, cell in cells if name != "__class__"]
                # Most functions, such as `F.silu`, have no state. They must stay themselves in a copy.
                defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
                if held := [*held, *(each for each in defaults if not issubclass(type(each), _CONSTANT))]:
                    self.functions.append(value)
                    yield from self._changeable(held)
            else:
                yield value


class _Fields:
    """A live view of attributes that are not in a `__dict__`. One may be unset."""

    def __init__(self, owner: Any, names: list[str]) -> None:
        self._owner, self._names = owner, names

    def __iter__(self) -> Iterator[Any]:
        for name in self._names:
            try:
                yield getattr(self._owner, name)
            except (AttributeError, ValueError):
                yield None


def _views(value: Any) -> list[Iterable[Any]] | None:
    """Views of all that `value` holds, or None if it may hold more than they show."""
    kind = type(value)
    if any(_is_native(base) and base not in _TRANSPARENT for base in kind.__mro__):
        return None
    views: list[Iterable[Any]] = []
    if issubclass(kind, _CONTAINERS):
        views.append(dict.values(value) if issubclass(kind, dict) else value)
    if kind not in _CONTAINERS:
        members = (item for base in kind.__mro__ for item in vars(base).items())
        if slots := [name for name, member in members if type(member) is MemberDescriptorType and name[:2] != "__"]:
            views.append(_Fields(value, slots))
        if kind.__dictoffset__:
            views.append(vars(value).values())
    return views or None


def _is_native(kind: type) -> bool:
    return isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
