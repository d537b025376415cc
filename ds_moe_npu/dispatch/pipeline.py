"""The pipelined schedule: some rows travel while others are multiplied.

    forward    link:     chunk 1, chunk 2 out             replies 1, replies 2 back
               compute:  own tokens     | chunk 1 | chunk 2 | shared MLP

    backward   link:     chunk 1, chunk 2 out                      replies 1, replies 2 back
               compute:  shared MLP | own tokens | chunk 1 | chunk 2 | weight gradients

The back end's `Cut` says how many chunks there are, and whether a rank's own tokens come first or ride in the chunks.
A rank that borrows experts takes its own tokens in two pieces, and the weights travel during the first.

It is two autograd nodes. What the caller computes between them overlaps the end of the forward exchange and, since
autograd runs later nodes first, the start of the backward exchange.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.autograd.mlp import spread_grads, wanted_stacks
from ds_moe_npu.autograd.order import deliver_in_order
from ds_moe_npu.autograd.saved import load, save
from ds_moe_npu.backends.values import MLP, Piece
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.lending import Lending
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
        lending: Lending | None,
        handover: list[Any],
        _anchor: Tensor,
        tokens: Tensor,
        _weights: Tensor,
        *_leaves: Tensor,
    ) -> Tensor:
        backend, clock, experts, routes = batch.backend, batch.clock, batch.experts.grouped, handover.pop()
        assert experts is not None
        mlp, kept = experts.cast(tokens.dtype), []
        with clock.phase("dispatch"):
            with_borrowed = lending and lending.send(mlp)
            arriving = wire.send(tokens)

        def compute(piece: Piece, mlp: MLP) -> Tensor:
            with clock.phase("experts"):
                output, saved = backend.mlp_forward(piece, mlp, keep=plan.agreement.needs_grad)
            kept.append(saved)
            return output

        pieces, replies = _own_pieces(batch, plan, wire), Replies(wire)
        own = [compute(piece, lending.before_arrival(mlp) if lending else mlp) for piece in pieces[:1]]
        if with_borrowed:
            with clock.phase("dispatch"):
                mlp = with_borrowed()
        own += [compute(piece, mlp) for piece in pieces[1:]]
        for route, rows, sizes in zip(routes, arriving, wire.sizes.tolist(), strict=True):
            with clock.phase("dispatch"):
                keys, chunk_weights = wire.receive_routes(route)
                piece = Piece(rows.wait(), keys, chunk_weights, sizes)
            output = compute(piece, mlp)
            with clock.phase("combine"):
                replies.send(output)
        handover.append(replies)
        ctx.handover, ctx.positions, ctx.lending, ctx.own_pieces = handover, experts.positions, lending, len(pieces)
        save(ctx, wire, mlp, kept)
        return functools.reduce(Tensor.add, own) if own else tokens.new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad_own: Tensor) -> tuple[Tensor | None, ...]:
        (wire, mlp, kept), wants = load(ctx), ctx.needs_input_grad[8:]
        clock, backward = wire.clock, wire.backend.mlp_backward(kept, mlp, wanted_stacks(ctx.positions, wants))
        tokens, weights = Replies(wire), Replies(wire)
        own: list[tuple[Tensor, Tensor]] = []  # the gradients of the tokens and weights that never took the wire

        def compute(grad: Tensor) -> None:
            with clock.phase("experts.backward"):
                finished = backward.take(grad)
            for grad_tokens, grad_weights in finished:
                if len(own) == ctx.own_pieces:
                    with clock.phase("dispatch.backward"):
                        weights.send(grad_weights)
                        tokens.send(grad_tokens)
                else:
                    own.append((grad_tokens, grad_weights))

        for _ in range(ctx.own_pieces):
            compute(grad_own)
        for arriving in ctx.handover.pop():
            with clock.phase("combine.backward"):
                grad = arriving.wait()
            compute(grad)
        with clock.phase("experts.weight_gradients"):
            stacks = backward.weight_grads()
        with clock.phase("dispatch.backward"):
            with_lent = ctx.lending and ctx.lending.take_home(stacks)
            grads = tokens.collect(), weights.collect()
            for shares in own:
                for grad, share in zip(grads, shares, strict=True):
                    grad.add_(share)
            stacks = with_lent() if with_lent else stacks
        return *[None] * 6, *grads, *spread_grads(stacks, ctx.positions, wants)


def _own_pieces(batch: Batch, plan: ExchangePlan, wire: Wire) -> list[Piece]:
    """The slots that never take the wire: those for the experts that this rank holds, then those for borrowed ones."""
    if wire.to_self:
        return []
    sizes, held = plan.slots_received[:, wire.link.rank].sum(axis=0).tolist(), batch.experts.number
    piece, keys, borrowed = functools.partial(Piece, batch.tokens), wire.local_keys(plan.ids), sizes[held:]
    if not any(borrowed):
        return [piece(keys, batch.weights, sizes)]
    return [
        piece(keys.masked_fill(keys >= held, len(sizes)), batch.weights, sizes[:held] + [0] * len(borrowed)),
        piece(keys.masked_fill(keys < held, len(sizes)), batch.weights, [0] * held + borrowed),
    ]


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wire: Wire, handover: list[Any], own: Tensor) -> Tensor:
        ctx.handover = handover
        # Being the last to save and the first to load, this node also keeps activation checkpointing from
        # stopping a recomputation, or starting one, while rows are travelling.
        save(ctx, wire)
        with wire.clock.phase("combine"):
            output = handover.pop().collect()
            return output if wire.to_self else output + own

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (wire,) = load(ctx)
        with wire.clock.phase("combine.backward"):
            ctx.handover.append(wire.send(grad))
        return None, None, grad.new_empty(0) if wire.to_self else grad


def run_pipelined(
    batch: Batch,
    plan: ExchangePlan,
    wire: Wire,
    lending: Lending | None,
    routes: list[Transfer],
    meanwhile: Callable[[], None],
) -> Tensor:
    handover: list[Any] = [routes]
    inputs = plan.agreement.anchor(), batch.tokens, batch.weights, *batch.experts.parameters
    own = deliver_in_order(_Experts.apply(batch, plan, wire, lending, handover, *inputs))
    meanwhile()
    return _Collect.apply(wire, handover, own)
