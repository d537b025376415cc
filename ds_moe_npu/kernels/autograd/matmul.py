"""The grouped matmul with its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.kernels.autograd.saved import load, save
from ds_moe_npu.kernels.backward import wanted_parts
from ds_moe_npu.kernels.indices import Groups
from ds_moe_npu.kernels.interface import Backend


class GroupedMatmul(torch.autograd.Function):
    """`weights` is one [G, out, in] tensor or G matrices; `bias` is [G, out] or None."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, groups: Groups, rows: Tensor, bias: Tensor | None, *weights: Tensor
    ) -> Tensor:
        ctx.backend, ctx.groups, ctx.is_stacked = backend, groups, weights[0].dim() == 3
        save(ctx, [rows], weights)
        return backend.grouped_matmul(rows, groups, weights[0] if ctx.is_stacked else weights, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, groups, ((rows,), weights) = ctx.backend, ctx.groups, load(ctx)
        _, _, wants_rows, wants_bias, *wants_weights = ctx.needs_input_grad
        grad_rows = grad_bias = None
        grad_weights: Sequence[Tensor | None] = [None] * len(weights)
        if wants_rows:
            grad_rows = backend.grouped_matmul(grad, groups, weights[0] if ctx.is_stacked else weights, backward=True)
        if wants_bias:
            grad_bias = backend.grouped_weight_grad(grad, grad.new_ones(len(grad), 1), groups).squeeze(2)
        if any(wants_weights):
            whole = backend.grouped_weight_grad(grad, rows, groups)
            grad_weights = [whole] if ctx.is_stacked else wanted_parts(whole, wants_weights)
        return None, None, grad_rows, grad_bias, *grad_weights
