"""The `torch` back end: plain PyTorch, for any device. It multiplies expert by expert, so the host needs the counts."""

import torch
from torch import Tensor

from ds_moe_npu.kernels.indices import Groups, Permutation, TokensPerExpert, numbers
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.kernels.mlp import Stack, matrix_shape


class TorchBackend(Backend):
    name = "torch"

    def sort_and_permute(
        self, tokens: Tensor, expert_ids: Tensor, tokens_per_expert: TokensPerExpert
    ) -> tuple[Tensor, Permutation]:
        order, rows = expert_ids.reshape(-1).argsort(stable=True), sum(tokens_per_expert)
        slots = numbers(len(order), order.device)
        row_of_slot = torch.empty_like(slots).scatter_(0, order, slots).view(expert_ids.shape)
        permutation = Permutation(rows, row_of_slot, order[:rows].int())
        return self.permute(tokens, permutation), permutation

    def permute(self, tokens: Tensor, permutation: Permutation) -> Tensor:
        return tokens.index_select(0, permutation.find_slot_of_row() // permutation.row_of_slot.shape[1])

    def unpermute(self, rows: Tensor, permutation: Permutation, weights: Tensor | None = None) -> Tensor:
        (count, width), row_of_slot = rows.shape, permutation.row_of_slot
        if count == 0:
            return rows.new_zeros(len(row_of_slot), width)
        terms = rows.index_select(0, row_of_slot.flatten().clamp(max=count - 1)).view(*row_of_slot.shape, width)
        if weights is not None:
            terms = terms * weights[:, :, None]
        if count < row_of_slot.numel():
            terms = torch.where((row_of_slot < count)[:, :, None], terms, 0)
        return terms.sum(dim=1).to(rows.dtype)  # torch adds narrower floats in fp32

    def unpermute_backward(
        self, grad: Tensor, rows: Tensor, permutation: Permutation, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        slots = permutation.find_slot_of_row().long()
        gathered = self.permute(grad, permutation).to(torch.promote_types(grad.dtype, torch.float32))
        grad_rows = (gathered * weights.reshape(-1)[slots, None]).to(rows.dtype)
        grad_weights = weights.new_zeros(weights.numel()).scatter_(0, slots, (gathered * rows).sum(dim=1).float())
        return grad_rows, grad_weights.view(weights.shape)

    def grouped_matmul(
        self, rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None = None, *, backward: bool = False
    ) -> Tensor:
        output, counts = rows.new_empty(len(rows), matrix_shape(weight)[backward]), groups.tokens_per_expert
        for group, (part, result) in enumerate(zip(rows.split(counts), output.split(counts), strict=True)):
            if part.shape[0] == 0:
                continue
            matrix = weight[group] if backward else weight[group].t()
            if bias is None:
                torch.mm(part, matrix, out=result)
            else:
                torch.addmm(bias[group], part, matrix, out=result)
        return output

    def grouped_weight_grad(self, grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
        counts = groups.tokens_per_expert
        assert counts is not None
        # torch 2.7's bf16 `mm` on a CPU misreads a single column that has a stride.
        grad, rows = (matrix.contiguous() if matrix.shape[1] == 1 else matrix for matrix in (grad, rows))
        output = rows.new_empty(len(counts), grad.shape[1], rows.shape[1])
        for result, left, right in zip(output, grad.split(counts), rows.split(counts), strict=True):
            if left.shape[0] == 0:
                result.zero_()
            else:
                torch.mm(left.t(), right, out=result)
        return output
