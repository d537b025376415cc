"""The fused schedule: the device's own operators put each exchange inside a grouped matmul.

They take one row per slot and one stacked weight, and have no bias. So this schedule permutes at the source, stacks
the weights on every step, and applies the routing weights when it unpermutes.

*Source rows* are a rank's own, sorted by global expert. *Expert rows* are those that its experts get from all ranks,
sorted by local expert and then by rank.
"""

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.dispatch.agreement import Agreement, anchor
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.counts import RowCounts
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.dispatch.plan import OverlapFn, Plan
from ds_moe_npu.kernels.autograd import Activate, GroupedExperts, Permute, Unpermute, deliver_in_order, load, save
from ds_moe_npu.kernels.backward import wanted_parts
from ds_moe_npu.kernels.indices import Groups, to_device
from ds_moe_npu.kernels.interface import Backend, Counts, FusedExchange, Product
from ds_moe_npu.kernels.mlp import MLP, matrix_shape, stacked

CURE = 'docs/ascend.md gives their limits. Set moe_npu.schedule to "pipelined" to stop trying'


def is_expected(batch: Batch) -> bool:
    """Whether this schedule was asked for or the chip has it, so that going without it is logged as a fallback."""
    exchange = batch.backend.fused_exchange
    return batch.settings.schedule == "fused" or (exchange is not None and exchange.exists())


def is_wanted(batch: Batch) -> bool:
    """Whether to try this schedule: the experts are grouped, and no other schedule was asked for."""
    asked, has_operators = batch.settings.schedule, batch.backend.fused_exchange is not None
    return batch.experts.grouped is not None and (asked == "fused" or (asked is None and has_operators))


def refusal(batch: Batch, ep_group: ExpertGroup) -> str:
    """Why this rank cannot fuse, whatever the volumes, or ""."""
    if batch.backend.fused_exchange is None:
        return f"the {batch.backend.name} back end has no fused operators"
    assert batch.experts.grouped is not None
    mlp = batch.experts.grouped.mlp
    _, biases, loras, packed = zip(*mlp.projections, strict=True)
    if set(map(type, biases)) != {NoneType}:
        return "the fused operators have no bias"
    if any(loras):
        return "the fused operators have no LoRA"
    if any(packed):
        return "the fused operators take no packed weights"
    return batch.backend.fused_exchange.refusal(ep_group.size, batch.experts.number, batch.dtype, matrix_widths(mlp))


def matrix_widths(mlp: MLP) -> tuple[int, ...]:
    """H, F and P: the widths of the tokens, the hidden rows and the pre-activation."""
    return *matrix_shape(mlp.down.weight), len(mlp.ups) * matrix_shape(mlp.ups[0].weight)[0]


def step_refusal(
    exchange: FusedExchange, agreement: Agreement, rows: np.ndarray, widths: Sequence[int], dtype: torch.dtype
) -> str:
    """Why the group cannot fuse this step's `rows` [W, W] between ranks, or "". It is empty on all ranks or on none."""
    if not agreement.least.fusable:
        return "another rank cannot use the fused operators"
    row_bytes = [width * dtype.itemsize for width in widths]
    return exchange.volume_refusal(agreement.least.release, len(rows), int(rows.min()), int(rows.max()), row_bytes)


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


