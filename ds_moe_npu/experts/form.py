"""Reading an MLP off an expert's trace: its linear layers, and the activation between them."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.experts.formula import COLUMNWISE, POINTWISE, Formula, NotAnMLP, Shape, Term, walk
from ds_moe_npu.kernels.mlp import ELEMENTWISE, Activation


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
