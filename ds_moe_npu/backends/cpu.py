"""The `cpu` back end: the C++ extension in `op_builder/csrc/cpu`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.backends.interface import Backend, Cut
from ds_moe_npu.backends.values import MLP, Activation, Groups, Layout, MLPBackward, Piece, Stack
from ds_moe_npu.op_builder.cpu import CpuBuilder


class CpuBackend(Backend):
    """Arguments that do not fit together raise `ValueError`. An activation given as a callable runs in PyTorch."""

    name = "cpu"
    least_loan = 256  # for 400 GFLOP/s and gloo's 1 GB/s

    def __init__(self) -> None:
        self.kernels = CpuBuilder().load()

    def permute(self, tokens: Tensor, keys: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Layout]:
        layout = Layout(sum(sizes), *self.kernels.sort_slots(keys, sizes))
        return self.gather_rows(tokens, layout), layout

    def gather_rows(self, tokens: Tensor, layout: Layout) -> Tensor:
        return self.kernels.gather_rows(tokens, layout.slot_of_row, layout.row_of_slot.shape[1])

    def sum_rows(self, rows: Tensor, layout: Layout, slot_weights: Tensor | None = None) -> Tensor:
        return self.kernels.sum_rows(rows, layout.row_of_slot, slot_weights)

    def sum_rows_backward(
        self, grad: Tensor, rows: Tensor, layout: Layout, slot_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.kernels.sum_rows_backward(grad, rows, layout.slot_of_row, slot_weights)

    def grouped_matmul(
        self, rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None = None, *, backward: bool = False
    ) -> Tensor:
        return self.kernels.grouped_matmul(rows, groups.sizes, weight, bias, backward)

    def grouped_weight_grad(self, grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
        return self.kernels.weight_grad([(grad, rows, groups.sizes)], False, False)

    def activate(self, pre: Tensor, activation: Activation) -> Tensor:
        if callable(activation.function):
            return super().activate(pre, activation)
        return self.kernels.activate(pre, *activation)

    def activate_backward(self, grad: Tensor, pre: Tensor, activation: Activation) -> Tensor:
        if callable(activation.function):
            return super().activate_backward(grad, pre, activation)
        return self.kernels.activate_backward(grad, pre, *activation)

    def mlp_forward(self, piece: Piece, mlp: MLP, *, keep: bool) -> tuple[Tensor, Any]:
        if not _can_fuse(mlp):
            return super().mlp_forward(piece, mlp, keep=keep)
        _, slots = self.kernels.sort_slots(piece.keys, piece.sizes)
        output, pre = self.kernels.mlp_forward(piece.tokens, piece.weights, slots, piece.sizes, mlp, keep)
        return output, _Kept(piece.tokens, piece.weights, slots, piece.sizes, pre) if keep else None

    def mlp_backward(self, kept: Sequence[Any], mlp: MLP, wanted: Sequence[bool]) -> MLPBackward:
        return _Backward(self.kernels, kept, mlp, wanted) if _can_fuse(mlp) else super().mlp_backward(kept, mlp, wanted)

    def cut(self, ranks: int) -> Cut:
        """A piece costs little here: one call, and one kernel sums the weight gradients over all pieces."""
        return Cut(4, own_first=True)


def _can_fuse(mlp: MLP) -> bool:
    plain = not any(projection.updates for projection in mlp.projections)
    return plain and isinstance(mlp.activation.function, str) and len(mlp.ups) <= 1 + mlp.activation.gated


class _Kept(NamedTuple):
    """The fused kernels apply the routing weights at the activation, so they never need the experts' outputs."""

    tokens: Tensor
    weights: Tensor
    slot_of_row: Tensor
    sizes: Sequence[int]
    pre: Tensor


class _Backward(MLPBackward):
    def __init__(self, kernels: Any, kept: Sequence[_Kept], mlp: MLP, wanted: Sequence[bool]) -> None:
        self._kernels, self._kept, self._mlp, self._wanted = kernels, kept, mlp, wanted
        # For each piece: the gradients of its output and its pre-activation, and its hidden rows times their weights.
        self._taken: list[tuple[Tensor, Tensor, Tensor]] = []

    def take(self, grad: Tensor) -> list[tuple[Tensor, Tensor]]:
        _, weights, slots, sizes, pre = self._kept[len(self._taken)]
        *grads, grad_pre, hidden = self._kernels.mlp_backward(grad, pre, weights, slots, sizes, self._mlp)
        self._taken.append((grad, grad_pre, hidden))
        return [tuple(grads)]

    def weight_grads(self) -> list[Stack | None]:
        mlp, wants, (grad_outputs, grad_pres, hiddens) = self._mlp, iter(self._wanted), zip(*self._taken, strict=True)
        results: list[Stack | None] = []
        # A bias is a weight whose input is one column: of ones, or for `down` of the routing weights.
        for index, up in enumerate(mlp.ups):
            grads, tokens = [g.chunk(len(mlp.ups), dim=1)[index] for g in grad_pres], [k.tokens for k in self._kept]
            results.append(self._summed(grads, tokens, gather="inputs") if next(wants) else None)
            if up.bias is not None:
                ones = [grad.new_ones(len(grad), 1) for grad in grads]
                results.append(self._summed(grads, ones).squeeze(2) if next(wants) else None)
        results.append(self._summed(grad_outputs, hiddens, gather="grads") if next(wants) else None)
        if mlp.down.bias is not None:
            columns = [
                torch.index_select(k.weights.reshape(-1, 1), 0, k.slot_of_row).to(k.pre.dtype) for k in self._kept
            ]
            results.append(self._summed(grad_outputs, columns, gather="grads").squeeze(2) if next(wants) else None)
        return results

    def _summed(self, grads: Sequence[Tensor], inputs: Sequence[Tensor], *, gather: str = "") -> Tensor:
        terms = [
            (grad, rows, kept.sizes, kept.slot_of_row, kept.weights.shape[1])
            for grad, rows, kept in zip(grads, inputs, self._kept, strict=True)
        ]
        return self._kernels.weight_grad(terms, gather == "grads", gather == "inputs")
