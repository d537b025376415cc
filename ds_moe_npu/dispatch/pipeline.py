"""The pipelined schedule: some rows travel while others are multiplied.

    forward    link:     chunk 1, chunk 2 out             answers 1, answers 2 back
               compute:  own tokens     | chunk 1 | chunk 2 | shared MLP

    backward   link:     chunk 1, chunk 2 out                      answers 1, answers 2 back
               compute:  shared MLP | own tokens | chunk 1 | chunk 2 | weight gradients

It is two autograd nodes. What the caller computes between them overlaps the end of the forward exchange and, since
autograd runs later nodes first, the start of the backward exchange.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.autograd.mlp import leaf_grads
from ds_moe_npu.autograd.order import deliver_in_order
from ds_moe_npu.autograd.saved import load, save
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.plan import ExchangePlan
from ds_moe_npu.dispatch.wire import Replies, Wire


class _Experts(torch.autograd.Function):
    """Returns the own experts' share of the output. The others' share is left, still travelling, in `handover`."""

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
        backend, clock, experts = batch.backend, batch.clock, batch.experts.grouped
        assert experts is not None
        with clock.phase("dispatch"):
            routes, arriving = wire.send_routes(batch.ids, weights), wire.send(tokens)
        mlp = experts.cast(tokens.dtype)
        kept = []

        def compute(tokens: Tensor, ids: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
            with clock.phase("experts"):
                layout = backend.sort_slots(ids, sizes)
                output, pre = backend.mlp_forward(tokens, weights, layout, mlp, keep=plan.agreement.needs_grad)
            kept.append((tokens, weights, layout, pre))
            return output

        own_sizes = plan.slots_received[:, wire.link.rank].sum(axis=0).tolist()
        own = compute(tokens, wire.local_ids(batch.ids), weights, own_sizes)
        answers = Replies(wire)
        for route, rows, sizes in zip(routes, arriving, wire.sizes.tolist(), strict=True):
            with clock.phase("dispatch"):
                chunk = rows.wait(), *wire.receive_routes(route)
            output = compute(*chunk, sizes)
            with clock.phase("combine"):
                answers.send(output)
        handover.append(answers)
        ctx.handover, ctx.places = handover, experts.places
        save(ctx, wire, mlp, kept)
        return own

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wire, mlp, (own, *chunks) = load(ctx)
        backend, clock = wire.backend, wire.clock
        pieces = []

        def compute(kept: tuple[Any, ...], grad: Tensor) -> tuple[Tensor, Tensor]:
            tokens, weights, layout, pre = kept
            with clock.phase("experts.backward"):
                grad_tokens, grad_weights, piece = backend.mlp_backward(tokens, weights, layout, mlp, pre, grad)
            pieces.append(piece)
            return grad_tokens, grad_weights

        own_tokens, own_weights = compute(own, grad)
        token_answers, weight_answers = Replies(wire), Replies(wire)
        for chunk, arriving in zip(chunks, ctx.handover.pop(), strict=True):
            with clock.phase("combine.backward"):
                grad_chunk = arriving.wait()
            grad_tokens, grad_weights = compute(chunk, grad_chunk)
            with clock.phase("dispatch.backward"):
                weight_answers.send(grad_weights)
                token_answers.send(grad_tokens)
        with clock.phase("experts.weight_gradients"):
            grad_leaves = leaf_grads(backend, pieces, mlp, ctx.places, ctx.needs_input_grad[7:])
        with clock.phase("dispatch.backward"):
            grads = token_answers.collect().add_(own_tokens), weight_answers.collect().add_(own_weights)
        return None, None, None, None, None, *grads, *grad_leaves


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wire: Wire, handover: list[Any], own: Tensor) -> Tensor:
        ctx.handover = handover
        # Being the last to save and the first to load, this node also keeps activation checkpointing from
        # stopping a recomputation, or starting one, while rows are travelling.
        save(ctx, wire)
        with wire.clock.phase("combine"):
            return handover.pop().collect().add_(own)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (wire,) = load(ctx)
        with wire.clock.phase("combine.backward"):
            ctx.handover.append(wire.send(grad))
        return None, None, grad


def run_pipelined(batch: Batch, plan: ExchangePlan, wire: Wire, meanwhile: Callable[[], None]) -> Tensor:
    assert batch.experts.grouped is not None
    handover: list[Any] = []
    own = _Experts.apply(
        batch, plan, wire, handover, plan.agreement.anchor(), batch.tokens, batch.weights, *batch.experts.grouped.leaves
    )
    deliver_in_order(own)
    meanwhile()
    return _Collect.apply(wire, handover, own)
