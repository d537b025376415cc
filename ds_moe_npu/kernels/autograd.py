"""An autograd node for each kernel, and how all our nodes save their tensors.

These nodes serve the public operators and the slower schedules. `dispatch/pipeline.py` has one node for a whole pass.

ZeRO-3 frees a gathered Parameter after the forward pass, but a saved view or cast of it would keep the memory in use.
So `save` keeps the Parameter in its place, and `load` makes the view or cast again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.kernels.backward import wanted_parts
from ds_moe_npu.kernels.indices import Groups, Permutation, TokensPerExpert
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.kernels.mlp import MLP, Activation, Stack, stacked
from ds_moe_npu.kernels.packed import Packed
from ds_moe_npu.utils.private import TORCH
from ds_moe_npu.utils.validation import check_eager

_SOURCE = "_moe_npu_source"


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a weight, so that `save` can trace the copy back to its Parameter."""
    copy = weight.to(dtype)
    if copy is not weight and _gathered_behind(weight) is not None:
        setattr(copy, _SOURCE, weight)
    return copy


def save(ctx: Any, tensors: Sequence[Tensor | None], weights: Sequence[Tensor] = ()) -> None:
    """Save through autograd, so that checkpointing and offload hooks see everything."""
    ctx.first_weight, ctx.views = len(tensors), {}
    weights = list(weights)
    for index, weight in enumerate(weights):
        if type(weight) is Tensor:  # and not a Parameter
            source = getattr(weight, _SOURCE, weight)
            if (parameter := _gathered_behind(source)) is not None and parameter is not weight:
                offset = source.storage_offset() - parameter.storage_offset()
                weights[index], ctx.views[index] = parameter, (source.shape, source.stride(), offset, weight.dtype)
    ctx.save_for_backward(*tensors, *weights)


def load(ctx: Any) -> tuple[Sequence[Any], list[Tensor]]:
    """The tensors and the weights that `save` was given."""
    check_backward()
    saved = ctx.saved_tensors
    weights = list(saved[ctx.first_weight :])
    for index, (shape, strides, offset, dtype) in ctx.views.items():
        weights[index] = weights[index].as_strided(shape, strides, weights[index].storage_offset() + offset).to(dtype)
    return saved[: ctx.first_weight], weights


def check_backward() -> None:
    """Refuse a backward pass that is itself recorded. Every backward starts with this, or with `load`."""
    check_eager()
    if torch.is_grad_enabled():
        raise NotImplementedError("ds_moe_npu has no gradients of gradients. Run backward without create_graph=True.")


def _gathered_behind(tensor: Tensor) -> Tensor | None:
    """The ZeRO-3 Parameter that this tensor is, or is a view of; otherwise None."""
    base = tensor if type(tensor) is not Tensor or (viewed := TORCH.get("_base", tensor)) is None else viewed
    return base if hasattr(base, "ds_id") else None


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


class GroupedMatmul(torch.autograd.Function):
    """`weights` is one [G, out, in] tensor, G matrices, or a `Packed`'s two tensors. `bias` is [G, out] or None."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, groups: Groups, rows: Tensor, bias: Tensor | None, *weights: Tensor
    ) -> Tensor:
        ctx.backend, ctx.groups, ctx.is_stacked = backend, groups, weights[0].dim() == 3
        save(ctx, [rows], weights)
        return backend.grouped_matmul(rows, groups, _as_stack(backend, weights, rows.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, groups, ((rows,), weights) = ctx.backend, ctx.groups, load(ctx)
        _, _, wants_rows, wants_bias, *wants_weights = ctx.needs_input_grad
        grad_rows = grad_bias = None
        grad_weights: Sequence[Tensor | None] = [None] * len(weights)
        if wants_rows:
            grad_rows = backend.grouped_matmul(grad, groups, _as_stack(backend, weights, grad.dtype), backward=True)
        if wants_bias:
            grad_bias = backend.grouped_weight_grad(grad, grad.new_ones(len(grad), 1), groups).squeeze(2)
        if any(wants_weights):
            whole = backend.grouped_weight_grad(grad, rows, groups)
            grad_weights = [whole] if ctx.is_stacked else wanted_parts(whole, wants_weights)
        return None, None, grad_rows, grad_bias, *grad_weights


def _as_stack(backend: Backend, weights: Sequence[Tensor], dtype: torch.dtype) -> Stack:
    if weights[0].dtype == torch.uint8:
        return backend.unpack(Packed(*weights), dtype)
    return weights[0] if weights[0].dim() == 3 else weights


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
    """Run the MLP on sorted rows [N, H], with a node for each kernel. An activation without one runs once, as it is."""

    def multiply(inputs: Tensor, groups: Groups, weight: Stack, bias: Stack | None) -> Tensor:
        matrices = [weight] if isinstance(weight, Tensor) else weight
        if not isinstance(weight, Packed):
            matrices = [cast_weight(matrix, rows.dtype) for matrix in matrices]
        return GroupedMatmul.apply(
            backend, groups, inputs, None if bias is None else stacked(bias).to(rows.dtype), *matrices
        )

    groups, activation = backend.groups(tokens_per_expert, rows.device), mlp.activation
    pre, _ = mlp.project_up(rows, groups, multiply)
    if backend.has_kernel(activation):
        return mlp.down(Activate.apply(backend, activation, pre), groups, multiply)[0]
    return mlp.down(activation(pre).to(rows.dtype), groups, multiply)[0]
