"""Bringing a converted model's experts to rank 0, a few at a time."""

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
from ds_moe_npu.huggingface.layout import batch_size

# A stack's name, an expert's number, and the weights [n, ...] from that one on. These hold until the next arrival.
Arrival = tuple[str, int, Tensor]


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
    device = get_accelerator().current_device_name()
    batches = {name: _batches(stack) for name, stack in block.stacks().items()}
    buffers = {name: torch.empty(own[0].shape, dtype=own[0].dtype, device=device) for name, own in batches.items()}
    peers = ranks[1:] if block.shard.ep_rank == 0 else [0]
    pending = deque((buffers[name], peer) for name, own in batches.items() for _ in own for peer in peers)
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
        for index, weights in enumerate(_batches(stack)):
            rows = slice(index * len(weights), (index + 1) * len(weights))
            for update in updates:
                if update.name == name:
                    with torch.autocast(weights.device.type, enabled=False):
                        weights = weights.baddbmm(update.left[rows], update.right[rows], alpha=update.scale)
            yield name, block.held[rows.start], weights.detach()


def _batches(stack: Tensor) -> tuple[Tensor, ...]:
    return stack.detach().split(batch_size(len(stack), stack.nbytes // len(stack)))
