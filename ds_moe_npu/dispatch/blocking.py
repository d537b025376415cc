"""The blocking schedule: dispatch, compute, combine. Each expert runs once, so it may be any module."""

from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.autograd.saved import load, save
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.plan import ExchangePlan
from ds_moe_npu.dispatch.wire import Replies, Wire


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wire: Wire, _anchor: Tensor, tokens: Tensor, ids: Tensor, weights: Tensor) -> Any:
        save(ctx, wire)
        with wire.clock.phase("dispatch"):
            (routes,), (rows,) = wire.send_routes(ids, weights), wire.send(tokens)
            ids, weights = wire.receive_routes(routes)
            ctx.mark_non_differentiable(ids)
            return rows.wait(), ids, weights

    @staticmethod
    def backward(ctx: Any, grad_tokens: Tensor, _ids: Tensor, grad_weights: Tensor) -> tuple[Tensor | None, ...]:
        (wire,) = load(ctx)
        with wire.clock.phase("dispatch.backward"):
            weights, tokens = Replies(wire).send(grad_weights), Replies(wire).send(grad_tokens)
            return None, None, tokens.collect(), None, weights.collect()


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wire: Wire, rows: Tensor) -> Tensor:
        save(ctx, wire)
        with wire.clock.phase("combine"):
            return Replies(wire).send(rows).collect()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (wire,) = load(ctx)
        with wire.clock.phase("combine.backward"):
            return None, wire.send(grad)[0].wait()


def run_blocking(batch: Batch, plan: ExchangePlan, wire: Wire) -> Tensor:
    tokens, ids, weights = _Dispatch.apply(wire, plan.agreement.anchor(), batch.tokens, batch.ids, batch.weights)
    return _Combine.apply(wire, batch.compute(tokens, ids, weights, wire.sizes[0].tolist()))
