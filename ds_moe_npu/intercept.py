"""Taking part in another library's work where it has no hook for that.

DeepSpeed's engine does not pass itself to a module, nor Trainer itself to a callback.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def calling(kind: type[T]) -> T | None:
    """The nearest object of this class whose method is running."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(found := frame.f_locals.get("self"), kind):
            return found
        frame = frame.f_back
    return None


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
