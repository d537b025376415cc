"""Saving tensors for backward without keeping the weights that ZeRO-3 has gathered in memory.

A view or a cast of such a weight would live until the backward pass. So the Parameter is saved in its place, which ZeRO
empties and fills again, together with how to get from it to the tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.checks import check_eager
from ds_moe_npu.private import TORCH

_SOURCE = "_moe_npu_source"


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that `save` can trace back to its weight."""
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
    base = tensor if type(tensor) is not Tensor or (viewed := TORCH.get("_base", tensor)) is None else viewed
    return base if hasattr(base, "ds_id") else None
