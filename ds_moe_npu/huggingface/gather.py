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
    ep_rank, senders = block.shard.ep_rank, range(1, len(ranks))
    pending = deque((buffers[name], sender) for name, own in batches.items() for _ in own for sender in senders)

    def move_next() -> None:
        _move_to_rank_0(*pending[0], block.dispatcher.group)
        pending.popleft()

    def arrivals() -> Iterator[Arrival]:
        for name, number, weight in own_experts(model, block):
            if ep_rank == 0:
                yield name, number, weight
            else:
                buffers[name].copy_(weight)
            for sender in senders:
                move_next()
                if ep_rank == 0:
                    yield name, number + sender * block.num_local_experts, buffers[name]

    meet()
    try:
        yield arrivals()
    except Exception:
        for buffer, sender in pending:
            with contextlib.suppress(RuntimeError):  # that rank is gone
                _move_to_rank_0(buffer, sender, block.dispatcher.group)
        raise


def _move_to_rank_0(buffer: Tensor, sender: int, group: Any) -> None:
    """Copy the sender's buffer to rank 0's by an all-to-all, since `send` would make a communicator for each peer."""
    rank, peers = group.rank(), range(group.size())
    sent = [len(buffer) if (rank, peer) == (sender, 0) else 0 for peer in peers]
    received = [len(buffer) if (rank, peer) == (0, sender) else 0 for peer in peers]
    into, rows = (buffer if any(counts) else buffer.new_empty(0, *buffer.shape[1:]) for counts in (received, sent))
    dist.all_to_all_single(into, rows, received, sent, group)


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
