"""`Routing`, which every gate produces, its capacity limit, and converting it to and from DeepSpeed's forms.

DeepSpeed's gates return one of two. C is the capacity, and a position is a choice's row among the C of its expert.

Sparse: `(l_aux, C, E, ids [K, T], positions [K, T], weights [K, T], counts)`.
Dense: `(l_aux, weights [T, E, C], mask [T, E, C], counts)`.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.utils.private import DEEPSPEED

# What the installed DeepSpeed's layer passes to its gate after the tokens and the mask.
LAYER_ARGUMENTS = () if DEEPSPEED.is_before("0.19.4") else (True, False)


class Routing(NamedTuple):
    ids: Tensor  # [T, K] int64; -1 marks a slot that is dropped or masked
    weights: Tensor  # [T, K] fp32
    counts: Tensor  # [E] int64: this rank's choices, before dropping
    l_aux: Tensor


class Capacity(NamedTuple):
    """An expert takes `factor` times an even share of the tokens, and at least `minimum`."""

    factor: float
    minimum: int

    def rows(self, tokens: int, experts: int) -> int:
        # DeepSpeed rounds in fp32, and a capacity that is off by one would drop other tokens.
        share = np.ceil(np.float32(tokens / experts) * np.float32(self.factor))
        return int(max(min(share, 2**62), self.minimum))

    def apply(self, ids: Tensor, priority: Tensor, experts: int, mask: Tensor | None) -> Tensor:
        """Set to -1 the `ids` [T, K] that lose to others of a higher `priority` [T, K], which is positive."""
        tokens = ids.shape[0]
        most = min(self.rows(tokens, experts), tokens)
        chosen = ids.clamp(min=0)
        if mask is not None:
            priority = priority.masked_fill(ids < 0, 0)
        table = priority.new_zeros(tokens, experts).scatter_(1, chosen, priority)
        winners = table.topk(most, dim=0, sorted=mask is not None).indices
        # Ascend scatters floats on its vector cores, but booleans on a slow auxiliary CPU.
        kept = torch.zeros_like(table)
        if mask is None:
            kept.scatter_(0, winners, 1)
        else:
            used = mask.sum().float()
            limit = (used / torch.full_like(used, experts) * self.factor).ceil().clamp(min=min(self.minimum, tokens))
            room = (torch.arange(most, device=ids.device) < limit).to(kept.dtype)
            kept.scatter_(0, winners, room[:, None].expand_as(winners))
        return torch.where(kept.gather(1, chosen) > 0, ids, -1)


def by_position(ids: Tensor) -> Tensor:
    """Priorities that serve all first choices before any second, and earlier tokens first."""
    tokens, k = ids.shape
    return torch.arange(tokens * k, 0, -1, dtype=torch.float32, device=ids.device).view(k, tokens).t()


def masked(ids: Tensor, mask: Tensor | None) -> Tensor:
    return ids if mask is None else torch.where(mask[:, None], ids, -1)


def balancing_loss(probabilities: Tensor, counts: Tensor, mask: Tensor | None, k: int = 1) -> Tensor:
    """E / k times the sum, over the experts, of mean probability times share of the tokens. 0 without tokens."""
    tokens, experts = probabilities.shape
    if mask is None:
        return (probabilities.sum(dim=0) * counts).sum() * (experts / k / max(tokens, 1) ** 2)
    total = (probabilities * mask[:, None]).sum(dim=0)
    return (total * counts).sum() * (experts / k) / mask.sum().clamp(min=1).float().square()


@contextlib.contextmanager
def _unseen_by_checkpointing() -> Iterator[None]:
    """Hide saved tensors from checkpointing. A hook may be gone by the recomputation, which then would lack them."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        yield


def as_sparse(routing: Routing, capacity: Tensor) -> tuple[Any, ...]:
    ids, positions, weights = (part.t().contiguous() for part in (routing.ids, _positions(routing), routing.weights))
    return routing.l_aux, capacity, len(routing.counts), ids.int(), positions.int(), weights, routing.counts


@_unseen_by_checkpointing()
def as_dense(routing: Routing, capacity: Tensor) -> tuple[Any, ...]:
    ids, experts, rows = routing.ids, len(routing.counts), int(capacity)
    # A dropped choice goes to a spare column.
    columns = torch.where(ids < 0, experts * rows, ids * rows + _positions(routing))
    weights = routing.weights.new_zeros(len(ids), experts * rows + 1).scatter(1, columns, routing.weights)
    weights = weights[:, :-1].unflatten(1, (experts, rows))
    return routing.l_aux, weights, weights.bool(), routing.counts


@_unseen_by_checkpointing()
def from_deepspeed(result: Any, k: int, mask: Tensor | None) -> Routing:
    """Convert either of DeepSpeed's forms. `k` is the most experts that a token of the dense form may have."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 7):
        raise TypeError(
            "The gate should return 4 or 7 items, as DeepSpeed's TopKGate does. NPUMoE cannot run another kind."
        )
    if len(result) == 7:
        ids, weights = (torch.stack(list(result[item]), dim=1) for item in (3, 5))
    else:
        chosen = result[2].bool().any(dim=2)
        if (chosen.sum(dim=1) > k).any():
            raise ValueError(f"The gate gave a token more than k={k} experts. Set its attribute `k` to the most.")
        kept, ids = chosen.float().topk(k, dim=1)
        ids, weights = torch.where(kept > 0, ids, -1), result[1].sum(dim=2).gather(1, ids)
    ids = masked(ids.long().clamp(min=-1), mask)
    return Routing(ids, weights.masked_fill(ids < 0, 0), result[-1], result[0])


def _positions(routing: Routing) -> Tensor:
    """Each choice's position [T, K]. Up to k=2, all first choices come before any second; above, tokens go in order."""
    by_choice = routing.ids.shape[1] <= 2
    ids = routing.ids.t() if by_choice else routing.ids
    ordered, order = ids.flatten().sort(stable=True)
    runs = torch.arange(len(ordered), device=ids.device) - torch.searchsorted(ordered, ordered)
    positions = torch.empty_like(order).scatter_(0, order, runs).view(ids.shape).masked_fill(ids < 0, 0)
    return positions.t() if by_choice else positions
