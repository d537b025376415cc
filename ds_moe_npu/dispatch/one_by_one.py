"""The plainest schedule: dispatch, experts and combine in turn, under ordinary autograd.

It takes any experts, and is chosen for those that are not grouped. Each of those runs once, on all its rows.

It makes the same collectives in the same order as `pipeline.py` does with one chunk, since the experts of one rank may
be grouped while those of another are not.
"""

from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.dispatch.agreement import anchor
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.exchange import Combine, TokenExchange
from ds_moe_npu.dispatch.plan import OverlapFn, Plan, load_marker, save_marker
from ds_moe_npu.kernels.autograd import Permute, Unpermute, check_backward
from ds_moe_npu.kernels.indices import TokensPerExpert
from ds_moe_npu.utils.timers import profiler_phases


def run_one_by_one(batch: Batch, plan: Plan, overlap_fn: OverlapFn) -> Tensor:
    exchange, backend, tokens, weights = plan.exchange, batch.backend, batch.tokens, batch.weights
    counts: TokensPerExpert
    if exchange:
        with batch.phase("dispatch"):
            tokens, weights = _Dispatch.apply(exchange, anchor(plan.needs_grad), tokens, weights)
        expert_ids, _, counts = exchange.routes_of(0)
    else:
        ((expert_ids, counts),) = plan.own_chunks
    assert not isinstance(counts, Tensor)
    with batch.phase("experts"):
        rows, permutation = Permute.apply(backend, tokens, expert_ids, counts)
        output = Unpermute.apply(backend, permutation, batch.run_experts(rows, counts), weights)
    if not exchange:
        overlap_fn()
        return output
    combine = Combine(exchange)
    if not plan.skips_output:
        with batch.phase("combine"):
            combine.send(output.detach())
    overlap_fn()
    with batch.phase("combine"):
        return _Combine.apply(plan, combine, output)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: TokenExchange, _anchor: Tensor, tokens: Tensor, weights: Tensor) -> Any:
        ctx.exchange = exchange
        exchange.send_routes(weights)
        (transfer,) = exchange.dispatch(tokens)
        return transfer.wait(), exchange.routes_of(0)[1].detach()

    @staticmethod
    def backward(ctx: Any, grad_tokens: Tensor, routing_grad: Tensor) -> tuple[Tensor | None, ...]:
        check_backward()
        with profiler_phases()("dispatch.backward"):
            combine = Combine(ctx.exchange)
            combine.send(grad_tokens)
            receive_routing_grads = ctx.exchange.return_routing_grads([routing_grad])
            return None, None, combine.finish(), receive_routing_grads()


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, combine: Combine, rows: Tensor) -> Tensor:
        ctx.plan = plan
        save_marker(ctx)
        return rows.new_empty(0) if plan.skips_output else combine.finish()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        load_marker(ctx, ctx.plan)
        with profiler_phases()("combine.backward"):
            return None, None, ctx.plan.exchange.dispatch(grad)[0].wait()
