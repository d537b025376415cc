"""The blocking schedule: dispatch, compute, combine. Each expert runs once, so it may be any module."""

from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.autograd.saved import load, save
from ds_moe_npu.backends.values import Piece
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.link import Transfer
from ds_moe_npu.dispatch.plan import ExchangePlan
from ds_moe_npu.dispatch.wire import Replies, Wire


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wire: Wire, routes: Transfer, _anchor: Tensor, tokens: Tensor, _weights: Tensor) -> Any:
        save(ctx, wire)
        with wire.clock.phase("dispatch"):
            (rows,) = wire.send(tokens)
            keys, weights = wire.receive_routes(routes)
            ctx.mark_non_differentiable(keys)
            return rows.wait(), keys, weights

    @staticmethod
    def backward(ctx: Any, grad_tokens: Tensor, _keys: Tensor, grad_weights: Tensor) -> tuple[Tensor | None, ...]:
        (wire,) = load(ctx)
        with wire.clock.phase("dispatch.backward"):
            weights, tokens = Replies(wire).send(grad_weights), Replies(wire).send(grad_tokens)
            return None, None, None, tokens.collect(), weights.collect()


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


def run_blocking(batch: Batch, plan: ExchangePlan, wire: Wire, routes: list[Transfer]) -> Tensor:
    tokens, keys, weights = _Dispatch.apply(wire, routes[0], plan.agreement.anchor(), batch.tokens, batch.weights)
    return _Combine.apply(wire, batch.compute(Piece(tokens, keys, weights, wire.sizes[0].tolist())))
