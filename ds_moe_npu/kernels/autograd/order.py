"""Handing the experts' parameters their gradients in one order, on every rank and on every path.

ZeRO-2 packs gradients into its buckets as they arrive, and adds up the replicas' buckets unchecked. Replicas can be on
different paths, for instance while the flops profiler has hooks on rank 0, and autograd leaves the order among one
node's parameters to the state of its queue.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.private import TORCH

_FIRST = 2**64 - 1  # autograd runs higher numbers first, and gives this one to every parameter


@functools.cache
def _accumulator() -> tuple[type, Callable[[Any, int], None]]:
    """The class of the nodes that take the parameters' gradients, and its method that sets a node's number."""
    accumulator = TORCH.get("_functions").AccumulateGrad
    return accumulator, TORCH.get("_set_sequence_nr", accumulator)


def deliver_in_order(output: Tensor) -> Tensor:
    """Rank the parameters that the node behind `output` takes, in the order in which it takes them."""
    if output.grad_fn is not None:
        accumulator, rank = _accumulator()
        leaves = [node for node, _ in output.grad_fn.next_functions if type(node) is accumulator]
        for node, number in zip(leaves, range(_FIRST, 0, -1), strict=False):
            rank(node, number)
    return output


class _Hold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, zeros: bool, rows: Tensor, *parameters: Tensor) -> Tensor:
        ctx.kinds = [(tensor.shape, tensor.dtype, tensor.device) if zeros else None for tensor in parameters]
        return rows.detach()  # and not a view, which nobody could change in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        zeros = (kind and torch.zeros((), dtype=kind[1], device=kind[2]).expand(kind[0]) for kind in ctx.kinds)
        return None, grad, *zeros


def hold_gradients(rows: Tensor, parameters: Iterable[Tensor], *, zeros: bool = False) -> Tensor:
    """Pass on the input of experts that are many nodes, so that they give their gradients as if they were one.

    This node runs after all of theirs in backward, and releases the `parameters` at once and in order. With `zeros`,
    one that took no part gets a gradient too, as ZeRO needs of every replica.
    """
    return deliver_in_order(_Hold.apply(zeros, rows, *(tensor for tensor in parameters if tensor.requires_grad)))
