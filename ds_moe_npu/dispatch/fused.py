"""The fused schedule: the device's own operators put each exchange inside a grouped matmul.

They take one row per slot and one stacked weight, and have no bias. So this schedule permutes at the source, stacks
the weights on every step, and applies the routing weights when it unpermutes.
"""

from types import NoneType
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.dispatch.agreement import anchor
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.counts import RowCounts
from ds_moe_npu.dispatch.exchange_matmul import ExchangeMatmul, RowExchange
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.dispatch.plan import OverlapFn, Plan
from ds_moe_npu.kernels.autograd.experts import GroupedExperts
from ds_moe_npu.kernels.autograd.order import deliver_in_order
from ds_moe_npu.kernels.autograd.permute import Permute, Unpermute
from ds_moe_npu.kernels.autograd.unfused import Activate
from ds_moe_npu.kernels.backward import wanted_parts
from ds_moe_npu.kernels.fused import Counts
from ds_moe_npu.kernels.mlp import MLP, matrix_shape, stacked

CURE = 'docs/ascend.md gives their limits. Set moe_npu.schedule to "pipelined" to stop trying'


def is_expected(batch: Batch) -> bool:
    """Whether to go without this schedule is to fall back, and not just what this device always does."""
    exchange = batch.backend.fused_exchange
    return batch.settings.schedule == "fused" or (exchange is not None and exchange.exists())


def is_wanted(batch: Batch) -> bool:
    """Whether this schedule is in question at all."""
    asked, has_operators = batch.settings.schedule, batch.backend.fused_exchange is not None
    return batch.experts.grouped is not None and (asked == "fused" or (asked is None and has_operators))


def refusal(batch: Batch, ep_group: ExpertGroup) -> str:
    """Why this rank cannot fuse, whatever the volumes, or ""."""
    if batch.backend.fused_exchange is None:
        return f"the {batch.backend.name} back end has no fused operators"
    assert batch.experts.grouped is not None
    mlp = batch.experts.grouped.mlp
    _, biases, loras = zip(*mlp.projections, strict=True)
    if set(map(type, biases)) != {NoneType}:
        return "the fused operators have no bias"
    if any(loras):
        return "the fused operators have no LoRA"
    return batch.backend.fused_exchange.refusal(ep_group.size, batch.experts.number, batch.dtype, _widths(mlp))


def _widths(mlp: MLP) -> tuple[int, ...]:
    return *matrix_shape(mlp.down.weight), len(mlp.ups) * matrix_shape(mlp.ups[0].weight)[0]


def step_refusal(batch: Batch, ep_group: ExpertGroup, counts: RowCounts) -> str:
    """Why the group cannot fuse in this step, or "". It is empty on all ranks or on none."""
    least, exchange, experts = counts.agreement.least, batch.backend.fused_exchange, batch.experts.grouped
    if not least.fusable or exchange is None or experts is None:
        return "another rank cannot use the fused operators"
    row_bytes = [width * batch.dtype.itemsize for width in _widths(experts.mlp)]
    fewest, most = int(counts.slots_between.min()), int(counts.slots_between.max())
    return exchange.volume_refusal(least.release, ep_group.size, fewest, most, row_bytes)


class _Stack(torch.autograd.Function):
    """The up projections as one [e, P, H] and the down projection as one [e, H, F]."""

    @staticmethod
    def forward(ctx: Any, experts: GroupedExperts, dtype: torch.dtype, *_leaves: Tensor) -> tuple[Tensor, Tensor]:
        mlp = experts.mlp.to(dtype)
        ctx.leaf_map = experts.leaf_map()
        if len(mlp.ups) == 1:
            return stacked(mlp.ups[0].weight).detach(), stacked(mlp.down.weight).detach()
        halves = [half for pair in zip(*(up.weight for up in mlp.ups), strict=True) for half in pair]
        return torch.stack(halves).view(len(halves) // 2, -1, halves[0].shape[1]), stacked(mlp.down.weight).detach()

    @staticmethod
    def backward(ctx: Any, grad_ups: Tensor, grad_down: Tensor) -> tuple[Tensor | None, ...]:
        halves, wants = grad_ups.chunk(len(ctx.leaf_map.stacks) - 1, dim=1), ctx.needs_input_grad[2:]
        ups = wanted_parts(halves, ctx.leaf_map.wanted(wants)[:-1])
        return None, None, *ctx.leaf_map.leaf_grads([*ups, grad_down], wants)


def bytes_sent(batch: Batch, ep_group: ExpertGroup, counts: RowCounts) -> int:
    """What a forward pass sends to other ranks."""
    rows = (counts.slots_sent + counts.slots_received).sum(axis=(0, 2))
    return int(rows.sum() - rows[ep_group.rank]) * batch.tokens.shape[1] * batch.dtype.itemsize


def run_fused(batch: Batch, plan: Plan, overlap_fn: OverlapFn) -> Tensor:
    backend, experts, ep_group, tokens = batch.backend, batch.experts.grouped, plan.ep_group, batch.tokens
    assert experts is not None
    assert ep_group is not None
    assert plan.counts is not None
    sent, received = plan.counts.slots_sent.sum(axis=0), plan.counts.slots_received.sum(axis=0)
    counts = Counts(tuple(sent.ravel().tolist()), tuple(received.ravel().tolist()))
    groups = backend.groups(received.sum(axis=0).tolist(), tokens.device)
    exchange, in_graph = RowExchange(backend, ep_group, counts, groups, backend.fused_exchange), anchor(plan.needs_grad)

    up, down = _Stack.apply(experts, batch.dtype, *experts.leaves)
    deliver_in_order(up)
    with batch.phase("dispatch"):
        ids = plan.ids if sent.sum() == plan.ids.numel() else plan.ids.remainder(sent.size + 1)
        rows, permutation = Permute.apply(backend, tokens.to(batch.dtype), ids.int(), counts.source)
        pre, _ = ExchangeMatmul.apply(exchange, True, True, in_graph, rows, up, None, None)
    with batch.phase("experts"):
        hidden = Activate.apply(backend, experts.mlp.activation, pre)
    with batch.phase("combine"):
        rows, _ = ExchangeMatmul.apply(exchange, False, True, in_graph, hidden, down, None, None)
        ep_group.has_exchange_to_start = False
        output = Unpermute.apply(backend, permutation, rows, batch.weights)
    overlap_fn()
    return output
