"""The `cpu` back end: the C++ extension in `op_builder/csrc/cpu`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.kernels.backward import MLPBackward
from ds_moe_npu.kernels.indices import Groups, Permutation, TokensPerExpert
from ds_moe_npu.kernels.interface import Backend, ChunkPolicy
from ds_moe_npu.kernels.mlp import MLP, Activation, Chunk, LoRA, Saved, Stack, stacked
from ds_moe_npu.kernels.packed import Packed
from ds_moe_npu.op_builder.cpu import CpuBuilder

_MAX_PACKED_ROWS = 6  # mean rows per expert, not counting idle experts


class CpuBackend(Backend):
    """Arguments that do not fit together raise `ValueError`. An activation given as a callable runs in PyTorch.

    The fused `mlp_up` reads the tokens where they lie, and goes on to activate and to apply the routing weights.
    """

    name = "cpu"
    min_loan = 256  # for 400 GFLOP/s and gloo's 1 GB/s

    def __init__(self) -> None:
        self.kernels = CpuBuilder().load()

    def sort_and_permute(
        self, tokens: Tensor, expert_ids: Tensor, tokens_per_expert: TokensPerExpert
    ) -> tuple[Tensor, Permutation]:
        permutation = Permutation(sum(tokens_per_expert), *self.kernels.sort_slots(expert_ids, tokens_per_expert))
        return self.permute(tokens, permutation), permutation

    def permute(self, tokens: Tensor, permutation: Permutation) -> Tensor:
        return self.kernels.permute(tokens, permutation.find_slot_of_row(), permutation.row_of_slot.shape[1])

    def unpermute(self, rows: Tensor, permutation: Permutation, weights: Tensor | None = None) -> Tensor:
        return self.kernels.unpermute(rows, permutation.row_of_slot, weights)

    def unpermute_backward(
        self, grad: Tensor, rows: Tensor, permutation: Permutation, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.kernels.unpermute_backward(grad, rows, permutation.find_slot_of_row(), weights)

    def grouped_matmul(
        self, rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None = None, *, backward: bool = False
    ) -> Tensor:
        counts = groups.tokens_per_expert
        if isinstance(weight, Packed):
            biases = None if bias is None else stacked(bias)
            return self.kernels.packed_matmul(rows, counts, weight.signed, weight.scales, biases)
        return self.kernels.grouped_matmul(rows, counts, weight, bias, backward)

    def grouped_weight_grad(self, grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
        return self.kernels.weight_grad([(grad, rows, groups.tokens_per_expert)], False, False)

    def unpack(self, packed: Packed, dtype: torch.dtype, tokens_per_expert: Sequence[int] | None = None) -> Tensor:
        sizes = tokens_per_expert or [1] * len(packed.codes)
        return self.kernels.unpack(packed.signed, packed.scales.to(dtype), sizes).mT

    def multiplies_packed(self, packed: Packed, dtype: torch.dtype, tokens_per_expert: Sequence[int] | None) -> bool:
        """True if the experts have few rows, as in decoding. `packed_matmul` unpacks again for each row."""
        counts = tokens_per_expert or ()
        return packed.scales.dtype == dtype and 0 < sum(counts) <= _MAX_PACKED_ROWS * sum(map(bool, counts))

    def arrange(self, mlp: MLP, dtype: torch.dtype) -> MLP:
        return mlp.to(dtype)

    def activate(self, pre: Tensor, activation: Activation) -> Tensor:
        if callable(activation.function):
            return super().activate(pre, activation)
        return self.kernels.activate(pre, *activation)

    def differentiate(self, pre: Tensor, activation: Activation) -> tuple[Callable[[], Tensor], Callable]:
        if callable(activation.function):
            return super().differentiate(pre, activation)
        activate = functools.partial(self.kernels.activate, pre, *activation)
        return activate, lambda grad: self.kernels.activate_backward(grad, pre, *activation)

    def mlp_up(self, chunk: Chunk, mlp: MLP, *, keep: bool) -> tuple[Tensor, Saved]:
        if not _can_fuse(mlp):
            return super().mlp_up(chunk, mlp, keep=keep)
        tokens, expert_ids, weights, counts = chunk
        assert not isinstance(counts, Tensor)
        row_of_slot, slot_of_row = self.kernels.sort_slots(expert_ids, counts)
        hidden, pre, lora_hidden = self.kernels.mlp_up(tokens, weights, slot_of_row, counts, mlp, keep)
        return hidden, Saved(counts, tokens, expert_ids, weights, None, row_of_slot, slot_of_row, pre, lora_hidden)

    def mlp_down(self, rows: Tensor, saved: Saved, mlp: MLP) -> Tensor:
        if not _can_fuse(mlp):
            return super().mlp_down(rows, saved, mlp)
        return self.kernels.mlp_down(rows, saved.weights, saved.slot_of_row, saved.tokens_per_expert, mlp.down)

    def mlp_backward(self, saved: Sequence[Saved], mlp: MLP, wanted: Sequence[bool]) -> MLPBackward:
        if not _can_fuse(mlp):
            return super().mlp_backward(saved, mlp, wanted)
        return _FusedBackward(self.kernels, saved, mlp.to(saved[0].pre.dtype), wanted)

    def chunk_policy(self, ranks: int, one_host: bool) -> ChunkPolicy:
        """A chunk costs little here: two calls, and one kernel sums the weight gradients over all chunks."""
        return ChunkPolicy(4, own_first=True)


def _can_fuse(mlp: MLP) -> bool:
    activation = mlp.activation
    return isinstance(activation.function, str) and len(mlp.ups) <= 1 + activation.gated and not mlp.down.packed


class _Term(NamedTuple):
    """What a chunk's backward pass leaves for the weight gradients."""

    grad: Tensor  # [T, H], of the output
    grad_pre: Tensor
    hidden: Tensor  # [N, F], times the routing weights
    grad_lora_hidden: Sequence[Tensor]  # [N, r] for each LoRA


