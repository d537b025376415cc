"""Saving and loading a converted model's stacks: one file for each layer and expert-parallel rank."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ds_moe_npu.checkpoint.format import (
    FORMAT,
    FORMAT_KEY,
    STACKS_KEY,
    ExpertKey,
    Stack,
    expert_file,
    join_shards,
    shard_file,
    stacks_of,
    take_shard,
)
from ds_moe_npu.dispatch import ExpertPlacement
from ds_moe_npu.engine.shards import is_converted, moe_layers, sharded_weights
from ds_moe_npu.utils.patching import replaced
from ds_moe_npu.utils.private import DEEPSPEED

State = dict[str, Any]


def converted_layers(engine: Any) -> dict[int, Any]:
    """The converted layers, by their numbers among all MoE layers."""
    return {index: layer for index, layer in enumerate(moe_layers(engine.module).values()) if is_converted(layer)}


def describe(engine: Any, exclude_frozen: bool) -> State:
    """The entries of the model file that make it format 2. A model without stacks has none."""
    numbers, stacks = {layer.shard: index for index, layer in converted_layers(engine).items()}, {}
    for name, weight in sharded_weights(engine.module).items():
        shard, saved = weight.shard, weight.parameter.requires_grad or not exclude_frozen
        stack = Stack(numbers[shard], shard.experts, shard.ep_size, weight.whole_shape, weight.interleaved, saved)
        stacks[name] = stack._asdict()
    return {STACKS_KEY: stacks, FORMAT_KEY: FORMAT} if stacks else {}


def path_of(engine: Any, root: Path, tag: str, name: str) -> Path:
    """The path of this model-parallel rank's file, given the name that the file has on model-parallel rank 0."""
    own = Path(DEEPSPEED.get("_get_ckpt_name", engine)(str(root), tag)).name
    return root / tag / name.replace("mp_rank_00", own[own.index("mp_rank_") :].removesuffix("_model_states.pt"))


def save(engine: Any, root: Path, tag: str, stacks: dict[str, Stack]) -> None:
    """Write each shard from its first replica. A layer with nothing to save gets no file."""
    weights, writer = sharded_weights(engine.module), engine.checkpoint_engine
    is_writer = getattr(writer, "is_data_parallel_writer", lambda replica: replica == 0)
    for index, layer in converted_layers(engine).items():
        names = [name for name, stack in stacks.items() if stack.layer == index and stack.saved]
        if names and is_writer(dist.get_rank(engine.expert_data_parallel_group[layer.expert_group_name])):
            # Copies, because torch.save would write all of the flat buffer that ZeRO's Parameters are views of.
            state = {name: weights[name].parameter.detach().to("cpu", copy=True) for name in names}
            writer.save(state, str(path_of(engine, root, tag, shard_file(index, layer.shard.ep_rank))))


def files_needed(model_state: State, index: int, layer: Any) -> list[str]:
    """The files that hold this rank's experts of a converted layer, at whichever `ep_size` they were saved."""
    held = layer.shard.held
    if STACKS_KEY not in model_state:
        return [expert_file(index, number) for number in held]
    saved = (stack for stack in stacks_of(model_state).values() if stack.layer == index and stack.saved)
    if (stack := next(saved, None)) is None:
        return []
    rank_of = ExpertPlacement(stack.experts, stack.ep_size).rank_of
    return [shard_file(index, rank) for rank in range(rank_of(held[0]), rank_of(held[-1]) + 1)]


def read(engine: Any, model_state: State, open_file: Callable[[str], State]) -> State:
    """Read this rank's shards, and return them by name."""
    stacks, shards = stacks_of(model_state), {}
    for index, layer in converted_layers(engine).items():
        files, held = list(map(open_file, files_needed(model_state, index, layer))), layer.shard.held
        for name in files[0] if files else ():
            if key := ExpertKey.parse(name):  # format 1
                experts = [file[str(key._replace(number=number))] for number, file in zip(held, files, strict=True)]
                shards[key.layer + key.weight] = torch.stack(experts)
                continue
            stack = stacks[name]
            each = stack.experts // stack.ep_size
            joined = join_shards([file[name] for file in files], each, stack.interleaved)
            wanted = range(held.start % each, held.start % each + len(held))
            shards[name] = take_shard(joined, each * len(files), wanted, stack.interleaved)
    return shards


@contextlib.contextmanager
def without_expert_files(engine: Any) -> Iterator[None]:
    """Inside, the engine does not look for a file for each converted expert."""
    with contextlib.ExitStack() as stack:
        for layer in converted_layers(engine).values():
            stack.enter_context(replaced(layer, "num_local_experts", 0))
        yield
