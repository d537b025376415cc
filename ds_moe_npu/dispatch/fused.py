"""The fused schedule: the device's own operators put each exchange inside a grouped matmul.

They take one row per slot and one stacked weight, and have no bias. So this schedule permutes at the source, stacks
the weights on every step, and applies the routing weights when it unpermutes.
"""

from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.autograd.matmul import wanted_parts
from ds_moe_npu.autograd.mlp import GroupedExperts, spread_grads, wanted_stacks
from ds_moe_npu.autograd.order import deliver_in_order
from ds_moe_npu.autograd.permute import Permute, SumRows
from ds_moe_npu.autograd.unfused import Activate
from ds_moe_npu.backends.fused import Counts
from ds_moe_npu.backends.values import MLP, Groups, keys_of, stacked
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.exchange_matmul import Crossing, ExchangeMatmul
from ds_moe_npu.dispatch.link import Link
from ds_moe_npu.dispatch.plan import ExchangePlan

CURE = 'docs/ascend.md gives their limits. Set moe_npu.schedule to "pipelined" to stop trying'


def is_expected(batch: Batch) -> bool:
    """Whether to go without this schedule is to fall back, and not just what this device always does."""
    exchange = batch.backend.fused_exchange
    return batch.settings.schedule == "fused" or (exchange is not None and exchange.exists())


def refusal(batch: Batch, link: Link) -> str | None:
    """Why this rank cannot fuse, whatever the volumes: "" if it can, and None if that is not in question."""
    asked = batch.settings.schedule
    if asked not in (None, "fused") or batch.experts.grouped is None:
        return None
    if batch.backend.fused_exchange is None:
        return asked and f"the {batch.backend.name} back end has no fused operators"
    mlp = batch.experts.grouped.mlp
    if any(projection.bias is not None for projection in mlp.projections):
        return "the fused operators have no bias"
    if any(projection.updates for projection in mlp.projections):
        return "the fused operators have no LoRA"
    return batch.backend.fused_exchange.refusal(link.size, batch.experts.number, batch.experts.dtype, _widths(mlp))


def _widths(mlp: MLP) -> tuple[int, ...]:
    return (*mlp.down.weight[0].shape, sum(up.weight[0].shape[0] for up in mlp.ups))


def step_refusal(batch: Batch, link: Link, plan: ExchangePlan) -> str:
    """Why the group cannot fuse in this step, or "". It is empty on all ranks or on none."""
    least, exchange, experts = plan.agreement.least, batch.backend.fused_exchange, batch.experts.grouped
    if not least.fusable or exchange is None or experts is None:
        return "another rank cannot use the fused operators"
    row_bytes = [width * batch.experts.dtype.itemsize for width in _widths(experts.mlp)]
    fewest, most = int(plan.slots_between.min()), int(plan.slots_between.max())
    return exchange.volume_refusal(least.release, link.size, fewest, most, row_bytes)


class _Stack(torch.autograd.Function):
    """The up projections as one [e, P, H] and the down projection as one [e, H, F]."""

    @staticmethod
    def forward(ctx: Any, experts: GroupedExperts, dtype: torch.dtype, *_leaves: Tensor) -> tuple[Tensor, Tensor]:
        mlp = experts.cast(dtype)
        ctx.positions = experts.positions
        if len(mlp.ups) == 1:
            return stacked(mlp.ups[0].weight).detach(), stacked(mlp.down.weight).detach()
        halves = [half for pair in zip(*(up.weight for up in mlp.ups), strict=True) for half in pair]
        return torch.stack(halves).view(len(halves) // 2, -1, halves[0].shape[1]), stacked(mlp.down.weight).detach()

    @staticmethod
    def backward(ctx: Any, grad_ups: Tensor, grad_down: Tensor) -> tuple[Tensor | None, ...]:
        halves, wants = grad_ups.chunk(len(ctx.positions) - 1, dim=1), ctx.needs_input_grad[2:]
        ups = wanted_parts(halves, wanted_stacks(ctx.positions, wants)[:-1])
        return None, None, *spread_grads([*ups, grad_down], ctx.positions, wants)


def run_fused(batch: Batch, link: Link, plan: ExchangePlan) -> tuple[Tensor, int]:
    """The output, and the bytes sent to other ranks."""
    backend, clock, experts = batch.backend, batch.clock, batch.experts.grouped
    assert experts is not None
    sent, received = plan.slots_sent.sum(axis=0), plan.slots_received.sum(axis=0)
    counts = Counts(tuple(sent.ravel().tolist()), tuple(received.ravel().tolist()))
    groups = Groups.from_host(received.sum(axis=0).tolist(), batch.tokens.device)
    crossing, anchor = Crossing(backend, link, counts, groups, backend.fused_exchange), plan.agreement.anchor()

    up, down = _Stack.apply(experts, batch.tokens.dtype, *experts.leaves)
    deliver_in_order(up)
    with clock.phase("dispatch"):
        keys = plan.ids if sent.sum() == plan.ids.numel() else keys_of(plan.ids, sent.size)
        rows, layout = Permute.apply(backend, batch.tokens, keys, counts.source)
        pre, _ = ExchangeMatmul.apply(crossing, True, True, anchor, rows, up, None, None)
    with clock.phase("experts"):
        hidden = Activate.apply(backend, experts.mlp.activation, pre)
    with clock.phase("combine"):
        rows, _ = ExchangeMatmul.apply(crossing, False, True, anchor, hidden, down, None, None)
        output = SumRows.apply(backend, layout, rows, batch.weights)
    crossed = (sent + received).sum() - (sent + received)[link.rank].sum()
    return output, int(crossed) * output.shape[1] * output.element_size()
