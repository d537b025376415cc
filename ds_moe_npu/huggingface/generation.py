"""Keeping a rank whose sequences have ended in `generate` until its peers' have, since they need its experts.

transformers' `synced_gpus` is not enough. Trainers turn it off, and it goes on with the finished sequences, which
lengthens their cache and fails without one.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist

from ds_moe_npu.huggingface.block import ParallelExperts, blocks
from ds_moe_npu.log import warn_once
from ds_moe_npu.private import TRANSFORMERS


def keep_in_step(model: Any) -> None:
    """Every loop of `generate` asks this method before each further forward pass, whoever has called it."""
    block = max(blocks(model).values(), key=lambda each: each.ep_size)
    if block.ep_size > 1 and model.can_generate():
        if not hasattr(model, "_has_unfinished_sequences"):
            warn_once(TRANSFORMERS.lacks("_has_unfinished_sequences"))
        model._has_unfinished_sequences = functools.partial(_goes_on, model, block)


def _goes_on(
    model: Any, block: ParallelExperts, this_peer_finished: bool, synced_gpus: bool, device: torch.device
) -> bool:
    block.join()
    group = None if synced_gpus else block.core.group  # A caller who asks for the whole job may have wider layers.
    while True:
        unfinished = torch.tensor(0.0 if this_peer_finished else 1.0, device=device)
        dist.all_reduce(unfinished, group=group)
        if not this_peer_finished or not unfinished:
            return not this_peer_finished
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=False)
