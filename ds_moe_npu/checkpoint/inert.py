"""Reading and writing a pickle without importing or calling anything that it names.

A pickle is a recipe: look up this name, call it with these values, set that state. An `Inert` is the part of the recipe
that makes one object, noted and not followed. Written out again, it makes that object for a job that has its class.

Only the pickle module's Python classes let single instructions be replaced.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

import torch
from deepspeed.utils.tensor_fragment import fragment_address


class Step(NamedTuple):
    operands: tuple[Any, ...]
    instruction: bytes


class Inert:
    """An object, as the step that makes it and those that fill it."""

    def __init__(self, name: str, first: Step) -> None:
        self.name, self.steps = name, [first]

    def append(self, item: Any) -> None:
        self.steps.append(Step((item,), pickle.APPEND))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.steps.append(Step((key, value), pickle.SETITEM))

    def __repr__(self) -> str:
        return f"<{self.name}>"


class InertUnpickler(pickle._Unpickler):
    """`builders` has what to call in place of some names. One that returns `NotImplemented` leaves the object inert."""

    stack: list[Any]

    def __init__(self, file: IO[bytes], builders: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(file)
        self._builders = builders

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return Inert(f"{module}.{name}", Step((), pickle.GLOBAL + f"{module}\n{name}\n".encode()))

    def _make(self, instruction: bytes) -> None:
        arguments, maker = self.stack.pop(), self.stack.pop()
        build = self._builders.get(maker.name)
        made = build(*arguments) if build else NotImplemented
        is_inert = made is NotImplemented
        self.stack.append(Inert(f"{maker.name}()", Step((maker, arguments), instruction)) if is_inert else made)

    def _set_state(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Inert):
            target.steps.append(Step((state,), pickle.BUILD))
        elif isinstance(target, OrderedDict | fragment_address):
            vars(target).update(state)
        else:
            raise pickle.UnpicklingError(f"it sets the state of a {type(target).__name__}")

    dispatch = pickle._Unpickler.dispatch | {
        pickle.REDUCE[0]: lambda self: self._make(pickle.REDUCE),
        pickle.NEWOBJ[0]: lambda self: self._make(pickle.NEWOBJ),
        pickle.BUILD[0]: _set_state,
    }


class InertPickler(pickle._Pickler):
    write: Callable[[bytes], object]
    memo: dict[int, Any]

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        base: Any = super()
        if not isinstance(value, Inert) or id(value) in self.memo:
            base.save(value, save_persistent_id)
            return
        first, *others = value.steps
        self._write_step(first)
        if id(value) in self.memo:  # Its own arguments lead back to it, so it has been written among them.
            self.write(pickle.POP)
            base.save(value)
            return
        base.memoize(value)
        for step in others:
            self._write_step(step)

    def _write_step(self, step: Step) -> None:
        for operand in step.operands:
            self.save(operand)
        self.write(step.instruction)