class RowExchange(NamedTuple):
    """One pass's exchanges between source rows and expert rows: by the `fused` operators, or else unfused."""

    backend: Backend
    ep_group: ExpertGroup
    counts: Counts
    groups: Groups  # of the expert rows
    fused: FusedExchange | None

    def to_experts(self, routed: Product, shared: Product | None) -> tuple[Tensor, Tensor | None, Tensor]:
        """Exchange, then multiply: the product, the shared product, and the expert rows."""
        if self.fused is not None:
            return self.ep_group.run_fused(self.fused.exchange_then_matmul, self.counts, routed, shared)
        arriving = self.ep_group.exchange(
            routed.rows, self._by_rank(self.counts.source), self._by_rank(self.counts.expert)
        )
        shared_output = shared.plain() if shared else None
        rows = self._transpose(arriving.wait(), np.reshape(self.counts.expert, (self.ep_group.size, -1)))
        return self._multiply(routed._replace(rows=rows)), shared_output, rows

    def to_sources(
        self, routed: Product, shared: Product | None, overlap_fn: Callable[[], None] = lambda: None
    ) -> tuple[Tensor, Tensor | None]:
        """Multiply, then exchange: the product and the shared product."""
        if self.fused is not None:
            outputs = self.ep_group.run_fused(self.fused.matmul_then_exchange, self.counts, routed, shared)
            overlap_fn()
            return outputs
        rows = self._transpose(self._multiply(routed), np.reshape(self.counts.expert, (self.ep_group.size, -1)).T)
        arriving = self.ep_group.exchange(rows, self._by_rank(self.counts.expert), self._by_rank(self.counts.source))
        shared_output = shared.plain() if shared else None
        overlap_fn()
        return arriving.wait(), shared_output

    def weight_grad(self, routed: Product, grad: Tensor) -> Tensor:
        """Compute the weight's gradient, in its layout, from expert rows and their product's gradient."""
        left, right = (grad, routed.rows) if routed.transposed else (routed.rows, grad)
        return self.backend.grouped_weight_grad(left, right, self.groups)

    def _multiply(self, routed: Product) -> Tensor:
        return self.backend.grouped_matmul(routed.rows, self.groups, routed.weight, backward=not routed.transposed)

    def _by_rank(self, counts: tuple[int, ...]) -> list[int]:
        return np.reshape(counts, (self.ep_group.size, -1)).sum(axis=1).tolist()

    def _transpose(self, rows: Tensor, blocks: np.ndarray) -> Tensor:
        """From blocks of rows that lie in the order of the counts `blocks` [a, b] to the order of its transpose."""
        columns = to_device(np.indices(blocks.shape, np.int32)[1].ravel().repeat(blocks.ravel()), rows.device)
        return self.backend.sort_and_permute(rows, columns[:, None], blocks.sum(axis=0).tolist())[0]


class ExchangeMatmul(torch.autograd.Function):
    """A `RowExchange` as an autograd node. Returns the product, and the shared product or None."""

    @staticmethod
    def forward(
        ctx: Any,
        exchange: RowExchange,
        exchange_first: bool,
        transposed: bool,
        _anchor: Tensor,
        rows: Tensor,
        weight: Tensor,
        shared_rows: Tensor | None,
        shared_weight: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        routed = Product(rows, weight, transposed)
        shared = None if shared_rows is None or shared_weight is None else Product(shared_rows, shared_weight)
        if exchange_first:
            output, shared_output, rows = exchange.to_experts(routed, shared)
        else:
            output, shared_output = exchange.to_sources(routed, shared)
        ctx.settings = exchange, exchange_first, transposed
        save(ctx, [rows, shared_rows], [weight] if shared is None else [weight, shared.weight])
        return output, shared_output

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_shared: Tensor) -> tuple[Tensor | None, ...]:
        exchange, exchange_first, transposed = ctx.settings
        (rows, shared_rows), weights = load(ctx)
        routed = Product(rows, weights[0], transposed)
        shared = Product(shared_rows, weights[1]) if weights[1:] else None
        routed_back = Product(grad, routed.weight, not routed.transposed)
        shared_back = None if shared is None else Product(grad_shared, shared.weight, transposed=True)
        grad_weight = grad_shared_weight = None

        def weight_grads(grad_expert_rows: Tensor) -> None:
            nonlocal grad_weight, grad_shared_weight
            if ctx.needs_input_grad[5]:
                grad_weight = exchange.weight_grad(routed, grad_expert_rows)
            if ctx.needs_input_grad[7]:
                grad_shared_weight = shared_rows.t() @ grad_shared

        if exchange_first:
            grad_rows, grad_shared_rows = exchange.to_sources(routed_back, shared_back, lambda: weight_grads(grad))
        else:
            grad_rows, grad_shared_rows, arrived = exchange.to_experts(routed_back, shared_back)
            weight_grads(arrived)
        return None, None, None, None, grad_rows, grad_weight, grad_shared_rows, grad_shared_weight
