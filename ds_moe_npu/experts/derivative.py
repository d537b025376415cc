"""Checking that the backward of an `autograd.Function` is the derivative of its forward."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.experts.formula import COLUMNWISE, Formula, NotAnMLP
from ds_moe_npu.experts.symbol import Shape, Value

_ROWS, _NARROW = 7, 5
# Of the inputs, and of the gradient. The extremes show a backward that saturates.
_SCALES = ((1e-3, 1e-12), (1, 1), (4, 1), (1e2, 1e6), (1e6, 1e18))


class Claim(NamedTuple):
    """That `backward` of the inputs and the output's gradient gives the inputs' gradients under `forward`."""

    name: str
    forward: Formula
    backward: Formula
    shapes: tuple[Shape, ...]  # of the inputs, and then of the output

    @classmethod
    def of(cls, name: str, inputs: Sequence[Value], output: Value, grad: Value, grads: Sequence[Value]) -> "Claim":
        terms = [value.term for value in inputs]
        forward = Formula.of(terms, [output.term])
        backward = Formula.of([*terms, grad.term], [value.term for value in grads])
        if forward is None or backward is None:
            raise NotAnMLP(f"has an autograd.Function, {name}, that uses a tensor which is not among its arguments")
        for given, result in zip(inputs, grads, strict=True):
            # Autograd sums a bias's gradient over the rows.
            if given.shape != result.shape and not (result.is_rows and given.shape == result.shape[-1:]):
                raise _unproven(name)
        return cls(name, forward, backward, tuple(value.shape for value in (*inputs, output)))

    def check(self) -> None:
        if not _holds(self):
            raise _unproven(self.name)


def _unproven(name: str) -> NotAnMLP:
    return NotAnMLP(f"has an autograd.Function, {name}, whose backward is not shown to be the derivative")


@functools.lru_cache(maxsize=64)
def _holds(claim: Claim) -> bool:
    """Compare with autograd, in float64. A function that takes a weight is tried on small ones."""
    formulas = claim.forward, claim.backward
    narrow = any(len(shape) == 2 and isinstance(shape[0], int) for shape in claim.shapes)
    if not all(each.is_smooth() and not (narrow and each.uses(*COLUMNWISE)) for each in formulas):
        return False
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Shape, scale: float) -> Tensor:
        sizes = [(_NARROW if narrow else size) if isinstance(size, int) else _ROWS for size in shape[-2:]]
        return torch.randn(sizes, dtype=torch.float64, device="cpu", generator=generator) * scale

    # Activation checkpointing must not see these tensors.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), own_hooks:
        for scale, grad_scale in _SCALES:
            inputs = [draw(shape, scale).requires_grad_() for shape in claim.shapes[:-1]]
            grad = draw(claim.shapes[-1], grad_scale)
            expected = torch.autograd.grad(claim.forward(*inputs), inputs, grad, materialize_grads=True)
            for given, wanted in zip(claim.backward(*inputs, grad), expected, strict=True):
                if not (given.sum_to_size(wanted.shape) - wanted).abs().max() <= 1e-6 * wanted.abs().max():
                    return False
    return True
