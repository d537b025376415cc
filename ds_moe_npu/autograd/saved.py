"""Saving nested values for backward, so that checkpointing and offload hooks see every tensor in them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.checks import check_eager

_HOLE = object()


def _replace(value: Any, leaf: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        items = [_replace(item, leaf) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return leaf(value) if value is _HOLE or isinstance(value, Tensor) else value


def save(ctx: Any, *values: Any) -> None:
    """Keep `values`, which are tensors, tuples and lists of them at any depth, and anything else."""
    tensors: list[Tensor] = []

    def take(tensor: Tensor) -> object:
        tensors.append(tensor)
        return _HOLE

    ctx.skeleton = _replace(values, take)
    ctx.save_for_backward(*tensors)


def load(ctx: Any) -> tuple[Any, ...]:
    """What `save` kept. Every backward starts here, so this is where a backward that is itself recorded is refused."""
    check_eager()
    if torch.is_grad_enabled():
        raise NotImplementedError("ds_moe_npu has no gradients of gradients. Run backward without create_graph=True.")
    tensors = iter(ctx.saved_tensors)
    return _replace(ctx.skeleton, lambda _: next(tensors))
