"""Stopping an expert before it draws a random number from Python, NumPy or one of torch's generators.

All threads share those streams. A change in one therefore says nothing about the expert, and restoring it would give
another thread its numbers twice. So this looks at the code that the expert is about to run, in this thread alone.
"""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType, MethodType
from typing import Any, NoReturn

import numpy as np
import torch

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_NAMES = frozenset({"random", "numpy.random", "default_rng", "urandom"})


@contextlib.contextmanager
def no_random_numbers(refuse: Callable[[str], NoReturn]) -> Iterator[None]:
    """Inside, entering a function that names a generator calls `refuse`."""
    examined: set[CodeType] = set()

    def entering(frame: FrameType, _event: str, _argument: Any) -> None:
        if (code := frame.f_code) not in examined:
            examined.add(code)
            if not _NAMES.isdisjoint(code.co_names) or _reaches_generator(frame.f_globals, code.co_names):
                refuse("draws random numbers")

    debugger = sys.gettrace()
    sys.settrace(entering)
    try:
        yield
    finally:
        sys.settrace(debugger)


def _reaches_generator(namespace: dict[str, Any], names: tuple[str, ...]) -> bool:
    """Whether some chain of `names`, such as `utils.rng`, leads to a generator or to a method of one."""
    pending, seen = [namespace], set()
    while pending:
        attributes = pending.pop()
        for value in (attributes[name] for name in names if name in attributes):
            owner = value.__self__ if type(value) in (MethodType, BuiltinFunctionType) else value
            if issubclass(type(owner), _GENERATORS):
                return True
            if id(value) not in seen and type(value).__dictoffset__:
                seen.add(id(value))
                with contextlib.suppress(AttributeError):  # on Python 3.12, a `TypeVar` has an offset and no `__dict__`
                    pending.append(object.__getattribute__(value, "__dict__"))
    return False
