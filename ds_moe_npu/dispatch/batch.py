"""What a schedule is asked to do, and the part of it that needs no other rank."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.autograd.mlp import GroupedExperts, expert_mlp
from ds_moe_npu.autograd.order import hold_gradients
from ds_moe_npu.autograd.permute import Permute, SumRows
from ds_moe_npu.backends.interface import Backend
from ds_moe_npu.backends.values import MLP, Groups, Piece
from ds_moe_npu.clock import Clock
from ds_moe_npu.config import MoEConfig
from ds_moe_npu.log import Fallback


class LocalExperts(NamedTuple):
    """This rank's experts: `grouped`, or else a differentiable `loop` over rows sorted by expert and their counts."""

    number: int
    parameters: Sequence[Tensor]  # in one order, whichever of the two they are
    grouped: GroupedExperts | None
    loop: "Callable[[Batch, Tensor, Sequence[int]], Tensor] | None" = None
    fallback: Fallback | None = None
    mlp: MLP | None = None  # what they compute, if that is known
    dtype: torch.dtype = torch.float32  # of their output; the core works it out


class Batch(NamedTuple):
    tokens: Tensor  # [T, H]
    ids: Tensor  # [T, K] int32 or int64 global expert ids; -1 marks a dropped slot
    weights: Tensor  # [T, K] fp32
    experts: LocalExperts
    backend: Backend
    clock: Clock
    settings: MoEConfig
    layer: int = 0  # tells the layers of one group apart

    def needs_grad(self) -> bool:
        inputs = (self.tokens, self.weights, *self.experts.parameters)
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)

    def compute(self, piece: Piece) -> Tensor:
        """Run this rank's experts on tokens that are here."""
        backend, experts = self.backend, self.experts
        with self.clock.phase("experts"):
            if experts.grouped is not None:
                return expert_mlp(backend, experts.grouped, piece._replace(tokens=piece.tokens.to(experts.dtype)))
            rows, layout = Permute.apply(backend, piece.tokens, piece.keys, piece.sizes)
            return SumRows.apply(backend, layout, self.outputs(rows, piece.sizes), piece.weights)

    def outputs(self, rows: Tensor, sizes: Sequence[int]) -> Tensor:
        """The unweighted outputs for rows that are sorted by expert. Those of grouped experts have no gradient."""
        experts = self.experts
        if experts.grouped is not None:
            return self.backend.mlp_rows(
                rows, Groups.from_host(sizes, rows.device), experts.grouped.cast(experts.dtype)
            )
        assert experts.loop is not None
        # A rank whose experts are all idle cannot know another dtype, and the ranks must send the same one.
        return experts.loop(self, hold_gradients(rows, experts.parameters), sizes).to(experts.dtype)
