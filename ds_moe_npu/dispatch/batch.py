"""What a schedule is asked to compute."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.config import MoEConfig
from ds_moe_npu.kernels.autograd import GroupedExperts, hold_gradients, unfused_mlp
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.kernels.mlp import MLP
from ds_moe_npu.utils.log import Fallback
from ds_moe_npu.utils.timers import Phase

_requires_grad = attrgetter("requires_grad")


class LocalExperts(NamedTuple):
    """This rank's experts: `grouped`, or else a differentiable `loop` over rows sorted by expert and their counts."""

    number: int  # how many this rank holds
    parameters: Sequence[Tensor]  # in the same order, whether they are grouped or not
    grouped: GroupedExperts | None
    loop: "Callable[[Batch, Tensor, Sequence[int]], Tensor] | None" = None
    fallback: Fallback | None = None  # why they are not grouped
    mlp: MLP | None = None  # what they compute, if that is known


class Batch(NamedTuple):
    """The checked arguments of one pass. T is this rank's tokens, K the experts per token, and H the hidden size."""

    tokens: Tensor  # [T, H]
    ids: Tensor  # [T, K] int32 or int64 global expert ids; -1 marks a dropped slot
    weights: Tensor  # [T, K] fp32
    experts: LocalExperts
    dtype: torch.dtype  # that the experts compute in
    backend: Backend
    phase: Phase  # `with phase("name")` marks a step for profilers and timers
    settings: MoEConfig
    layer: int = 0  # tells the layers of one group apart

    def needs_grad(self) -> bool:
        inputs = self.tokens, self.weights, *self.experts.parameters
        return torch.is_grad_enabled() and any(map(_requires_grad, inputs))

    def run_experts(self, rows: Tensor, tokens_per_expert: Sequence[int]) -> Tensor:
        """Compute the unweighted outputs of rows that are sorted by expert, under ordinary autograd."""
        experts, grouped = self.experts, self.experts.grouped
        rows = hold_gradients(rows, experts.parameters, zeros=bool(grouped and grouped.leaf_map().unused))
        if grouped is not None:
            return unfused_mlp(self.backend, grouped.mlp, rows.to(self.dtype), tokens_per_expert)
        assert experts.loop is not None
        # All ranks must send one dtype, and a rank whose experts are idle cannot learn which one they would return.
        return experts.loop(self, rows, tokens_per_expert).to(self.dtype)
