"""Patching other libraries where they offer no hook, and noticing that a project has patched them.

DeepSpeed's engine does not pass itself to a module, nor Trainer itself to a callback.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any, TypeVar

from ds_moe_npu.utils.log import warn_once
from ds_moe_npu.utils.private import DEEPSPEED

T = TypeVar("T")
_REACHED = "_moe_npu_reached"


def calling(kind: type[T]) -> T | None:
    """The nearest object of this class whose method is running."""
    return next((found for found in _first_arguments("self") if isinstance(found, kind)), None)


def calling_class(kind: type[T]) -> type[T] | None:
    """The nearest subclass of this class whose class method is running."""
    classes = (found for found in _first_arguments("cls") if isinstance(found, type))
    return next((found for found in classes if issubclass(found, kind)), None)


def outermost_context() -> Any:
    """The node of the first autograd function that has been entered and is still running, or None."""
    return next((ctx for ctx in reversed([*_first_arguments("ctx")]) if hasattr(type(ctx), "next_functions")), None)


def _first_arguments(name: str) -> Iterator[Any]:
    """Yield the first argument of each running function that gives it this name, from the nearest outwards."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None:
        if frame.f_code.co_varnames[:1] == (name,):
            yield frame.f_locals.get(name)
        frame = frame.f_back


def by_name(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with the defaults and without `self`. A subclass's further keywords are kept."""
    _, *parameters = inspect.signature(method).parameters.values()
    defaults = {each.name: None if each.default is each.empty else each.default for each in parameters}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@contextlib.contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Inside, this one object has `value` in place of its attribute or method; or this dict, under this key."""
    values = owner if isinstance(owner, dict) else vars(owner)
    before = {name: values[name]} if name in values else {}
    values[name] = value
    try:
        yield
    finally:
        # Another thread must never find the name missing.
        if before:
            values.update(before)
        else:
            del values[name]


def wrap_in_place(function: Any, make_wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Make a function without a closure call `make_wrapper(stock)`, where `stock` is a copy of it as it was.

    This replaces its code, so it also reaches a program that already holds the function, imported or bound to a model.
    """

    def call(*args: Any, _wrapper: Callable[..., Any], **kwargs: Any) -> Any:
        return _wrapper(*args, **kwargs)

    stock = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    stock.__kwdefaults__, stock.__qualname__ = function.__kwdefaults__, function.__qualname__
    function.__code__, function.__kwdefaults__ = call.__code__, {"_wrapper": make_wrapper(stock)}
    function.__wrapped__ = stock


def is_original(owner: Any, name: str, home: str) -> bool:
    """Whether this function of a class or module is still the one that was written in the module `home`."""
    function = getattr(owner, name)
    # Some releases of DeepSpeed compile or script their gating functions.
    function = getattr(function, "_torchdynamo_orig_callable", function)
    if isinstance(scripted_name := getattr(function, "qualified_name", None), str):
        return scripted_name.endswith(f"{home}.{name}")
    # `functools.wraps` copies a function's name and module, but not its globals.
    return getattr(function, "__globals__", None) is vars(sys.modules[home]) and function.__name__ == name


def is_wrapped(engine: Any) -> bool:
    return _REACHED in vars(engine)


def wrap(engine: Any, wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """Replace methods of one engine by `wrapper(engine, method, *args, **kwargs)`. They must be in `DEEPSPEED`."""
    reached = vars(engine).setdefault(_REACHED, set())

    def call(name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        reached.add(name)
        return wrappers[name](engine, method, *args, **kwargs)

    for name in wrappers:
        if hasattr(engine, name):
            method = DEEPSPEED.get(name, engine)
            setattr(engine, name, functools.update_wrapper(functools.partial(call, name, method), method))
        elif DEEPSPEED.offers(name):
            warn_once(DEEPSPEED.lacks(name))


def confirm(engine: Any, name: str, *, vital: bool) -> None:
    """Warn if the engine has not called this wrapped method by now. Raise instead if it is `vital` to this model."""
    if name in vars(engine)[_REACHED]:
        return
    problem = DEEPSPEED.skips(name) if hasattr(engine, name) else DEEPSPEED.lacks(name)
    if vital:
        raise RuntimeError(problem)
    warn_once(problem)
