"""The kernel interface on CANN's operators, none of which takes an empty tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ds_moe_npu.backends.ascend import chip, matmul
from ds_moe_npu.backends.ascend.fused import AscendFusedExchange
from ds_moe_npu.backends.ascend.permute import MOST_CHOICES, MOST_SLOTS, load_operators
from ds_moe_npu.backends.interface import Backend
from ds_moe_npu.backends.portable import TorchBackend
from ds_moe_npu.backends.values import Activation, Groups, Layout, Stack
from ds_moe_npu.log import warn_once

_SWIGLU = Activation("silu", gated=True)


class AscendBackend(Backend):
    name = "ascend"
    fused_exchange = AscendFusedExchange()

    def __init__(self) -> None:
        chip.require_moe_operators()
        self.operators = load_operators()
        self._plain = TorchBackend()

    def permute(self, tokens: Tensor, keys: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Layout]:
        rows = sum(sizes)
        if rows == 0:  # the operator would read 0 rows as "all"
            numbers = torch.arange(keys.numel(), dtype=torch.int32, device=keys.device)
            return tokens.new_empty(0, tokens.shape[1]), Layout(0, numbers.view(keys.shape))
        if tokens.numel() == 0 or not _permutable(*keys.shape):
            return self._plain.permute(tokens, keys, sizes)
        permuted, row_of_slot = self.operators.permute(tokens, keys, rows)
        return permuted, Layout(rows, row_of_slot)

    def gather_rows(self, tokens: Tensor, layout: Layout) -> Tensor:
        if layout.rows == 0 or tokens.numel() == 0:
            return tokens.new_empty(layout.rows, tokens.shape[1])
        if not _permutable(*layout.row_of_slot.shape):
            return self._plain.gather_rows(tokens, layout)
        # This sorts again, but reads each token once where `index_select` would read it for each of its rows.
        return self.operators.permute(tokens, layout.row_of_slot, layout.rows)[0]

    def sum_rows(self, rows: Tensor, layout: Layout, slot_weights: Tensor | None = None) -> Tensor:
        if rows.numel() == 0:
            return rows.new_zeros(layout.row_of_slot.shape[0], rows.shape[1])
        if not _permutable(*layout.row_of_slot.shape):
            return self._plain.sum_rows(rows, layout, slot_weights)
        if slot_weights is None:  # without weights, unpermute would gather but not sum
            return self.operators.permute_grad(rows, layout.row_of_slot)
        if rows.shape[0] < slot_weights.numel():
            # A dropped slot is a row of zeros to the operator, and its weight may be NaN.
            slot_weights = slot_weights.masked_fill(layout.row_of_slot >= rows.shape[0], 0)
        return self.operators.unpermute(rows, layout.row_of_slot, slot_weights)

    def sum_rows_backward(
        self, grad: Tensor, rows: Tensor, layout: Layout, slot_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        if rows.numel() == 0:
            return rows.new_empty(rows.shape), slot_weights.new_zeros(slot_weights.shape)
        if not _permutable(*layout.row_of_slot.shape):
            return self._plain.sum_rows_backward(grad, rows, layout, slot_weights)
        return self.operators.unpermute_grad(rows, grad, layout.row_of_slot, slot_weights)

    def grouped_matmul(
        self, rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None = None, *, backward: bool = False
    ) -> Tensor:
        # Unless two groups have rows, this is at most one ordinary matmul.
        if max(groups.sizes) == rows.shape[0] or not _multipliable(*weight[0].shape):
            return self._plain.grouped_matmul(rows, groups, weight, bias, backward=backward)
        return matmul.grouped_matmul(rows, groups, weight, bias, backward)

    def grouped_weight_grad(self, grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
        if len(groups.sizes) == 1 or not _multipliable(grad.shape[1], rows.shape[1]):
            return self._plain.grouped_weight_grad(grad, rows, groups)
        return matmul.grouped_weight_grad(grad, rows, groups)

    def activate(self, pre: Tensor, activation: Activation) -> Tensor:
        if activation != _SWIGLU or pre.numel() == 0:
            return super().activate(pre, activation)
        return torch.ops.npu.npu_swiglu(pre.contiguous())

    def activate_backward(self, grad: Tensor, pre: Tensor, activation: Activation) -> Tensor:
        if activation != _SWIGLU or pre.numel() == 0:
            return super().activate_backward(grad, pre, activation)
        return torch.ops.npu.npu_swiglu_backward(grad.contiguous(), pre.contiguous())


def _permutable(tokens: int, choices: int) -> bool:
    fits = choices <= MOST_CHOICES and tokens * choices <= MOST_SLOTS
    if not fits:
        warn_once(
            f"Ascend's permute operators take at most {MOST_CHOICES} choices per token and {MOST_SLOTS} in all. "
            "Larger calls run in plain PyTorch, which is slower."
        )
    return fits


def _multipliable(*widths: int) -> bool:
    if max(widths) > matmul.MOST_WIDTH:
        warn_once(
            f"npu_grouped_matmul takes matrices of at most {matmul.MOST_WIDTH} rows and columns. "
            "Larger experts are multiplied one by one, which is slower."
        )
    return min(widths) > 0 and max(widths) <= matmul.MOST_WIDTH
