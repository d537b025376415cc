"""What every routing rule produces, and the capacity limit that they share. Nothing here waits for the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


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