class _Factor(NamedTuple):
    """One side of a weight gradient: each chunk's rows or, if `by_token`, the tokens that they come from."""

    chunks: Sequence[Tensor]
    by_token: bool = False


class _FusedBackward(MLPBackward):
    def __init__(self, kernels: Any, saved: Sequence[Saved], mlp: MLP, wanted: Sequence[bool]) -> None:
        self._kernels, self._saved, self._mlp, self._wanted = kernels, saved, mlp, wanted
        self._terms: list[_Term] = []

    def input_grads(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        saved = self._saved[len(self._terms)]
        routes = saved.weights, saved.slot_of_row, saved.tokens_per_expert
        grad_tokens, routing_grad, *rest = self._kernels.mlp_backward(grad, saved.pre, *routes, self._mlp)
        self._terms.append(_Term(grad, *rest))
        return grad_tokens, routing_grad

    def weight_grads(self) -> list[Stack | None]:
        mlp, saved, wants = self._mlp, self._saved, iter(self._wanted)
        grad_outputs, grad_pres, hiddens, grad_loras = zip(*self._terms, strict=True)
        saved_loras = zip(*[each.lora_hidden for each in saved], strict=True)
        grad_lora_hidden = zip(*grad_loras, strict=True)
        grad_parts = zip(*[grad.chunk(len(mlp.ups), dim=1) for grad in grad_pres], strict=True)
        tokens = _Factor([each.tokens for each in saved], by_token=True)
        sides = [(_Factor(part), tokens) for part in grad_parts]
        sides.append((_Factor(grad_outputs, by_token=True), _Factor(hiddens)))
        results: list[Stack | None] = []
        for projection, (grads, inputs) in zip(mlp.projections, sides, strict=True):
            results.append(self._summed(grads, inputs) if next(wants) else None)
            if projection.bias is not None:
                results.append(self._bias_grad(grads) if next(wants) else None)
            for lora in projection.loras:
                hidden, grad_hidden = next(saved_loras, None), _Factor(next(grad_lora_hidden))
                results.append(self._summed(grad_hidden, inputs) if next(wants) else None)
                results.append(self._lora_b_grad(lora, hidden, inputs, grads) if next(wants) else None)
        return results

    def _lora_b_grad(self, lora: LoRA, hidden: Sequence[Tensor] | None, inputs: _Factor, grads: _Factor) -> Tensor:
        """The gradient of a LoRA's B. The hidden rows of one on `down` were not saved, and are computed again."""
        hidden = hidden or [
            lora.scaled(self._kernels.grouped_matmul(rows, saved.tokens_per_expert, lora.a, None, False))
            for rows, saved in zip(inputs.chunks, self._saved, strict=True)
        ]
        # The kernel transposes its first factor, so that is the thin one.
        return self._summed(_Factor(hidden), grads).mT

    def _bias_grad(self, grads: _Factor) -> Tensor:
        """A bias is a weight whose input is one column: of ones, or for `down` of the routing weights."""
        if grads.by_token:
            dtype = grads.chunks[0].dtype
            columns = [self._kernels.permute(s.weights.reshape(-1, 1).to(dtype), s.slot_of_row, 1) for s in self._saved]
        else:
            columns = [grad.new_ones(len(grad), 1) for grad in grads.chunks]
        return self._summed(grads, _Factor(columns)).squeeze(2)

    def _summed(self, left: _Factor, right: _Factor) -> Tensor:
        """Each expert's `left.T @ right`, over all chunks."""
        terms = [
            (one, other, saved.tokens_per_expert, saved.slot_of_row, saved.weights.shape[1])
            for one, other, saved in zip(left.chunks, right.chunks, self._saved, strict=True)
        ]
        return self._kernels.weight_grad(terms, left.by_token, right.by_token)
