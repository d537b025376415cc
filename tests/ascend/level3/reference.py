"""A layer as plain loops on the CPU, in float64. It shares no code with the product."""

import copy
import math

import torch
from torch.nn import functional as F

from tests.support.layers import experts_of


def deepspeed_gate(logits, k, capacity_factor=None):
    """Each token's weights [T, E], its choices before dropping, and the loss. For k of 1 or 2."""
    probabilities, (tokens, experts) = logits.softmax(1), logits.shape
    ids, kept = probabilities.topk(k).indices, torch.zeros_like(logits)
    capacity = math.ceil(tokens / experts * k * capacity_factor) if capacity_factor else tokens
    for choice in range(k):
        for token, expert in enumerate(ids[:, choice].tolist()):
            kept[token, expert] = kept[:, expert].sum() < capacity
    assert not capacity_factor or kept.sum() < ids.numel(), "this case is meant to drop tokens"
    weights = probabilities * kept
    if k > 1:
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-7)
    first = F.one_hot(ids[:, 0], experts).double()
    return weights, ids, experts * (probabilities.mean(0) * first.mean(0)).sum()


def grouped_router(logits, k, num_groups, top_groups, scale):
    """The same for DeepSeek-V3's rule."""
    scores, experts = logits.sigmoid(), logits.shape[1]
    merit = scores.view(len(scores), num_groups, -1).topk(2).values.sum(2)
    eligible = (merit >= merit.topk(top_groups).values[:, -1:]).repeat_interleave(experts // num_groups, 1)
    ids = (scores * eligible).topk(k).indices
    chosen = F.one_hot(ids, experts).sum(1).double()
    loss = experts / k * (F.normalize(scores, p=1).mean(0) * chosen.mean(0)).sum()
    return scale * F.normalize(scores * chosen, p=1), ids, loss


class Reference(torch.nn.Module):
    """Takes the weights of a `layer` that holds all the experts."""

    def __init__(self, layer, route):
        super().__init__()
        parts = copy.deepcopy([layer.deepspeed_moe.gate.wg, *experts_of(layer)])
        self.wg, self.experts, self.route = parts[0], torch.nn.ModuleList(parts[1:]), route
        self.cpu().double()

    def forward(self, x, mask=None):
        used = torch.arange(len(x)) if mask is None else mask.nonzero()[:, 0]
        weights, ids, loss = self.route(self.wg(x[used]))
        output = sum(weights[:, [index]] * expert(x[used]) for index, expert in enumerate(self.experts))
        counts = ids.flatten().bincount(minlength=len(self.experts))
        return torch.zeros_like(x).index_copy(0, used, output), loss, counts
