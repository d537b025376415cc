"""Keeping a rank whose sequences have ended in `generate` until its peers' have, since they need its experts."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from ds_moe_npu.huggingface.block import ParallelExperts, blocks
from ds_moe_npu.private import TRANSFORMERS


def keep_in_step(model: Any) -> None:
    """Trainers call `generate` themselves, some with `synced_gpus=False`, so the model decides and not its caller."""
    block = max(blocks(model).values(), key=lambda each: each.ep_size)
    if block.ep_size > 1 and model.can_generate():
        model._extract_generation_mode_kwargs = functools.partial(_synced, model)
        model._has_unfinished_sequences = functools.partial(_any_unfinished, block)


def _synced(model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    TRANSFORMERS.get("_has_unfinished_sequences")
    options = TRANSFORMERS.get("_extract_generation_mode_kwargs", type(model))(model, *args, **kwargs)
    return options | {"synced_gpus": True} if "synced_gpus" in options else options  # a custom loop takes none


def _any_unfinished(block: ParallelExperts, this_peer_finished: bool, synced_gpus: bool, device: torch.device) -> bool:
    """transformers would ask the whole job, but only the ranks that share these experts have to generate together."""
    block.join()
    unfinished = torch.tensor(0.0 if this_peer_finished else 1.0, device=device)
    dist.all_reduce(unfinished, group=block.core.group)
    return bool(unfinished)
