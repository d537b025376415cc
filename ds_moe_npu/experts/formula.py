"""What an expert was seen to compute: a graph of ATen operators, and parts of it as functions that can be compared."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Smooth, or bent at 0 only. So two formulas of these that agree on sample values are the same function.
_SMOOTH = ("add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "pow", "exp")
_SMOOTH_ACTIVATIONS = ("sigmoid", "tanh", "erf", "silu", "gelu", "relu", "leaky_relu", "elu", "celu", "mish")
# Their bends could lie between the sample values, so a formula with one is never replaced by a kernel's activation.
_BENT = ("clamp", "clamp_min", "clamp_max", "hardtanh", "hardswish", "hardsigmoid", "softplus")
POINTWISE = (*_SMOOTH, *_SMOOTH_ACTIVATIONS, *_BENT)


def _side_by_side(*parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=1)


# However the expert shapes its rows, here they are a matrix.
COLUMNWISE: dict[str, Callable[..., Tensor]] = {
    "columns": lambda rows, start, stop, step: rows[:, start:stop:step],
    "cat": _side_by_side,
}
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch.ops.aten, name) for name in (*POINTWISE, "mm", "t")},
    **COLUMNWISE,
    "sum": lambda rows: rows.sum(dim=0),
}
# Of the inputs, and of the gradient. The extremes show a backward that saturates.
_SCALES = ((1e-3, 1e-12), (1, 1), (4, 1), (1e2, 1e6), (1e6, 1e18))

Shape = tuple[int | None, ...]  # None stands for the number of rows


class NotAnMLP(Exception):
    """Why an expert cannot be grouped. The message completes the sentence "the expert ..."."""


@dataclass(frozen=True, eq=False)
class Term:
    """One value: an operation on earlier terms and constants.

    The operation is a key of `_OPERATIONS`; or "input", "gradient" or "parameter", which are given; or "same", for a
    view, copy or cast that keeps its argument's values.
    """

    operation: str
    shape: Shape
    args: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()
    has_gradient: bool = True  # whether autograd recorded the operation

    def plain(self) -> "Term":
        return self.args[0].plain() if self.operation == "same" else self

    def sources(self) -> list["Term"]:
        return [argument for argument in self.args if isinstance(argument, Term)]


def walk(
    results: Sequence[Term], sources: Callable[[Term], Sequence[Term]] = Term.sources, seen: set[Term] | None = None
) -> Iterator[Term]:
    """Each term that `results` depend on, once and after its `sources`."""
    seen = set() if seen is None else seen
    for term in results:
        if term not in seen:
            seen.add(term)
            yield from walk(sources(term), sources, seen)
            yield term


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
    def of(cls, inputs: Sequence[Term], results: Sequence[Term]) -> "Formula":
        at = {term: index for index, term in enumerate(inputs)}
        steps: list[_Step] = []
        for term in walk(results, lambda term: [] if term in inputs else term.sources()):
            if term in at:
                continue
            if term.operation == "same":
                at[term] = at[term.args[0]]
            elif term.operation in _OPERATIONS:
                at[term] = len(inputs) + len(steps)
                args = tuple(_Earlier(at[each]) if isinstance(each, Term) else each for each in term.args)
                steps.append(_Step(term.operation, args, term.keywords))
            else:
                raise NotAnMLP("has an autograd.Function that uses a tensor which is not among its arguments")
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


@functools.lru_cache(maxsize=64)
def is_derivative(forward: Formula, backward: Formula, shapes: tuple[Shape, ...]) -> bool:
    """Whether `backward` of the inputs and the output's gradient agrees with autograd on `forward`, in float64.

    `shapes` are those of the inputs, and then of the output. A function that takes a weight is tried on small ones.
    """
    narrow = any(len(shape) == 2 and None not in shape for shape in shapes)
    if not all(each.is_smooth() and not (narrow and each.uses(*COLUMNWISE)) for each in (forward, backward)):
        return False
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Shape, scale: float) -> Tensor:
        sizes = [7 if size is None else 5 if narrow else size for size in shape]
        return torch.randn(sizes, dtype=torch.float64, device="cpu", generator=generator) * scale

    for scale, grad_scale in _SCALES:
        inputs = [draw(shape, scale).requires_grad_() for shape in shapes[:-1]]
        grad = draw(shapes[-1], grad_scale)
        expected = torch.autograd.grad(forward(*inputs), inputs, grad, materialize_grads=True)
        for given, wanted in zip(backward(*inputs, grad), expected, strict=True):
            # Autograd sums a bias's gradient over the rows.
            if not (given.sum_to_size(wanted.shape) - wanted).abs().max() <= 1e-6 * wanted.abs().max():
                return False
    return True
