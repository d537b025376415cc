"""A copy of an expert for the probe to run, which cannot use any state that a `Snapshot` does not watch."""

import copy
from collections.abc import Callable
from itertools import chain
from types import CellType, FunctionType
from typing import Any, NoReturn

from torch import nn

from ds_moe_npu.experts.snapshot import Snapshot

# Python looks these up on the class. Any other operator raises a TypeError, which ends the probe as well.
_USES = ("getattribute", "setattr", "call", "bool", "eq", "hash", "repr", "len", "iter", "next", "getitem", "setitem")


def twin_of(expert: nn.Module, refuse: Callable[[str], NoReturn]) -> nn.Module:
    """It shares the expert's tensors. What cannot be watched is replaced by an object whose use calls `refuse`.

    So an expert may carry such state, for instance deep in a config object, as long as it does not compute with it.
    """
    snapshot = Snapshot(expert)
    for value in snapshot.class_state.hidden:
        refuse(_reason(value))
    state = snapshot.state
    memo: dict[int, Any] = {id(value): value for value in chain(expert.parameters(), expert.buffers(), state.shared)}
    memo |= {id(value): _tripwire(_reason(value), refuse) for value in state.hidden}
    # `deepcopy` leaves a function as it is, and the probe would then change the expert's own closure.
    cells = {id(cell): CellType() for function in state.functions for cell in function.__closure__ or ()}
    for function in state.functions:
        closure = tuple(cells[id(cell)] for cell in function.__closure__ or ())
        memo[id(function)] = FunctionType(function.__code__, function.__globals__, function.__name__, None, closure)
    twin = copy.deepcopy(expert, memo)
    for function in state.functions:
        own = memo[id(function)]
        own.__defaults__, own.__kwdefaults__ = copy.deepcopy((function.__defaults__, function.__kwdefaults__), memo)
        vars(own).update(vars(function))
        for cell in function.__closure__ or ():
            cells[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
    return twin


def _reason(value: Any) -> str:
    return f"holds state whose changes cannot be watched: {type(value).__name__}"


def _tripwire(reason: str, refuse: Callable[[str], NoReturn]) -> object:
    return type("Tripwire", (), {f"__{use}__": lambda *_, **__: refuse(reason) for use in _USES} | {"__slots__": ()})()
