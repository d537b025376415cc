"""The pipelined schedule: some rows travel while others are multiplied.

    forward    link:     chunk 1, chunk 2 out             replies 1, replies 2 back
               compute:  own tokens     | chunk 1 | chunk 2 | shared MLP

    backward   link:     chunk 1, chunk 2 out                      replies 1, replies 2 back
               compute:  shared MLP | own tokens | chunk 1 | chunk 2 | weight gradients

The back end's `Cut` says how many chunks there are, and whether a rank's own tokens come first or ride in the chunks.

It is two autograd nodes. What the caller computes between them overlaps the end of the forward exchange and, since
autograd runs later nodes first, the start of the backward exchange.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.autograd.mlp import spread_grads, wanted_stacks
from ds_moe_npu.autograd.order import deliver_in_order
from ds_moe_npu.autograd.saved import load, save
from ds_moe_npu.backends.values import Piece
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.link import Transfer
from ds_moe_npu.dispatch.plan import ExchangePlan
from ds_moe_npu.dispatch.wire import Replies, Wire


class _Experts(torch.autograd.Function):
    """Returns the share of the output that never took the wire. The rest is left, still travelling, in `handover`."""

    @staticmethod
    def forward(
        ctx: Any,
        batch: Batch,
        plan: ExchangePlan,
        wire: Wire,
        handover: list[Any],
        _anchor: Tensor,
        tokens: Tensor,
        weights: Tensor,
        *_leaves: Tensor,
    ) -> Tensor:
        backend, clock, experts, routes = batch.backend, batch.clock, batch.experts.grouped, handover.pop()
        assert experts is not None
        with clock.phase("dispatch"):
            arriving = wire.send(tokens)
        mlp, kept = experts.cast(tokens.dtype), []

        def compute(piece: Piece) -> Tensor:
            with clock.phase("experts"):
                output, saved = backend.mlp_forward(piece, mlp, keep=plan.agreement.needs_grad)
            kept.append(saved)
            return output

        own, replies = tokens.new_empty(0), Replies(wire)
        if not wire.to_self:
            own_sizes = plan.slots_received[:, wire.link.rank].sum(axis=0).tolist()
            own = compute(Piece(tokens, wire.local_keys(plan.ids), weights, own_sizes))
        for route, rows, sizes in zip(routes, arriving, wire.sizes.tolist(), strict=True):
            with clock.phase("dispatch"):
                keys, chunk_weights = wire.receive_routes(route)
                piece = Piece(rows.wait(), keys, chunk_weights, sizes)
            output = compute(piece)
            with clock.phase("combine"):
                replies.send(output)
        handover.append(replies)
        ctx.handover, ctx.positions = handover, experts.positions
        save(ctx, wire, mlp, kept)
        return own

    @staticmethod
    def backward(ctx: Any, grad_own: Tensor) -> tuple[Tensor | None, ...]:
        (wire, mlp, kept), wants = load(ctx), ctx.needs_input_grad[7:]
        clock, backward = wire.clock, wire.backend.mlp_backward(kept, mlp, wanted_stacks(ctx.positions, wants))
        tokens, weights = Replies(wire), Replies(wire)
        own: list[Tensor] = []  # the gradients of the tokens and weights of the first piece, if it never took the wire

        def compute(grad: Tensor) -> None:
            with clock.phase("experts.backward"):
                finished = backward.take(grad)
            for grad_tokens, grad_weights in finished:
                if wire.to_self or own:
                    with clock.phase("dispatch.backward"):
                        weights.send(grad_weights)
                        tokens.send(grad_tokens)
                else:
                    own.extend([grad_tokens, grad_weights])

        if not wire.to_self:
            compute(grad_own)
        for arriving in ctx.handover.pop():
            with clock.phase("combine.backward"):
                grad = arriving.wait()
            compute(grad)
        with clock.phase("experts.weight_gradients"):
            grad_leaves = spread_grads(backward.weight_grads(), ctx.positions, len(wants))
        with clock.phase("dispatch.backward"):
            grads = tokens.collect(), weights.collect()
            for grad, own_share in zip(grads, own, strict=False):
                grad.add_(own_share)
        return None, None, None, None, None, *grads, *grad_leaves


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wire: Wire, handover: list[Any], own: Tensor) -> Tensor:
        ctx.handover = handover
        # Being the last to save and the first to load, this node also keeps activation checkpointing from
        # stopping a recomputation, or starting one, while rows are travelling.
        save(ctx, wire)
        with wire.clock.phase("combine"):
            output = handover.pop().collect()
            return output if wire.to_self else output.add_(own)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (wire,) = load(ctx)
        with wire.clock.phase("combine.backward"):
            ctx.handover.append(wire.send(grad))
        return None, None, grad.new_empty(0) if wire.to_self else grad


def run_pipelined(
    batch: Batch, plan: ExchangePlan, wire: Wire, routes: list[Transfer], meanwhile: Callable[[], None]
) -> Tensor:
    handover: list[Any] = [routes]
    inputs = plan.agreement.anchor(), batch.tokens, batch.weights, *batch.experts.parameters
    own = deliver_in_order(_Experts.apply(batch, plan, wire, handover, *inputs))
    meanwhile()
    return _Collect.apply(wire, handover, own)
