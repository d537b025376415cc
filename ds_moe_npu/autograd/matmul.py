"""The grouped matmul with its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.autograd.saved import load, save
from ds_moe_npu.backends.interface import Backend
from ds_moe_npu.backends.values import Groups, Stack


def wanted_parts(grads: Stack, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
    """Views; or copies if some parts are frozen, whose gradients a view would keep in memory."""
    if all(wanted):
        return list(grads)
    return [grads[index].clone() if wants else None for index, wants in enumerate(wanted)]


class GroupedMatmul(torch.autograd.Function):
    """`weights` is one [G, out, in] tensor or G matrices; `bias` is [G, out] or None."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, groups: Groups, rows: Tensor, bias: Tensor | None, *weights: Tensor
    ) -> Tensor:
        weight = weights[0] if weights[0].dim() == 3 else weights
        save(ctx, backend, groups, rows, weight)
        return backend.grouped_matmul(rows, groups, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, groups, rows, weight = load(ctx)
        _, _, wants_rows, wants_bias, *wants_weights = ctx.needs_input_grad
        grad_rows = backend.grouped_matmul(grad, groups, weight, backward=True) if wants_rows else None
        grad_bias = backend.grouped_bias_grad(grad, groups) if wants_bias else None
        grad_weights: Sequence[Tensor | None] = [None] * len(wants_weights)
        if any(wants_weights):
            whole = backend.grouped_weight_grad(grad, rows, groups)
            grad_weights = [whole] if isinstance(weight, Tensor) else wanted_parts(whole, wants_weights)
        return None, None, grad_rows, grad_bias, *grad_weights
