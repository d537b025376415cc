"""Bringing a converted model's experts to rank 0, one weight at a time."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from ds_moe_npu.checkpoint.together import Meet
from ds_moe_npu.huggingface import lora
from ds_moe_npu.huggingface.block import ParallelExperts

Arrival = tuple[str, int, Tensor]  # a weight's name, the expert's number, and the values, which hold until the next


@contextlib.contextmanager
def experts_on_rank_0(model: nn.Module, block: ParallelExperts, meet: Meet) -> Iterator[Iterator[Arrival]]:
    """Gives all experts on rank 0, and none elsewhere. All ranks enter, and run what they get to its end.

    A rank that raises still sends or receives the rest of the layer, so that none is left waiting. That needs no
    more memory, since the buffers exist before the ranks set out.
    """
    ranks = block.group_ranks
    if ranks[0] != 0 or len(ranks) == 1:
        meet()
        yield own_experts(model, block) if is_rank_0() else iter(())
        return
    device, weights = get_accelerator().current_device_name(), block.stacks()
    buffers = {name: torch.empty(own.shape[1:], dtype=own.dtype, device=device) for name, own in weights.items()}
    peers = ranks[1:] if block.shard.ep_rank == 0 else [0]
    pending = deque((buffers[name], peer) for name, own in weights.items() for _ in block.held for peer in peers)
    move: Any = dist.recv if block.shard.ep_rank == 0 else dist.send

    def move_next() -> None:
        move(*pending[0], block.dispatcher.group)
        pending.popleft()

    def arrivals() -> Iterator[Arrival]:
        for name, number, weight in own_experts(model, block):
            if block.shard.ep_rank > 0:
                buffers[name].copy_(weight)
                move_next()
                continue
            yield name, number, weight
            for index in range(1, len(ranks)):
                move_next()
                yield name, number + index * block.num_local_experts, buffers[name]

    meet()
    try:
        yield arrivals()
    except Exception:
        for buffer, peer in pending:
            with contextlib.suppress(RuntimeError):  # that rank is gone
                move(buffer, peer, block.dispatcher.group)
        raise


def is_rank_0() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def own_experts(model: nn.Module, block: ParallelExperts) -> Iterator[Arrival]:
    """This rank's experts, with the adapters that `model` has around the block merged in."""
    updates = lora.pending_updates(model, block)
    for name, stack in block.stacks().items():
        for index, weight in enumerate(stack.detach()):
            for update in updates:
                if update.name == name:
                    with torch.autocast(weight.device.type, enabled=False):
                        weight = weight.addmm(update.left[index], update.right[index], alpha=update.scale)
            yield name, block.held[index], weight.detach()
