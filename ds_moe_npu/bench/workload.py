"""The weights and tokens that every contender gets."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ds_moe_npu.bench.cases import Case

SKEW = 0.6  # expert i's logit is lowered by SKEW * ln(i); on `fine` the busiest then gets 6 times the mean
MARGIN = 0.125  # by which chosen logits are raised, so that rounding cannot tie them with the others


@dataclass(frozen=True)
class Workload:
    """One rank's view of a case.

    Some contenders compute the logits in bf16 and others in fp32, which would send some tokens to different experts.
    So a token's first E features are its logits, and the router's weight is an identity: exact in any precision.
    """

    case: Case
    rank: int
    router: Tensor  # [E, H]
    gate_up: Tensor  # [E, 2F, H], gate first
    down: Tensor  # [E, H, F]
    tokens: Tensor  # [1, T, H]
    output_grad: Tensor  # [1, T, H]

    @classmethod
    def make(cls, case: Case, device: torch.device, rank: int = 0) -> "Workload":
        shape, dtype = case.shape, getattr(torch, case.dtype)
        shared, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + rank)

        def matrices(rows: int, columns: int) -> Tensor:
            bound = (3 / columns) ** 0.5
            return torch.empty(shape.experts, rows, columns).uniform_(-bound, bound, generator=shared)

        tokens, output_grad = (torch.randn(1, shape.tokens, shape.hidden, generator=own) for _ in range(2))
        logits = tokens[0, :, : shape.experts]
        if case.skewed:
            logits -= SKEW * torch.randperm(shape.experts, generator=shared).add(1).log()
        logits += torch.zeros_like(logits).scatter_(1, logits.topk(shape.k).indices, MARGIN)
        router = torch.eye(shape.experts, shape.hidden)
        gate_up, down = matrices(2 * shape.width, shape.hidden), matrices(shape.hidden, shape.width)
        return cls(case, rank, *(tensor.to(device, dtype) for tensor in (router, gate_up, down, tokens, output_grad)))

    def imbalance(self) -> float:
        """The busiest expert's share of this rank's tokens, over the mean."""
        shape = self.case.shape
        choices = self.tokens[0, :, : shape.experts].float().topk(shape.k).indices
        return int(choices.flatten().bincount().max()) * shape.experts / choices.numel()
