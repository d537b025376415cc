"""The schedule of grouped experts: some rows travel while others are multiplied.

"Own tokens" are those of this rank's tokens that its own experts compute. They need no all-to-all.

    forward    link:     chunk 1, chunk 2 out               results 1, results 2 back
               compute:  own tokens     | chunk 1 | chunk 2 | overlap_fn

    backward   link:     chunk 1, chunk 2 out                      results 1, results 2 back
               compute:  overlap_fn | own tokens | chunk 1 | chunk 2 | weight gradients

One rank has only its own tokens. The blocking schedule has one chunk, and waits for each exchange as it starts. A rank
that borrows experts takes its own tokens in two chunks, and the weights travel during the first.

A pass is two autograd nodes:

1. `_Experts` dispatches, runs the experts and starts their results back. It saves the input and the pre-activation,
   and computes every gradient.
2. `_Combine` waits for the results. It needs no saved values, so its gradient can travel while the layer is recomputed.

A recomputation whose output nothing needs ends at the pre-activation.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.dispatch.agreement import anchor
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.exchange import Combine
from ds_moe_npu.dispatch.group import Transfer
from ds_moe_npu.dispatch.plan import OverlapFn, Plan, load_marker, save_marker
from ds_moe_npu.kernels.autograd import deliver_in_order, load, save
from ds_moe_npu.kernels.mlp import MLP, Chunk, Saved
from ds_moe_npu.utils.timers import profiler_phases


def run_pipeline(batch: Batch, plan: Plan, overlap_fn: OverlapFn) -> Tensor:
    state, dtype = _Pass(batch, plan), plan.exchange.dtype if plan.exchange else batch.dtype
    tokens = batch.tokens if batch.tokens.dtype == dtype else batch.tokens.to(dtype)
    if not plan.needs_grad:
        _Experts.forward(None, state, batch, None, tokens, batch.weights)
        overlap_fn()
        return state.combine()
    started = _Experts.apply(state, batch, anchor(plan.needs_grad), tokens, batch.weights, *batch.experts.parameters)
    deliver_in_order(started)
    overlap_fn()
    return _Combine.apply(state, started)


class _Experts(torch.autograd.Function):
    """Dispatch, experts and the start of the combine. A pass without gradients calls `forward` with no `ctx`.

    The results wait in `state`. The output is empty, and only makes autograd run `_Combine.backward` before ours.
    """

    @staticmethod
    def forward(
        ctx: Any, state: "_Pass", batch: Batch, _anchor: Any, tokens: Tensor, weights: Tensor, *leaves: Tensor
    ) -> Any:
        experts = batch.experts.grouped
        saved: list[Saved] = []
        assert experts is not None
        if state.plan.ids_are_valid is not None:
            weights = weights / state.plan.ids_are_valid  # bad ids raise later, so they spoil the output until then
        for chunk, mlp in state.dispatch(tokens, weights, experts.mlp):
            with batch.phase("experts"):
                rows, chunk_saved = batch.backend.mlp_up(chunk, mlp, keep=ctx is not None)
                output = None if state.plan.skips_output else batch.backend.mlp_down(rows, chunk_saved, mlp)
            saved += [] if ctx is None else [chunk_saved]
            if output is not None:
                state.send_back(output)
        if ctx is None:
            return None
        borrowed, state.borrowed = state.borrowed, []
        ctx.state, ctx.leaf_map = state, experts.leaf_map()
        ctx.set_materialize_grads(False)
        _save(ctx, saved, borrowed, leaves)
        return tokens.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        saved, borrowed, leaves = _load(ctx)  # under checkpointing, this may run the recomputation
        state, wants = ctx.state, ctx.needs_input_grad[5:]
        exchange, lending, phase = state.plan.exchange, state.plan.lending, profiler_phases()
        mlp = ctx.leaf_map.mlp(leaves)
        mlp = state.unpacked(mlp, forward=False) if mlp.down.packed else mlp
        mlp = lending.extended(mlp.to(state.dtype), borrowed) if lending else mlp
        backward = state.backend.mlp_backward(saved, mlp, ctx.leaf_map.wanted(wants))

        # 1. The gradients of the tokens and routing weights, chunk by chunk. Each starts back as soon as it is known.
        own_grad, arriving = state.grads.pop()  # from `_Combine.backward`
        with phase("experts.backward"):
            input_grads = [backward.input_grads(own_grad) for _ in state.plan.own_chunks]
        if exchange:
            token_grads, routing_grads = Combine(exchange), []
            for transfer in arriving:
                with phase("combine.backward"):
                    grad = transfer.wait()
                with phase("experts.backward"):
                    grad, routing_grad = backward.input_grads(grad)
                token_grads.send(grad.to(exchange.dtype))
                routing_grads.append(routing_grad)
            receive_routing_grads = exchange.return_routing_grads(routing_grads)
        # 2. The gradients of the experts' weights, while those travel.
        with phase("experts.weight_gradients"):
            weight_grads = backward.weight_grads()
        # 3. Wait for the gradients from other ranks, and add them to those of the own chunks.
        if exchange:
            with phase("dispatch.backward"):
                receive_lent = lending.return_grads(weight_grads) if lending else None
                input_grads.append((token_grads.finish(), receive_routing_grads()))
                weight_grads = receive_lent() if receive_lent else weight_grads
        totals = [functools.reduce(Tensor.add_, each) for each in zip(*input_grads, strict=True)]
        return None, None, None, *totals, *ctx.leaf_map.leaf_grads(weight_grads, wants)


class _Combine(torch.autograd.Function):
    """Wait for the results, and add them up. Its backward starts sending the output's gradient to the experts."""

    @staticmethod
    def forward(ctx: Any, state: "_Pass", started: Tensor) -> Tensor:
        ctx.state = state
        save_marker(ctx)
        return started.new_empty(0) if state.plan.skips_output else state.combine()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        state = ctx.state
        load_marker(ctx, state.plan)
        with profiler_phases()("combine.backward"):
            state.grads.append((grad, state.plan.exchange.dispatch(grad) if state.plan.exchange else ()))
        return None, None


