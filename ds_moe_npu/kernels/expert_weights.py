"""The experts' weights as inputs of an autograd node, and handing them their gradients in one order on all ranks.

ZeRO-2 packs gradients into its buckets as they arrive, and adds up the replicas' buckets unchecked. Replicas can be on
different paths, for instance while the flops profiler has hooks on rank 0, and autograd leaves the order among one
node's parameters to the state of its queue.

A *stack* is one weight of all local experts. The *leaves* are the Parameters that the stacks consist of.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.kernels.backward import wanted_parts
from ds_moe_npu.kernels.indices import shape_of
from ds_moe_npu.kernels.mlp import MLP, Stack, stacked
from ds_moe_npu.utils.private import TORCH

_FIRST = 2**64 - 1  # autograd runs higher numbers first, and gives this one to every parameter


@functools.cache
def _accumulator() -> tuple[type, Callable[[Any, int], None]]:
    """The class of the nodes that take the parameters' gradients, and its method that sets a node's number."""
    accumulator = TORCH.get("_functions").AccumulateGrad
    return accumulator, TORCH.get("_set_sequence_nr", accumulator)


def deliver_in_order(output: Tensor) -> Tensor:
    """Make the Parameters of the node behind `output` get their gradients in the order of its inputs."""
    if output.grad_fn is not None:
        accumulator, set_number = _accumulator()
        leaves = [node for node, _ in output.grad_fn.next_functions if type(node) is accumulator]
        for node, number in zip(leaves, range(_FIRST, 0, -1), strict=False):
            set_number(node, number)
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
    """Return `rows`, the experts' input, and hold back the `parameters`' gradients until that input has its own.

    Experts that are many autograd nodes then deliver their gradients at once and in order, as one node does. With
    `zeros`, a parameter that was not used gets a gradient too, as ZeRO needs of every replica.
    """
    return deliver_in_order(_Hold.apply(zeros, rows, *(tensor for tensor in parameters if tensor.requires_grad)))


class LeafMap(NamedTuple):
    """Where each of `MLP.stacks()` is among a node's inputs, the leaves. It holds none of the stacks."""

    template: MLP  # with empty stacks
    stacks: tuple[int | Sequence[int], ...]  # the index of a stack that is one tensor, or those of a listed one
    transposed: frozenset[int] = frozenset()  # the leaves that store a weight as [in, out]
    unused: tuple[tuple[int, Tensor], ...] = ()  # the leaves in no stack, such as a bias that is only returned

    def mlp(self, leaves: Sequence[Tensor]) -> MLP:
        """With every weight as [out, in]. The views must not outlive the pass, since ZeRO moves the weights."""
        if self.transposed:
            leaves = [leaf.t() if index in self.transposed else leaf for index, leaf in enumerate(leaves)]
        take = leaves.__getitem__
        return self.template.with_stacks([take(at) if isinstance(at, int) else [*map(take, at)] for at in self.stacks])

    def wanted(self, wants: Sequence[bool]) -> list[bool]:
        """Which stacks need a gradient, given which leaves do."""
        return [wants[at] if isinstance(at, int) else any(map(wants.__getitem__, at)) for at in self.stacks]

    def leaf_grads(self, stacks: Sequence[Stack | None], wants: Sequence[bool]) -> list[Tensor | None]:
        """From one gradient for each stack to one for each leaf. An idle or unused one's is zero, never None."""
        grads: list[Tensor | None] = [None] * len(wants)
        for at, stack in zip(self.stacks, stacks, strict=True):
            if stack is None:
                continue
            if isinstance(at, int):
                grads[at] = stacked(stack)
            else:
                for index, grad in zip(at, wanted_parts(stack, [*map(wants.__getitem__, at)]), strict=True):
                    grads[index] = grad
        for index in self.transposed:
            if (grad := grads[index]) is not None:
                grads[index] = grad.t()
        for index, leaf in self.unused:
            grads[index] = leaf.new_zeros(()).expand(shape_of(leaf))
        return grads


class GroupedExperts(NamedTuple):
    """An `MLP`, and its tensors as the inputs of an autograd node.

    `leaves` keeps the modules' order, so that their gradients arrive as those of experts that run one by one do.
    """

    mlp: MLP
    leaves: tuple[Tensor, ...]
    known_map: LeafMap | None = None  # None if the leaves are `mlp.stacks()` themselves

    @classmethod
    def of(cls, mlp: MLP, leaves: Sequence[Tensor], transposed: Sequence[Tensor] = ()) -> "GroupedExperts":
        """If some of the listed weights are `transposed`, call `oriented` before each use."""
        at = {id(leaf): index for index, leaf in enumerate(leaves)}
        stacks = tuple(at[id(s)] if isinstance(s, Tensor) else tuple(at[id(t)] for t in s) for s in mlp.stacks())
        used = {index for where in stacks for index in ([where] if isinstance(where, int) else where)}
        unused = tuple((index, leaves[index]) for index in at.values() if index not in used)
        leaf_map = LeafMap(
            mlp.with_stacks(itertools.repeat(())), stacks, frozenset(at[id(t)] for t in transposed), unused
        )
        return cls(mlp, tuple(leaves), leaf_map)

    @classmethod
    def of_stacks(cls, mlp: MLP) -> "GroupedExperts":
        """For an MLP each of whose stacks is one tensor."""
        return cls(mlp, tuple(mlp.stacks()))  # type: ignore[arg-type]

    def leaf_map(self) -> LeafMap:
        """Only a backward pass needs it."""
        return self.known_map or LeafMap(self.mlp.with_stacks(itertools.repeat(())), tuple(range(len(self.leaves))))

    def oriented(self) -> "GroupedExperts":
        """With every weight as [out, in]."""
        leaf_map = self.leaf_map()
        return self._replace(mlp=leaf_map.mlp(self.leaves)) if leaf_map.transposed else self
