"""The rules of the `router` section: plain top-k on softmax or sigmoid scores, as today's models route."""

from typing import Any

import torch
from torch import Tensor, nn

from ds_moe_npu.config import RouterConfig
from ds_moe_npu.engine.balancing import Balancer, apply_keeping_fp32
from ds_moe_npu.kernels.indices import count_ids
from ds_moe_npu.layer.gate import Gate, Routing, balancing_loss, masked


class Router(Gate, Balancer):
    # [E] fp32, added to the scores when choosing but not when weighting. A name with "expert" would break saving.
    e_score_correction_bias: Tensor | None

    def adopt(self, rules: RouterConfig) -> None:
        self.rules, self.step_load, self.is_stepped = rules, 0, False
        bias = self.wg.weight.new_zeros(self.wg.out_features, dtype=torch.float32)
        self.register_buffer("e_score_correction_bias", bias if rules.balances_by("bias") else None)

    def _route(self, logits: Tensor, mask: Tensor | None, sequence_length: int) -> Routing:
        rules, experts = self.rules, logits.shape[1]
        scores = logits.softmax(dim=1) if rules.score == "softmax" else logits.sigmoid()
        chosen = self._apply_choice_hooks(self._eligible(scores.detach()).topk(self.k, dim=1).indices)
        ids, weights = masked(chosen, mask), scores.gather(1, chosen)
        counts = count_ids(ids, experts)
        l_aux = self._balancing_loss(scores, ids, counts, mask, sequence_length)
        if rules.z_loss:
            squares = logits.logsumexp(dim=1).square()
            mean = squares.sum() / max(len(squares), 1) if mask is None else (squares * mask).sum() / _at_least_1(mask)
            l_aux = l_aux + rules.z_loss * mean
        if self.e_score_correction_bias is not None and self.training:
            self.note_load(counts)
        if self.drop_tokens:
            ids = self._capacity().apply(ids, weights.detach(), experts, mask)
        if rules.normalize:
            weights = _normalised(weights)
        if rules.scale != 1:
            weights = weights * rules.scale
        if self.drop_tokens or mask is not None:
            weights = weights.masked_fill(ids < 0, 0)
        return Routing(ids, weights, counts, l_aux)

    def _eligible(self, scores: Tensor) -> Tensor:
        """The scores to choose by: biased, and -inf outside each token's best groups."""
        if self.e_score_correction_bias is not None:
            scores = scores + self.e_score_correction_bias
        if self.rules.num_groups is None or self.rules.top_groups is None:
            return scores
        grouped = scores.unflatten(1, (self.rules.num_groups, -1))
        # As in DeepSeek-V3, a group is as good as its two best experts together.
        merit = grouped.topk(min(2, grouped.shape[2]), dim=2).values.sum(dim=2)
        best = merit.topk(self.rules.top_groups, dim=1).indices
        outside = torch.zeros_like(merit).scatter_(1, best, 1) == 0
        return grouped.masked_fill(outside[:, :, None], -torch.inf).flatten(1)

    def _balancing_loss(self, scores: Tensor, ids: Tensor, counts: Tensor, mask: Tensor | None, length: int) -> Tensor:
        """Add up the chosen losses, each 1 for an even load. The result is in the graph even if there are none."""
        whole, each = self.rules.balances_by("aux_loss"), self.rules.balances_by("sequence")
        if not (whole or each) or len(scores) == 0:
            return scores[:0].sum()
        shares = scores if self.rules.score == "softmax" else _normalised(scores)
        if not each:
            return balancing_loss(shares, counts, mask, self.k)
        loss = self._sequence_loss(shares, ids, mask, length)
        return loss + balancing_loss(shares, counts, mask, self.k) if whole else loss

    def _sequence_loss(self, shares: Tensor, ids: Tensor, mask: Tensor | None, length: int) -> Tensor:
        tokens, experts = shares.shape
        sequence = torch.arange(tokens, dtype=torch.int32, device=ids.device)[:, None] // length
        bins = torch.where(ids < 0, -1, ids + sequence * experts)
        load = count_ids(bins, tokens // length * experts).view(-1, experts)
        totals = (shares if mask is None else shares * mask[:, None]).view(-1, length, experts).sum(dim=1)
        used = load.sum(dim=1) / self.k
        losses = (totals * load).sum(dim=1) * (experts / self.k) / used.clamp(min=1).square()
        return losses.sum() / _at_least_1(used > 0)

    def home(self) -> tuple[nn.Module, str]:
        return self, "e_score_correction_bias"

    def _apply(self, *args: Any, **kwargs: Any) -> "Router":
        return apply_keeping_fp32(*self.home(), super()._apply, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "step_load": 0, "is_stepped": False}


def _normalised(values: Tensor) -> Tensor:
    return values / (values.sum(dim=1, keepdim=True) + 1e-20)


def _at_least_1(flags: Tensor) -> Tensor:
    return flags.sum().clamp(min=1)
