"""The rules of the `router` section: plain top-k on softmax or sigmoid scores, as today's models route."""

from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.backends.values import count_ids
from ds_moe_npu.config import RouterConfig
from ds_moe_npu.dispatch.recomputation import is_recomputation
from ds_moe_npu.routing.gate import Gate
from ds_moe_npu.routing.routes import Routing, balancing_loss, masked


class Router(Gate):
    rules: RouterConfig
    # [E] fp32, added to the scores when choosing but not when weighting. A name with "expert" would break saving.
    e_score_correction_bias: Tensor | None
    step_load: Tensor | int  # choices since the last optimizer step
    is_stepped: bool  # whether anything will call `move_bias`

    def adopt(self, rules: RouterConfig) -> None:
        self.rules, self.step_load, self.is_stepped = rules, 0, False
        bias = self.wg.weight.new_zeros(self.wg.out_features, dtype=torch.float32)
        self.register_buffer("e_score_correction_bias", bias if rules.balance == "bias" else None)

    def _route(self, logits: Tensor, mask: Tensor | None, sequence_length: int) -> Routing:
        rules, experts = self.rules, logits.shape[1]
        scores = logits.softmax(dim=1) if rules.score == "softmax" else logits.sigmoid()
        chosen = self._settle(self._eligible(scores.detach()).topk(self.k, dim=1).indices)
        ids, weights = masked(chosen, mask), scores.gather(1, chosen)
        counts = count_ids(ids, experts)
        l_aux = self._balancing_loss(scores, ids, counts, mask, sequence_length)
        if rules.z_loss:
            squares = logits.logsumexp(dim=1).square()
            mean = squares.sum() / max(len(squares), 1) if mask is None else (squares * mask).sum() / _at_least_1(mask)
            l_aux = l_aux + rules.z_loss * mean
        if self.e_score_correction_bias is not None and self.training:
            self._note_load(counts)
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
        """1 for an even load. It is always in the graph, so that `l_aux` can go into any loss on any rank."""
        tokens, experts = scores.shape
        if self.rules.balance in ("bias", "none") or tokens == 0:
            return scores[:0].sum()
        shares = scores if self.rules.score == "softmax" else _normalised(scores)
        if self.rules.balance == "aux_loss":
            return balancing_loss(shares, counts, mask, self.k)
        sequence = torch.arange(tokens, dtype=torch.int32, device=ids.device)[:, None] // length
        load = count_ids(torch.where(ids < 0, -1, ids + sequence * experts), tokens // length * experts).view(
            -1, experts
        )
        totals = (shares if mask is None else shares * mask[:, None]).view(-1, length, experts).sum(dim=1)
        used = load.sum(dim=1) / self.k
        losses = (totals * load).sum(dim=1) * (experts / self.k) / used.clamp(min=1).square()
        return losses.sum() / _at_least_1(used > 0)

    def _note_load(self, counts: Tensor) -> None:
        if not self.is_stepped:
            raise RuntimeError(
                "moe_npu.router.balance is 'bias', which has to know of each optimizer step. Start the engine with "
                "deepspeed.initialize or ds_moe_npu.initialize, and train the model that it was given."
            )
        if not is_recomputation():
            self.step_load = self.step_load + counts

    def move_bias(self, load: Tensor) -> None:
        """Favour the experts whose `load` [E], over the whole job and step, was below the mean."""
        assert self.e_score_correction_bias is not None
        self.e_score_correction_bias += self.rules.bias_update_rate * (load.mean() - load).sign()

    def _apply(self, *args: Any, **kwargs: Any) -> "Router":
        # In bf16 a step of 0.001 is lost once the bias reaches 0.5, so it follows the device but not the dtype.
        before = self.e_score_correction_bias
        super()._apply(*args, **kwargs)
        after = self.e_score_correction_bias
        if before is not None and after is not None:
            if before.is_meta:
                self.e_score_correction_bias = torch.zeros_like(after, dtype=torch.float32)
            else:
                self.e_score_correction_bias = before.to(after.device, torch.float32)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "step_load": 0, "is_stepped": False}


def _normalised(values: Tensor) -> Tensor:
    return values / (values.sum(dim=1, keepdim=True) + 1e-20)


def _at_least_1(flags: Tensor) -> Tensor:
    return flags.sum().clamp(min=1)
