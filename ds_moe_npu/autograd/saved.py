"""Saving nested values for backward, so that checkpointing and offload hooks see every tensor in them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ds_moe_npu.checks import check_eager
from ds_moe_npu.private import TORCH

_SOURCE = "_moe_npu_source"


@dataclass(frozen=True, slots=True)
class _Hole:
    """Where a tensor was.

    A view or a cast of a weight that ZeRO-3 has gathered would keep that much memory until the backward pass. So the
    Parameter is saved, which ZeRO empties and fills again, and the hole says how to get from it to the tensor.
    """

    view: tuple[Any, Any, int] | None = None  # shape, strides and offset
    dtype: torch.dtype | None = None

    def fill(self, saved: Tensor) -> Tensor:
        if self.view is None:
            return saved
        shape, strides, offset = self.view
        return saved.as_strided(shape, strides, saved.storage_offset() + offset).to(self.dtype)


@dataclass(frozen=True, slots=True)
class _Parameters:
    """Where a list of them was. There is one for each expert, so they are not taken one by one."""

    count: int


_HOLE = _Hole()
_LEAVES, _NESTED = (Tensor, _Hole, _Parameters), (list, tuple)


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    copy = weight.to(dtype)
    if copy is not weight and _gathered_behind(weight) is not None:
        setattr(copy, _SOURCE, weight)
    return copy


def _gathered_behind(tensor: Tensor) -> Tensor | None:
    base = tensor if type(tensor) is not Tensor or (viewed := TORCH.get("_base", tensor)) is None else viewed
    return base if hasattr(base, "ds_id") else None


def _replace(value: Any, leaf: Callable[[Any], Any]) -> Any:
    if not isinstance(value, _NESTED):
        return leaf(value) if isinstance(value, _LEAVES) else value
    if hasattr(value, "_fields"):
        return type(value)(*[_replace(item, leaf) for item in value])
    kinds = set(map(type, value))
    if kinds <= {int}:
        return value[:]
    return leaf(value) if kinds == {nn.Parameter} else type(value)([_replace(item, leaf) for item in value])


def save(ctx: Any, *values: Any) -> None:
    """Keep `values`, which are tensors, tuples and lists of them at any depth, and anything else."""
    tensors: list[Tensor] = []

    def take(tensor: Any) -> object:
        if isinstance(tensor, _NESTED):
            tensors.extend(tensor)
            return _Parameters(len(tensor))
        source = getattr(tensor, _SOURCE, tensor)
        if (weight := _gathered_behind(source)) is None or weight is tensor:
            tensors.append(tensor)
            return _HOLE
        tensors.append(weight)
        return _Hole(
            (source.shape, source.stride(), int(source.storage_offset() - weight.storage_offset())), tensor.dtype
        )

    ctx.skeleton = [_replace(value, take) for value in values]
    ctx.save_for_backward(*tensors)


def load(ctx: Any) -> tuple[Any, ...]:
    """What `save` kept. Every backward starts here, so this is where a backward that is itself recorded is refused."""
    check_eager()
    if torch.is_grad_enabled():
        raise NotImplementedError("ds_moe_npu has no gradients of gradients. Run backward without create_graph=True.")
    tensors = iter(ctx.saved_tensors)

    def fill(hole: _Hole | _Parameters) -> Tensor | list[Tensor]:
        return hole.fill(next(tensors)) if isinstance(hole, _Hole) else list(itertools.islice(tensors, hole.count))

    return tuple(_replace(value, fill) for value in ctx.skeleton)
