"""What a schedule is asked to compute."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.config import MoEConfig
from ds_moe_npu.kernels.expert_weights import GroupedExperts, hold_gradients
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.kernels.mlp import MLP
from ds_moe_npu.utils.log import Fallback
from ds_moe_npu.utils.timers import Phase

_requires_grad = attrgetter("requires_grad")


class LocalExperts(NamedTuple):
    """This rank's experts: `grouped`, or else a differentiable `loop` over rows sorted by expert and their counts."""

    number: int
    parameters: Sequence[Tensor]  # in one order, whichever of the two they are
    grouped: GroupedExperts | None
    loop: "Callable[[Batch, Tensor, Sequence[int]], Tensor] | None" = None
    fallback: Fallback | None = None  # why they are not grouped
    mlp: MLP | None = None  # what they compute, if that is known


class Batch(NamedTuple):
    tokens: Tensor  # [T, H]
    ids: Tensor  # [T, K] int32 or int64 global expert ids; -1 marks a dropped slot
    weights: Tensor  # [T, K] fp32
    experts: LocalExperts
    dtype: torch.dtype  # that the experts compute in
    backend: Backend
    phase: Phase
    settings: MoEConfig
    layer: int = 0  # tells the layers of one group apart

    def needs_grad(self) -> bool:
        inputs = self.tokens, self.weights, *self.experts.parameters
        return torch.is_grad_enabled() and any(map(_requires_grad, inputs))

    def run_experts(self, rows: Tensor, tokens_per_expert: Sequence[int]) -> Tensor:
        """The unweighted outputs for rows that are sorted by expert. Those of grouped experts have no gradient."""
        experts, backend = self.experts, self.backend
        if experts.grouped is not None:
            mlp = backend.arrange(experts.grouped.mlp, self.dtype)
            return backend.mlp_rows(rows, backend.groups(tokens_per_expert, rows.device), mlp)
        assert experts.loop is not None
        # A rank whose experts are all idle cannot know another dtype, and the ranks must send the same one.
        return experts.loop(self, hold_gradients(rows, experts.parameters), tokens_per_expert).to(self.dtype)
