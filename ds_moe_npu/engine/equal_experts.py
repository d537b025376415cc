"""Noticing that all ranks have filled their shards of a converted layer from one seed.

Each rank then has the same few experts. A layer is judged by a few values from each expert.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_moe_npu.engine import zero3
from ds_moe_npu.engine.shards import is_converted, sharded_weights
from ds_moe_npu.log import warn_once

_SAMPLE_SIZE = 64
_AS_SHARDED = "_moe_npu_as_sharded"


def note_sharded(layer: Any) -> None:
    """Remember the values that the layer was sharded with. Those are right even if its experts repeat."""
    if _AS_SHARDED not in vars(layer):
        vars(layer)[_AS_SHARDED] = _samples(layer)


def check(layer: Any, group: dist.ProcessGroup) -> None:
    """Raise if a stack has been given the same values on all ranks. A collective of the expert-parallel group."""
    if not is_converted(layer) or layer.ep_size == 1:
        return
    by_rank: list[Any] = [None] * layer.ep_size
    dist.all_gather_object(by_rank, (_samples(layer), vars(layer).get(_AS_SHARDED, {})), group=group)
    first, as_sharded = by_rank[0]
    for name, sample in first.items():
        # The engine may have rounded the weights to 16 bits since.
        is_unchanged = name in as_sharded and torch.allclose(sample, as_sharded[name], rtol=2**-7, atol=1e-7)
        is_constant = (sample == sample[0, 0]).all()
        if is_unchanged or is_constant or not all(sample.equal(theirs[name]) for theirs, _ in by_rank):
            continue
        problem = f"{layer.dispatcher.label}: all ranks have the same {name}, though each holds other experts."
        cure = "Give each rank its own seed when you fill a shard, or set the weights before you convert the model."
        if (sample != sample[0]).any():
            raise ValueError(f"{problem} {cure}")
        if len(sample) == 1:  # With one expert on each rank, the two cannot be told apart.
            warn_once(f"{problem} That is right only for an upcycled model. {cure}")


def _samples(layer: Any) -> dict[str, Tensor]:
    """For each stack that has values, [e, n] of them on the host."""
    samples = {}
    for name, weight in sharded_weights(layer).items():
        with zero3.gathered(weight.parameter):
            if not (rows := weight.parameter.detach().flatten(1)).is_meta:
                samples[name] = rows[:, :: max(1, rows.shape[1] // _SAMPLE_SIZE)].to("cpu", torch.float32, copy=True)
    return samples
