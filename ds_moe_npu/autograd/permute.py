"""Token permute and unpermute. The gradient of each is a gather too, so neither needs atomics."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.autograd.saved import load, save
from ds_moe_npu.backends.interface import Backend
from ds_moe_npu.backends.values import Layout


class Permute(torch.autograd.Function):
    """`Backend.permute`: returns the rows and their layout. With `most`, only that many rows are kept."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, tokens: Tensor, keys: Tensor, sizes: Sequence[int], most: int | None = None
    ) -> tuple[Tensor, Layout]:
        if most is None:
            rows, layout = backend.permute(tokens, keys, sizes)
        else:
            _, (_, row_of_slot, inverse) = backend.permute(tokens.new_zeros(len(tokens), 1), keys, sizes)
            layout = Layout(most, row_of_slot, None if inverse is None else inverse[:most])
            rows = backend.gather_rows(tokens, layout)
        save(ctx, backend, layout)
        return rows, layout

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _layout: None) -> tuple[Tensor | None, ...]:
        backend, layout = load(ctx)
        return None, backend.sum_rows(grad, layout), None, None, None


class SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, layout: Layout, rows: Tensor, slot_weights: Tensor | None) -> Tensor:
        save(ctx, backend, layout, None if slot_weights is None else rows, slot_weights)
        return backend.sum_rows(rows, layout, slot_weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, layout, rows, slot_weights = load(ctx)
        if slot_weights is None:
            return None, None, backend.gather_rows(grad, layout), None
        return None, None, *backend.sum_rows_backward(grad, rows, layout, slot_weights)
