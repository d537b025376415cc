"""All of a rank's experts as one autograd node, in which a back end may fuse what it can."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.autograd.matmul import wanted_parts
from ds_moe_npu.autograd.order import deliver_in_order
from ds_moe_npu.autograd.saved import cast_weight, load, save
from ds_moe_npu.backends.interface import Backend
from ds_moe_npu.backends.values import MLP, Piece, Stack, stacked
from ds_moe_npu.clock import Clock


@dataclass(frozen=True)
class Positions:
    """How the gradients of `MLP.stacks()` become those of `GroupedExperts.leaves`."""

    stacks: tuple[int | Sequence[int], ...]  # where among the leaves each one is
    transposed: frozenset[int]  # the leaves that store a weight as [in, out]
    unused: tuple[tuple[int, Tensor], ...]  # the leaves that are in no stack, such as a bias that is only returned

    def __len__(self) -> int:
        return len(self.stacks)


class GroupedExperts(NamedTuple):
    """An `MLP`, and its tensors as the inputs of an autograd node.

    `leaves` keeps the modules' order, as the expert-by-expert path does; `order.py` says why.
    """

    mlp: MLP
    leaves: tuple[Tensor, ...]
    positions: Positions

    @classmethod
    def of(cls, mlp: MLP, leaves: Sequence[Tensor], transposed: Sequence[Tensor] = ()) -> "GroupedExperts":
        """If some of the listed weights are `transposed`, call `oriented` before each use."""
        at = {id(leaf): index for index, leaf in enumerate(leaves)}
        stacks = tuple(at[id(s)] if isinstance(s, Tensor) else tuple(at[id(t)] for t in s) for s in mlp.stacks())
        used = {index for where in stacks for index in ([where] if isinstance(where, int) else where)}
        unused = tuple((index, leaves[index]) for index in at.values() if index not in used)
        return cls(mlp, tuple(leaves), Positions(stacks, frozenset(at[id(t)] for t in transposed), unused))

    @classmethod
    def expert_by_expert(cls, mlp: MLP) -> "GroupedExperts":
        """With the leaves as modules would list their parameters, followed by the stacks that are one tensor."""
        stacks = mlp.stacks()
        whole, listed = [s for s in stacks if isinstance(s, Tensor)], [s for s in stacks if not isinstance(s, Tensor)]
        leaves = (*itertools.chain.from_iterable(zip(*listed, strict=True)), *whole)
        end = len(leaves) - len(whole)
        singles, runs = itertools.count(end), (range(start, end, len(listed)) for start in itertools.count())
        at = tuple(next(singles) if isinstance(stack, Tensor) else next(runs) for stack in stacks)
        return cls(mlp, leaves, Positions(at, frozenset(), ()))

    def oriented(self) -> "GroupedExperts":
        """With every weight as [out, in]. The views must not outlive the call, since ZeRO moves the weights."""
        if not (transposed := self.positions.transposed):
            return self
        views = [leaf.t() if index in transposed else leaf for index, leaf in enumerate(self.leaves)]
        stacks = (views[at] if isinstance(at, int) else [views[i] for i in at] for at in self.positions.stacks)
        return self._replace(mlp=self.mlp.with_stacks(stacks))

    def cast(self, dtype: torch.dtype) -> MLP:
        """The `MLP` in the dtype of the tokens. That makes a copy only under autocast, and of wider adapters."""
        stacks = self.mlp.stacks()
        if all((stack if isinstance(stack, Tensor) else stack[0]).dtype == dtype for stack in stacks):
            return self.mlp
        return self.mlp.with_stacks(
            cast_weight(s, dtype) if isinstance(s, Tensor) else [cast_weight(t, dtype) for t in s] for s in stacks
        )


def wanted_stacks(positions: Positions, wants: Sequence[bool]) -> list[bool]:
    """Which of `MLP.stacks()` need a gradient, given which of `GroupedExperts.leaves` do."""
    return [wants[at] if isinstance(at, int) else any(map(wants.__getitem__, at)) for at in positions.stacks]


def spread_grads(stacks: Sequence[Stack | None], positions: Positions, wants: Sequence[bool]) -> list[Tensor | None]:
    """From one gradient for each stack to one for each leaf. An idle or unused one's is zero, never None."""
    grads: list[Tensor | None] = [None] * len(wants)
    for at, stack in zip(positions.stacks, stacks, strict=True):
        if stack is None:
            continue
        if isinstance(at, int):
            grads[at] = stacked(stack)
        else:
            for index, grad in zip(at, wanted_parts(stack, [*map(wants.__getitem__, at)]), strict=True):
                grads[index] = grad.t() if index in positions.transposed and grad is not None else grad
    for index, leaf in positions.unused:
        grads[index] = leaf.new_zeros(()).expand(getattr(leaf, "ds_shape", leaf.shape))
    return grads


class _ExpertMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, experts: GroupedExperts, piece: Piece, *_inputs: Tensor) -> Tensor:
        mlp = experts.cast(piece.tokens.dtype)
        output, kept = backend.mlp_forward(piece, mlp, keep=any(ctx.needs_input_grad))
        ctx.positions = experts.positions
        save(ctx, backend, mlp, kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (backend, mlp, kept), clock, wants = load(ctx), Clock(), ctx.needs_input_grad[5:]
        with clock.phase("experts.backward"):
            backward = backend.mlp_backward([kept], mlp, wanted_stacks(ctx.positions, wants))
            (grads,) = backward.take(grad)
        with clock.phase("experts.weight_gradients"):
            return None, None, None, *grads, *spread_grads(backward.weight_grads(), ctx.positions, wants)


def expert_mlp(backend: Backend, experts: GroupedExperts, piece: Piece) -> Tensor:
    """Each token's weighted sum of its experts' outputs, [T, H]."""
    if not torch.is_grad_enabled():
        return backend.mlp_forward(piece, experts.cast(piece.tokens.dtype), keep=False)[0]
    return deliver_in_order(_ExpertMLP.apply(backend, experts, piece, piece.tokens, piece.weights, *experts.leaves))
