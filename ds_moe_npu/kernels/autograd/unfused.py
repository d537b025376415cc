"""The experts' MLP with an autograd node for each step, for rows that are sorted by expert."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.kernels.autograd.matmul import GroupedMatmul
from ds_moe_npu.kernels.autograd.saved import cast_weight, load, save
from ds_moe_npu.kernels.indices import Groups
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.kernels.mlp import MLP, Activation, Stack, stacked


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, activation: Activation, pre: Tensor) -> Tensor:
        ctx.backend, ctx.activation = backend, activation
        save(ctx, [pre])
        return backend.activate(pre, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (pre,), _ = load(ctx)
        return None, None, ctx.backend.differentiate(pre, ctx.activation)[1](grad)


def unfused_mlp(backend: Backend, mlp: MLP, rows: Tensor, tokens_per_expert: Sequence[int]) -> Tensor:
    """[N, H] to [N, H], in the dtype of `rows`. An activation that has no kernel runs once, under plain autograd."""

    def multiply(inputs: Tensor, groups: Groups, weight: Stack, bias: Stack | None) -> Tensor:
        matrices = (cast_weight(matrix, rows.dtype) for matrix in ([weight] if isinstance(weight, Tensor) else weight))
        return GroupedMatmul.apply(
            backend, groups, inputs, None if bias is None else stacked(bias).to(rows.dtype), *matrices
        )

    groups, activation = backend.groups(tokens_per_expert, rows.device), mlp.activation
    pre, _ = mlp.project_up(rows, groups, multiply)
    if backend.has_kernel(activation):
        return mlp.down(Activate.apply(backend, activation, pre), groups, multiply)[0]
    return mlp.down(activation(pre).to(rows.dtype), groups, multiply)[0]
