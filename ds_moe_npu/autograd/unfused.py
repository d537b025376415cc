"""The experts' MLP with an autograd node for each step, for rows that are sorted by expert."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.autograd.matmul import GroupedMatmul
from ds_moe_npu.autograd.saved import cast_weight, load, save
from ds_moe_npu.backends.interface import Backend
from ds_moe_npu.backends.values import MLP, Activation, Groups, Stack, stacked


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, activation: Activation, pre: Tensor) -> Tensor:
        save(ctx, backend, activation, pre)
        return backend.activate(pre, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, activation, pre = load(ctx)
        return None, None, backend.activate_backward(grad, pre, activation)


def unfused_mlp(backend: Backend, mlp: MLP, rows: Tensor, sizes: Sequence[int]) -> Tensor:
    """[N, H] to [N, H], in the dtype of `rows`. An activation given as a callable runs once, under plain autograd."""

    def multiply(inputs: Tensor, groups: Groups, weight: Stack, bias: Stack | None) -> Tensor:
        matrices = (cast_weight(matrix, rows.dtype) for matrix in ([weight] if isinstance(weight, Tensor) else weight))
        return GroupedMatmul.apply(
            backend, groups, inputs, None if bias is None else stacked(bias).to(rows.dtype), *matrices
        )

    def activate(pre: Tensor, activation: Activation) -> Tensor:
        if callable(activation.function):
            return activation(pre).to(rows.dtype)
        return Activate.apply(backend, activation, pre)

    return mlp.run(rows, Groups.from_host(sizes, rows.device), multiply, activate).rows
