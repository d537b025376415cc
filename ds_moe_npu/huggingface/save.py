"""Saving a converted model as an ordinary Hugging Face folder. The experts reach rank 0 one at a time."""

import contextlib
import copy
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_moe_npu.huggingface import lora
from ds_moe_npu.huggingface.block import ParallelExperts, blocks
from ds_moe_npu.huggingface.folder import publish, write_in_pieces
from ds_moe_npu.huggingface.layout import layout_of
from ds_moe_npu.huggingface.ties import refuse_ties
from ds_moe_npu.private import TRANSFORMERS

ADVICE = "Call ds_moe_npu.hf.save_pretrained(model, path) on all ranks"
Arrival = tuple[str, int, Tensor]  # a weight's name, the expert's number, and the values


def save_pretrained(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a folder that plain transformers opens. All ranks call this, and rank 0 writes.

    PEFT adapters are merged into what is written; the model itself does not change. If the writing fails, all ranks
    raise, and a model that was in the folder before is still there.

    Args:
        model: a transformers model, or the engine or the `PeftModel` around one.
    """
    model = _unwrap(model)
    for block in blocks(model).values():
        block.join()
    writes = not dist.is_initialized() or dist.get_rank() == 0
    partitioned = any(hasattr(parameter, "ds_id") for parameter in model.parameters())
    state = _gathered_state(model, writes) if partitioned else None
    layers = {at: _bring_to_rank_0(model, block) for at, block in blocks(model).items()}
    with _outcome_shared(path):
        try:
            if writes:
                _write(model, Path(path), state, layers)
        finally:
            # The other ranks send here. After a failure rank 0 still receives, so that none of them is left waiting.
            for arrivals in layers.values():
                for _ in arrivals:
                    pass


def guard_saving(model: Any) -> None:
    """The model's own `save_pretrained` runs on one rank, so it can work only if that rank has all the experts."""
    model.save_pretrained = functools.partial(_save_alone, model)


def _save_alone(
    model: Any, save_directory: str | os.PathLike[str], is_main_process: bool = True, **kwargs: Any
) -> None:
    if TRANSFORMERS.get("_hf_peft_config_loaded", model):  # Only the adapters are written, and every rank has them.
        type(model).save_pretrained(model, save_directory, is_main_process, **kwargs)
    elif any(block.ep_size > 1 for block in blocks(model).values()) or any(kwargs.values()):
        raise RuntimeError(
            f"model.save_pretrained cannot write a converted model's experts. {ADVICE}, or give Trainer a "
            "ds_moe_npu.hf.MoECallback. Nothing has been written."
        )
    elif is_main_process and (not dist.is_initialized() or dist.get_rank() == 0):
        layers = {at: _own_experts(model, block) for at, block in blocks(model).items()}
        _write(model, Path(save_directory), None, layers)


def _unwrap(model: Any) -> PreTrainedModel:
    if isinstance(model, deepspeed.DeepSpeedEngine):
        model = model.module
    model = lora.base_model(getattr(model, "_orig_mod", model))
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"hf.save_pretrained takes a transformers model, not {type(model).__name__}.")
    if any(isinstance(module, MoE) and not isinstance(module, ParallelExperts) for module in model.modules()):
        raise ValueError("transformers cannot open MoE or NPUMoE layers. Save a checkpoint and run ds_moe_npu export.")
    return model


def _gathered_state(model: nn.Module, keep: bool) -> dict[str, Tensor]:
    """The state dict under ZeRO-3, where all ranks call this. Only a rank that is to `keep` it gets the parameters."""
    if lora.has_wrappers(model):
        raise ValueError(
            "Adapters cannot be merged under ZeRO-3. Save them with trainer.save_model(), and merge them with PEFT."
        )
    state = model.state_dict(keep_vars=True)
    whole = {}
    for parameter in model.parameters():
        with deepspeed.zero.GatheredParameters([parameter]):
            if keep:
                whole[parameter] = parameter.detach().to("cpu", copy=True)
    return {key: whole.get(value, value) for key, value in state.items()}


def _write(model: Any, folder: Path, state: dict[str, Tensor] | None, layers: dict[str, Iterator[Arrival]]) -> None:
    if layers:
        refuse_ties(model)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
        plain = copy.copy(model)
        plain._hf_peft_config_loaded = False
        state = state or lora.merged_dense_state(model)
        type(model).save_pretrained(plain, staging, state_dict=state, max_shard_size="5GB")
        for number, (at, arrivals) in enumerate(layers.items()):
            _write_layer(model, at, arrivals, Path(staging, f"routed-{number:05}.safetensors"))
        publish(Path(staging), folder)


def _write_layer(model: Any, at: str, arrivals: Iterator[Arrival], file: Path) -> None:
    block = model.get_submodule(at)
    layouts = {
        name: layout_of(model, f"{lora.plain_path(at)}.{name}", stack.detach().to(weights[0].dtype))
        for (name, weights), stack in zip(block.weights().items(), block.form.parameters(), strict=True)
    }
    tensors = {key: tensor for layout in layouts.values() for key, tensor in layout.tensors.items()}
    pieces = (piece for name, number, weight in arrivals for piece in layouts[name].pieces(number, weight.cpu()))
    write_in_pieces(file, tensors, pieces)


def _own_experts(model: nn.Module, block: ParallelExperts) -> Iterator[Arrival]:
    updates = lora.pending_updates(model, block)
    for name in block.weights():
        for number, weight in block.local_weights(name).items():
            for update in updates:
                if update.name == name:
                    weight = weight.addmm(update.left[number], update.right[number], alpha=update.scale)
            yield name, number, weight.detach()


def _bring_to_rank_0(model: nn.Module, block: ParallelExperts) -> Iterator[Arrival]:
    """Yields every expert on rank 0 and nothing elsewhere. The ranks of its group must all run it to the end."""
    ranks, device = block.group_ranks, get_accelerator().current_device_name()
    if block.ep_size == 1 or ranks[0] != 0:
        if ranks[0] == 0:
            yield from _own_experts(model, block)
        return
    group = block.core.group
    for name, number, weight in _own_experts(model, block):
        if block.ep_rank > 0:
            dist.send(weight.contiguous().to(device), 0, group)
            continue
        yield name, number, weight
        for index, rank in enumerate(ranks[1:], start=1):
            received = torch.empty(weight.shape, dtype=weight.dtype, device=device)
            dist.recv(received, rank, group)
            yield name, block.placement.held_by(index)[block.placement.local_id(number)], received


@contextlib.contextmanager
def _outcome_shared(path: str | os.PathLike[str]) -> Iterator[None]:
    """The ranks leave together, and if rank 0 has failed they all raise."""
    if not dist.is_initialized():
        yield
        return
    failure = [""]
    try:
        yield
    except Exception as error:
        dist.broadcast_object_list([f"{type(error).__name__}: {error}"], src=0)
        raise
    dist.broadcast_object_list(failure, src=0)
    if failure[0]:
        raise RuntimeError(f"Rank 0 could not save the model to {path}. {failure[0]}")
