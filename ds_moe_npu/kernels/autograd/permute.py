"""Token permute and unpermute. The gradient of each is a gather too, so neither needs atomics."""

from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.kernels.autograd.saved import load, save
from ds_moe_npu.kernels.indices import Permutation, TokensPerExpert
from ds_moe_npu.kernels.interface import Backend


class Permute(torch.autograd.Function):
    """`Backend.sort_and_permute`. With `max_rows`, only that many of the sorted rows are kept."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        tokens: Tensor,
        expert_ids: Tensor,
        tokens_per_expert: TokensPerExpert,
        max_rows: int | None = None,
    ) -> tuple[Tensor, Permutation]:
        if max_rows is None:
            rows, permutation = backend.sort_and_permute(tokens, expert_ids, tokens_per_expert)
        else:
            narrow = tokens.new_zeros(len(tokens), 1)
            _, (_, row_of_slot, slot_of_row) = backend.sort_and_permute(narrow, expert_ids, tokens_per_expert)
            permutation = Permutation(max_rows, row_of_slot, None if slot_of_row is None else slot_of_row[:max_rows])
            rows = backend.permute(tokens, permutation)
        ctx.backend = backend
        save(ctx, [permutation.row_of_slot])
        return rows, permutation

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _permutation: None) -> tuple[Tensor | None, ...]:
        (row_of_slot,), _ = load(ctx)
        return None, ctx.backend.unpermute(grad, Permutation(len(grad), row_of_slot)), None, None, None


class Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, permutation: Permutation, rows: Tensor, weights: Tensor | None) -> Tensor:
        ctx.backend, ctx.rows = backend, permutation.rows
        save(ctx, [None if weights is None else rows, weights, *permutation[1:]])
        return backend.unpermute(rows, permutation, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights, *indices), _ = load(ctx)
        permutation = Permutation(ctx.rows, *indices)
        if weights is None:
            return None, None, ctx.backend.permute(grad, permutation), None
        return None, None, *ctx.backend.unpermute_backward(grad, rows, permutation, weights)
