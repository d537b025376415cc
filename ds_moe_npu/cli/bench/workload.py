"""The weights and tokens that every implementation gets."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.cli.bench.cases import Case
from ds_moe_npu.dispatch import ExpertPlacement

SKEW = 0.6  # expert i's logit is lowered by SKEW * ln(i); on `fine` the busiest then gets 6 times the mean
MARGIN = 0.125  # by which chosen logits are raised, so that rounding cannot tie them with the others
LEAST_GAP = 2**-6  # below the last chosen logit, relative to it: twice what rounding both to bf16 can close
DRAWS = 1000


class Weights(NamedTuple):
    """A layer's matrices on one rank, each [out, in]: the one router, and those of each expert."""

    router: list[Tensor]
    gate: list[Tensor]
    up: list[Tensor]
    down: list[Tensor]


@dataclass(frozen=True)
class Workload:
    """One rank's part of a case: its tokens and its e experts."""

    case: Case
    rank: int
    router: Tensor  # [E, H]
    gate_up: Tensor  # [e, 2F, H], gate first
    down: Tensor  # [e, H, F]
    tokens: Tensor  # [1, T, H]
    output_grad: Tensor  # [1, T, H]

    @classmethod
    def make(cls, case: Case, device: torch.device, rank: int = 0) -> "Workload":
        shape, dtype = case.shape, getattr(torch, case.dtype)
        shared, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + rank)

        def matrices(rows: int, columns: int) -> Tensor:
            bound = (3 / columns) ** 0.5
            stack = torch.empty(shape.experts // case.ranks, rows, columns, dtype=dtype, device=device)
            for matrix in stack:
                matrix.copy_(torch.empty(rows, columns).uniform_(-bound, bound, generator=own))
            return stack

        # An identity gives the same logits in any precision. With more experts than features there is none.
        router = torch.eye(shape.experts, shape.hidden)
        if shape.experts > shape.hidden:
            router = functional.normalize(torch.randn(router.shape, generator=shared)).to(dtype).float()
        offsets = torch.randperm(shape.experts, generator=shared).add(1).log() * (-SKEW if case.skewed else 0)
        tokens = _clearly_routed(case, router, offsets - offsets.mean(), own)[None]
        output_grad = torch.randn(tokens.shape, generator=own)
        gate_up, down = matrices(2 * shape.width, shape.hidden), matrices(shape.hidden, shape.width)
        return cls(case, rank, *(tensor.to(device, dtype) for tensor in (router, gate_up, down, tokens, output_grad)))

    @property
    def experts(self) -> range:
        """The global ids of this rank's experts."""
        return ExpertPlacement(self.case.shape.experts, self.case.ranks).held_by(self.rank)

    def imbalance(self) -> float:
        """The busiest expert's share of this rank's tokens, over the mean."""
        shape = self.case.shape
        ids = route(self.tokens[0], self.router, shape.k)[0].cpu()
        return int(ids.flatten().bincount().max()) * shape.experts / ids.numel()


def route(tokens: Tensor, router: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Ids and fp32 weights, both [T, K], as DeepSpeed's gate gives them: normalised unless K is 1."""
    weights, ids = functional.linear(tokens.float(), router.float()).softmax(dim=1).topk(k)
    return ids, weights / weights.sum(dim=1, keepdim=True) if k > 1 else weights


def _clearly_routed(case: Case, router: Tensor, offsets: Tensor, generator: torch.Generator) -> Tensor:
    """Tokens [T, H] that go to the same experts whether an implementation computes the logits in bf16 or in fp32."""
    shape = case.shape
    tokens, pending = torch.empty(shape.tokens, shape.hidden), torch.arange(shape.tokens)
    for _ in range(DRAWS):
        drawn = torch.randn(len(pending), shape.hidden, generator=generator) + offsets @ router
        logits = drawn @ router.T
        drawn += torch.zeros_like(logits).scatter_(1, logits.topk(shape.k).indices, MARGIN) @ router
        tokens[pending] = drawn = drawn.to(getattr(torch, case.dtype)).float()
        if shape.k == shape.experts:
            return tokens
        last, runner_up = (drawn @ router.T).topk(shape.k + 1).values[:, -2:].unbind(dim=1)
        pending = pending[last - runner_up < LEAST_GAP * last.abs().clamp(min=1)]
        if len(pending) == 0:
            return tokens
    raise ValueError(f"H is {shape.hidden}, too few features to tell {shape.experts} experts apart. Raise it.")
