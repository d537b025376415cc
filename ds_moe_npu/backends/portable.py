"""The `torch` back end: plain PyTorch, for any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ds_moe_npu.backends import grouped_mm
from ds_moe_npu.backends.interface import Backend
from ds_moe_npu.backends.values import Groups, Layout, Stack


class TorchBackend(Backend):
    name = "torch"

    def permute(self, tokens: Tensor, keys: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Layout]:
        order, rows = keys.reshape(-1).argsort(stable=True), sum(sizes)
        numbers = torch.arange(order.numel(), dtype=torch.int32, device=keys.device)
        layout = Layout(
            rows, torch.empty_like(numbers).scatter_(0, order, numbers).view(keys.shape), order[:rows].int()
        )
        return self.gather_rows(tokens, layout), layout

    def gather_rows(self, tokens: Tensor, layout: Layout) -> Tensor:
        return tokens.index_select(0, layout.slot_of_row // layout.row_of_slot.shape[1])

    def sum_rows(self, rows: Tensor, layout: Layout, slot_weights: Tensor | None = None) -> Tensor:
        count, width = rows.shape
        total = rows.new_zeros(layout.row_of_slot.shape[0], width, dtype=torch.promote_types(rows.dtype, torch.float32))
        if count == 0:
            return total.to(rows.dtype)
        # One choice at a time keeps the fp32 copy at [T, H], and the order of the sum fixed.
        for choice, row in enumerate(layout.row_of_slot.unbind(1)):
            term = rows.index_select(0, row.clamp(max=count - 1))
            if slot_weights is not None:
                term = term * slot_weights[:, choice, None]
            if count < layout.row_of_slot.numel():
                term = torch.where((row < count)[:, None], term, 0)
            total += term
        return total.to(rows.dtype)

    def sum_rows_backward(
        self, grad: Tensor, rows: Tensor, layout: Layout, slot_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        slots = layout.slot_of_row.long()
        gathered = self.gather_rows(grad, layout)
        grad_rows = (gathered * slot_weights.reshape(-1)[slots, None]).to(rows.dtype)
        grad_weights = slot_weights.new_zeros(slot_weights.numel())
        grad_weights.scatter_(0, slots, (gathered.float() * rows.float()).sum(dim=1))
        return grad_rows, grad_weights.view(slot_weights.shape)

    def grouped_matmul(
        self, rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None = None, *, backward: bool = False
    ) -> Tensor:
        if grouped_mm.serves(rows, groups, *weight[0].shape):
            return grouped_mm.matmul(rows, groups, weight, bias, backward)
        output = rows.new_empty(rows.shape[0], weight[0].shape[1 if backward else 0])
        for group, (part, result) in enumerate(zip(rows.split(groups.sizes), output.split(groups.sizes), strict=True)):
            if part.shape[0] == 0:
                continue
            matrix = weight[group] if backward else weight[group].t()
            if bias is None:
                torch.mm(part, matrix, out=result)
            else:
                torch.addmm(bias[group], part, matrix, out=result)
        return output

    def grouped_weight_grad(self, grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
        if grouped_mm.serves(rows, groups, grad.shape[1], rows.shape[1]):
            return grouped_mm.weight_grad(grad, rows, groups)
        # torch 2.7's bf16 `mm` on a CPU misreads a single column that has a stride.
        grad, rows = (matrix.contiguous() if matrix.shape[1] == 1 else matrix for matrix in (grad, rows))
        output = rows.new_empty(len(groups.sizes), grad.shape[1], rows.shape[1])
        for result, left, right in zip(output, grad.split(groups.sizes), rows.split(groups.sizes), strict=True):
            if left.shape[0] == 0:
                result.zero_()
            else:
                torch.mm(left.t(), right, out=result)
        return output

    def grouped_bias_grad(self, grad: Tensor, groups: Groups) -> Tensor:
        if grouped_mm.serves(grad, groups, grad.shape[1]):
            return grouped_mm.weight_grad(grad, grad.new_ones(len(grad), grouped_mm.ALIGNMENT), groups)[:, :, 0]
        return super().grouped_bias_grad(grad, groups)
