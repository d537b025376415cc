"""How a converted model's stacked weights, and LoRA's factors for them, are divided among the expert-parallel ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.checkpoint.names import STACKS_KEY


class Stack(NamedTuple):
    """What a checkpoint's model file records of one such weight."""

    layer: int  # the number of its MoE layer
    experts: int
    ep_size: int
    shape: tuple[int, ...]  # of the whole weight
    interleaved: bool  # see `take_shard`
    saved: bool  # false for a frozen weight that was left out

    @property
    def shard_shape(self) -> tuple[int, ...]:
        shape, axis = list(self.shape), -1 if self.interleaved else 0
        shape[axis] //= self.ep_size
        return tuple(shape)


def stacks_of(model_state: Mapping[str, Any]) -> dict[str, Stack]:
    """The stacks that a model file lists, by name. Format 1 has none."""
    return {name: Stack(**fields) for name, fields in model_state.get(STACKS_KEY, {}).items()}


def take_shard(tensor: Tensor, experts: int, wanted: range, interleaved: bool) -> Tensor:
    """The part of `tensor` that belongs to the `wanted` ones of its `experts`. It may be a view.

    A stack [E, ...] and LoRA's A [E * r, in] have one expert after another in their first dimension. LoRA's B
    [out, r * E] is `interleaved`: its columns cycle through the experts. A flattened tensor works too.
    """
    if interleaved:
        return tensor.unflatten(-1, (-1, experts))[..., wanted.start : wanted.stop].flatten(-2)
    return tensor.unflatten(0, (experts, -1))[wanted.start : wanted.stop].flatten(0, 1)


def join_shards(shards: Sequence[Tensor], experts_each: int, interleaved: bool) -> Tensor:
    """The reverse of `take_shard`, in new memory."""
    if interleaved:
        return torch.cat([shard.unflatten(-1, (-1, experts_each)) for shard in shards], -1).flatten(-2)
    return torch.cat(list(shards))
