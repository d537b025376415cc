"""A checkpoint's parts: DeepSpeed saves one for each slice (tensor-parallel rank) of each pipeline stage."""

import itertools
from pathlib import Path
from typing import Any

from ds_moe_npu.checkpoint.layer_files import count_slices, read_dense_stages
from ds_moe_npu.checkpoint.model import ALONE, SavedModel, Slice, check_format, open_model
from ds_moe_npu.checkpoint.names import MODEL_FILE, of_part
from ds_moe_npu.checkpoint.reader import read
from ds_moe_npu.checkpoint.record import MisfitError, check_belongs

State = dict[str, Any]
WITHOUT_US = "DeepSpeed's zero_to_fp32 gives its weights, which a converted model loads to start a new run."


def open_parts(folder: Path, tag: str) -> list[list[SavedModel]]:
    """For each slice, its stages in order. Checks every file that holds weights."""
    states = _read_states(folder)
    slices = _count_slices(folder, states)
    if len(states) % slices:
        raise MisfitError(f"{folder} has files of {slices} tensor-parallel ranks, but {len(states)} model files.")
    result = []
    for index in range(slices):
        own = {part: states[part] for part in range(index, len(states), slices)}
        dense = read_dense_stages(folder, index, own)
        stages = []
        for part, state in own.items():
            is_spread = _experts_are_spread(folder, range(part - index, part - index + slices))
            share = Slice(index, slices) if is_spread else ALONE
            stages.append(open_model(folder, tag, state, part, share, dense.get(part)))
        result.append(stages)
    return result


def _read_states(folder: Path) -> list[State]:
    first = read(folder / MODEL_FILE, "module", "dp_world_size")
    check_format(folder, first)
    if first.get("ds_autoep_layers") or first.get("autoep_layers"):
        raise ValueError(f"{folder} was saved with AutoEP, which is not supported. Use DeepSpeed's ds_to_universal.")
    states = [first]
    for part in range(1, first.get("mp_world_size", 1)):
        path = folder / of_part(MODEL_FILE, part)
        states.append(state := read(path, "module", "dp_world_size"))
        check_belongs(path, state, first)
        if any(state.get(key) != first.get(key) for key in ("global_steps", "dp_world_size", "mp_world_size")):
            raise MisfitError(f"{path} is of another step or job than {MODEL_FILE}. Restore it, or use another tag.")
    if not any(state.get("num_experts") and isinstance(state["num_experts"], list) for state in states):
        raise ValueError(f"{folder} has no MoE layer, or is from a run without ds_moe_npu. {WITHOUT_US}")
    return states


def _count_slices(folder: Path, states: list[State]) -> int:
    """Older releases of DeepSpeed do not record it. A stage's slices are neighbours, and name their weights alike."""
    if dimensions := states[0].get("checkpoint_parallel_dimensions"):
        return dimensions["tp_degree"]
    if any(state["module"] is None for state in states):
        return count_slices(folder)
    return len(list(itertools.takewhile(lambda state: list(state["module"]) == list(states[0]["module"]), states)))


def _experts_are_spread(folder: Path, parts: range) -> bool:
    """Without expert tensor parallelism, experts stay whole, and each is in the files of one of a stage's slices."""
    pattern = f"layer_*_{MODEL_FILE}"  # the files of experts and of shards
    held = [{path.name.partition("_mp_")[0] for path in folder.glob(of_part(pattern, part))} for part in parts]
    return all(held) and sum(map(len, held)) == len(set().union(*held))
