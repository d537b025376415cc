"""What a schedule is asked to do, and the part of it that needs no other rank."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.autograd.mlp import GroupedExperts, expert_mlp
from ds_moe_npu.autograd.permute import GatherRows, SumRows
from ds_moe_npu.backends.interface import Backend
from ds_moe_npu.clock import Clock


class LocalExperts(NamedTuple):
    """This rank's experts: `grouped`, or else a differentiable `loop` over rows sorted by expert and their counts."""

    number: int
    dtype: torch.dtype  # of their output
    parameters: Sequence[Tensor]
    grouped: GroupedExperts | None
    loop: Callable[[Tensor, Sequence[int]], Tensor] | None = None


class Batch(NamedTuple):
    tokens: Tensor  # [T, H]
    ids: Tensor  # [T, K] int64 global expert ids; -1 marks a dropped slot
    weights: Tensor  # [T, K] fp32
    experts: LocalExperts
    backend: Backend
    clock: Clock
    overlap: bool = True
    layer: int = 0  # tells the layers of one group apart

    def needs_grad(self) -> bool:
        inputs = (self.tokens, self.weights, *self.experts.parameters)
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)

    def compute(self, tokens: Tensor, ids: Tensor, weights: Tensor, sizes: Sequence[int]) -> Tensor:
        """Run this rank's experts on tokens that are here: `ids` are local, and `sizes` counts them."""
        backend, experts = self.backend, self.experts
        with self.clock.phase("experts"):
            layout = backend.sort_slots(ids, sizes)
            if experts.grouped is not None:
                return expert_mlp(backend, experts.grouped, layout, tokens.to(experts.dtype), weights)
            assert experts.loop is not None
            rows = experts.loop(GatherRows.apply(backend, layout, tokens), sizes)
            # A rank whose experts are all idle cannot know another dtype, and the ranks must send the same one.
            return SumRows.apply(backend, layout, rows.to(experts.dtype), weights)
