"""What an expert was seen to compute, and reading an MLP off that.

A trace is a graph of `Term`s. A part of it becomes a `Formula`, which can be run and compared. `form_of` finds the
linear layers in the graph, and the activation between them.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.kernels.mlp import ELEMENTWISE, Activation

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


class Linear(NamedTuple):
    weight: int  # the index among the expert's Parameters
    bias: int | None
    shape: Shape
    transposed: bool  # the weight is stored as [in, out]


@dataclass(frozen=True)
class OwnActivation:
    """An activation that no kernel has, run operator by operator on the up projections' concatenated results."""

    formula: Formula
    ups: int
    in_fp32: bool

    def __call__(self, pre: Tensor) -> Tensor:
        pre = pre.to(torch.promote_types(pre.dtype, torch.float32)) if self.in_fp32 else pre
        return self.formula(*(pre.chunk(self.ups, dim=-1) if self.ups > 1 else [pre]))[0].contiguous()


class Form(NamedTuple):
    """The MLP that an expert computes."""

    linears: list[Linear]  # the one or two up projections, gate first, and then the down projection
    activation: Activation

    def signature(self) -> tuple[object, ...]:
        """What experts must have in common to be grouped."""
        return self.activation, [(each.shape, each.bias is None, each.transposed) for each in self.linears]


def form_of(output: Term, in_fp32: bool) -> Form:
    """The MLP that computes `output`. An activation that no kernel has will run `in_fp32`, or in the rows' dtype."""
    if (last := _linear(output.plain()) or _scaled_linear(output.plain())) is None:
        raise _outside(output.plain())
    hidden, down = last
    ups: dict[Term, Linear] = {}
    for term in walk([hidden], lambda term: [] if _linear(term) else term.sources()):
        if (found := _linear(term)) is not None:
            if (source := found[0].plain()).operation != "input":
                deeper = any(each.operation == "mm" for each in walk([source]))
                raise NotAnMLP("has more linear layers than an MLP") if deeper else _outside(source)
            ups[term] = found[1]
        elif term.operation == "input":
            raise _outside(term)
        elif term.operation == "parameter":
            raise NotAnMLP("has a Parameter in its activation, or a weight that is not a plain Parameter")
        elif term.operation not in (*POINTWISE, *COLUMNWISE, "same"):
            raise NotAnMLP(f"uses {term.operation} in its activation")
    if len(ups) > 2:
        raise NotAnMLP("has more linear layers than an MLP")
    width, *others = {up.shape[up.transposed] for up in ups.values()}
    if others:
        raise NotAnMLP("has up projections of different widths")
    if not width:
        raise NotAnMLP("has a linear layer without outputs")
    formula, linears = Formula.of(list(ups), [hidden]), list(ups.values())
    activation, order = _kernel_activation(formula, len(ups), width) or (
        Activation(OwnActivation(formula, len(ups), in_fp32)),
        1,
    )
    return Form([*linears[::order], down], activation)


def _outside(term: Term) -> NotAnMLP:
    """The refusal for a term that stands before the first linear layer or after the last."""
    if term.operation == "input":
        return NotAnMLP("is not two linear layers around an activation")
    if term.operation == "mm":
        return NotAnMLP("has a linear layer whose weights are not plain Parameters")
    return NotAnMLP(f"uses {term.operation} outside the activation")


def _linear(term: Term) -> tuple[Term, Linear] | None:
    """The input and the layer, if `term` is rows times a Parameter, with or without a Parameter added."""
    if term.operation == "add" and term.keywords in ((), (("alpha", 1),)) and len(term.args) == 2:
        for product, added in (term.args, term.args[::-1]):
            if (bias := _parameter(added)) is not None and len(added.shape) == 1 and isinstance(product, Term):
                found = _linear(product.plain()) if product.plain().operation == "mm" else None
                return found and (found[0], found[1]._replace(bias=bias))
    if term.operation != "mm":
        return None
    rows, matrix, transposed = term.args[0], term.args[1].plain(), True
    while matrix.operation == "t":
        matrix, transposed = matrix.args[0].plain(), not transposed
    return None if (weight := _parameter(matrix)) is None else (rows, Linear(weight, None, matrix.shape, transposed))


def _scaled_linear(term: Term) -> tuple[Term, Linear] | None:
    """Like `_linear`, for a layer without a bias times a number. The number is moved to the layer's input."""
    if term.operation == "mul" and len(term.args) == 2:
        for product, factor in (term.args, term.args[::-1]):
            found = _linear(product.plain()) if isinstance(product, Term) and not isinstance(factor, Term) else None
            if found is not None and found[1].bias is None:
                return Term("mul", found[0].shape, (found[0], factor)), found[1]
    return None


def _parameter(argument: object) -> int | None:
    return (
        argument.plain().args[0] if isinstance(argument, Term) and argument.plain().operation == "parameter" else None
    )


def _sample_values(width: int, seed: int) -> Tensor:
    """[rows, width] in float64: half of the rows near 0, and half spread over 33 orders of magnitude."""
    shape = (2, max(1024 // width, 1), width)
    first, second = torch.rand(shape, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(seed))
    return torch.cat([(first - 0.5) * 16, (first - 0.5).sign() * 10 ** (second * 33 - 3)])


@functools.lru_cache(maxsize=64)
def _kernel_activation(formula: Formula, ups: int, width: int) -> tuple[Activation, int] | None:
    """The kernels' activation that computes the same, and whether it takes the ups in order (1) or reversed (-1)."""
    parts = [_sample_values(width, seed) for seed in range(1, ups + 1)]
    (hidden,) = formula(*parts)
    gated = ups * width == 2 * hidden.shape[1]
    if not formula.is_smooth() or not (gated or (ups, width) == (1, hidden.shape[1])):
        return None
    for order in (1, -1)[:ups]:
        pre = torch.cat(parts[::order], dim=1)
        scale = torch.mul(*pre.abs().chunk(2, dim=1)) if gated else pre.abs()
        for name in ELEMENTWISE:
            for gate_last in (False, True) if gated and ups == 1 else (False,):
                activation = Activation(name, gated, gate_last)
                expected = activation(pre)
                if ((hidden - expected).abs() <= 1e-7 * (expected.abs() + scale)).all():
                    return activation, order
    return None
