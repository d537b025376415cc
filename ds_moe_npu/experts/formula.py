"""What the probe saw an expert compute: a graph of terms, and parts of it as functions that can be run and compared."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Smooth, or bent at 0 only. So two formulas of these that agree on the probe's values are the same function.
_SMOOTH = ("add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "pow", "square", "exp")
_SMOOTH_ACTIVATIONS = ("sigmoid", "tanh", "erf", "silu", "gelu", "relu", "leaky_relu", "elu", "selu", "celu", "mish")
# These could hide between any values. A formula that has one is never taken for anything but itself.
_BENT = ("clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "relu6", "hardswish", "hardsigmoid", "softplus")

POINTWISE: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name, None) or getattr(functional, name) for name in (*_SMOOTH, *_SMOOTH_ACTIVATIONS, *_BENT)
}
POINTWISE["rdiv"] = Tensor.__rtruediv__


def _side_by_side(*parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=1)


# However the expert shapes its rows, here they are a matrix.
COLUMNWISE: dict[str, Callable[..., Tensor]] = {
    "columns": lambda rows, start, stop, step: rows[:, start:stop:step],
    "cat": _side_by_side,
}
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **POINTWISE,
    **COLUMNWISE,
    "matmul": torch.matmul,
    "t": torch.t,
    "sum": lambda rows: rows.sum(dim=0),
}


class NotAnMLP(Exception):
    """The message completes "the expert ..."."""


@dataclass(frozen=True, eq=False)
class Term:
    """One value: an operation on earlier terms and constants.

    The operation is a key of `_OPERATIONS`; or "input", "gradient" or "parameter", which are given; or "same", which
    marks where its argument enters an `autograd.Function`.
    """

    operation: str
    args: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    def plain(self) -> "Term":
        return self.args[0].plain() if self.operation == "same" else self


def walk(results: Sequence[Term], stop: Callable[[Term], bool]) -> Iterator[Term]:
    """Each term that `results` depend on, once and after its arguments. It does not look behind those that `stop`."""
    seen: set[Term] = set()

    def visit(term: Term) -> Iterator[Term]:
        if term not in seen:
            seen.add(term)
            for argument in () if stop(term) else term.args:
                if isinstance(argument, Term):
                    yield from visit(argument)
            yield term

    for result in results:
        yield from visit(result)


@dataclass(frozen=True)
class _Earlier:
    index: int  # among the inputs, followed by the steps' results


class _Step(NamedTuple):
    operation: str
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Formula:
    """A pure function of tensors. It holds nothing of the expert, and equal formulas compute the same."""

    steps: tuple[_Step, ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, inputs: Sequence[Term], results: Sequence[Term]) -> "Formula | None":
        """None if `results` depend on more than `inputs`."""
        at = {term: index for index, term in enumerate(inputs)}
        steps: list[_Step] = []
        for term in walk(results, inputs.__contains__):
            if term in at:
                continue
            if term.operation == "same":
                at[term] = at[term.args[0]]
            elif term.operation in _OPERATIONS:
                at[term] = len(inputs) + len(steps)
                args = tuple(_Earlier(at[each]) if isinstance(each, Term) else each for each in term.args)
                steps.append(_Step(term.operation, args, term.keywords))
            else:
                return None
        return cls(tuple(steps), tuple(at[term] for term in results))

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values = list(inputs)
        for operation, args, keywords in self.steps:
            given = (values[each.index] if isinstance(each, _Earlier) else each for each in args)
            values.append(_OPERATIONS[operation](*given, **dict(keywords)))
        return [values[index] for index in self.results]

    def uses(self, *operations: str) -> bool:
        return any(step.operation in operations for step in self.steps)

    def is_smooth(self) -> bool:
        return not self.uses(*_BENT)