class _Pass:
    """The state that the two nodes share. It lets go of each tensor once that has been used."""

    def __init__(self, batch: Batch, plan: Plan) -> None:
        self.plan, self.backend, self.dtype, self.phase = plan, batch.backend, batch.dtype, batch.phase
        self.borrowed: Sequence[Tensor] = ()  # the borrowed experts' weights, in the order of `MLP.stacks()`
        self.grads: list[tuple[Tensor, Sequence[Transfer]]] = []  # the output's gradient, and its chunks on their way
        self._own_outputs: list[Tensor] = []
        self._combine = plan.exchange and Combine(plan.exchange)

    def dispatch(self, tokens: Tensor, weights: Tensor, mlp: MLP) -> Iterator[tuple[Chunk, MLP]]:
        """Start the exchange, and give each chunk with its experts as soon as both are here."""
        exchange, lending, arrange = self.plan.exchange, self.plan.lending, self.backend.arrange
        own = [Chunk(tokens, expert_ids, weights, counts) for expert_ids, counts in self.plan.own_chunks]
        if exchange:
            with self.phase("dispatch"):
                exchange.send_routes(weights)
                if lending:
                    mlp = self.backend.unpacked(mlp, self.dtype).to(self.dtype)
                receive_borrowed = lending.send(mlp) if lending else None
                arriving = exchange.dispatch(tokens)
            if lending and receive_borrowed:
                yield own.pop(0), arrange(lending.before_arrival(mlp), self.dtype)
                with self.phase("dispatch"):
                    self.borrowed = receive_borrowed()
                mlp = lending.extended(mlp, self.borrowed)
        mlp = arrange(self.unpacked(mlp, forward=True) if mlp.down.packed else mlp, self.dtype)
        yield from zip(own, itertools.repeat(mlp))
        if exchange:
            for index, transfer in enumerate(arriving):
                with self.phase("dispatch"):
                    chunk = Chunk(transfer.wait().to(self.dtype), *exchange.routes_of(index))
                yield chunk, mlp

    def unpacked(self, mlp: MLP, *, forward: bool) -> MLP:
        """Unpack what the matmuls cannot read, for all chunks. That is never saved, so backward unpacks again."""
        counts = self.plan.counts
        rows = self.plan.own_chunks[0][1] if counts is None else counts.slots_received.sum(axis=(0, 1)).tolist()
        known = None if self.plan.lending or isinstance(rows, Tensor) else rows
        with self.phase("experts"):
            return self.backend.unpacked(mlp, self.dtype, known, forward=forward)

    def send_back(self, output: Tensor) -> None:
        """Take the next chunk's results. Those for other ranks' tokens start on their way."""
        if self._combine and len(self._own_outputs) == len(self.plan.own_chunks):
            with self.phase("combine"):
                self._combine.send(output)
        else:
            self._own_outputs.append(output)

    def combine(self) -> Tensor:
        """Wait for the other ranks' results, and add them to the own chunks': [T, H]."""
        outputs, combine, self._own_outputs, self._combine = self._own_outputs, self._combine, [], None
        if combine:
            with self.phase("combine"):
                outputs.append(combine.finish())
        return functools.reduce(Tensor.add, outputs)


def _save(ctx: Any, saved: Sequence[Saved], borrowed: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
    """Flatten each chunk's `Saved` into the list of tensors that autograd takes. `_load` undoes it."""
    ctx.tokens_per_expert = []
    tensors: list[Any] = []
    for tokens_per_expert, *fields, lora_hidden in saved:
        ctx.tokens_per_expert.append(tokens_per_expert)
        tensors += *fields, *lora_hidden
    ctx.per_chunk = len(tensors) // len(saved)
    save(ctx, [*tensors, *borrowed], leaves)


def _load(ctx: Any) -> tuple[list[Saved], list[Tensor], list[Tensor]]:
    (tensors, leaves), fields = load(ctx), len(Saved._fields) - 2
    rest, saved = iter(tensors), []
    for tokens_per_expert in ctx.tokens_per_expert:
        chunk = list(itertools.islice(rest, ctx.per_chunk))
        saved.append(Saved._make([tokens_per_expert, *chunk[:fields], chunk[fields:]]))
    return saved, list(rest), leaves
