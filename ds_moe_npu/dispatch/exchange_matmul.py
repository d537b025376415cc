"""An all-to-all joined to a grouped matmul, in either order. The backward of each order is the other.

*Source rows* are a rank's own, sorted by global expert. *Expert rows* are those that its experts get from all ranks,
sorted by local expert and then by rank.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.kernels.autograd.saved import load, save
from ds_moe_npu.kernels.fused import Counts, FusedExchange, Product
from ds_moe_npu.kernels.indices import Groups, to_device
from ds_moe_npu.kernels.interface import Backend


class RowExchange(NamedTuple):
    """One pass's way between source rows and expert rows, by the `fused` operators if there are any."""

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
        """For expert rows and their product's gradient, in the layout of the weight."""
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
    """Returns the product and the shared product or None. The shared weight is [in, out]."""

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
        (exchange, exchange_first, transposed), ((rows, shared_rows), weights) = ctx.settings, load(ctx)
        routed, shared = (
            Product(rows, weights[0], transposed),
            Product(shared_rows, weights[1]) if weights[1:] else None,
        )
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
