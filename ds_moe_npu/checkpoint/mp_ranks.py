"""A checkpoint's parts: DeepSpeed saves one for each slice (tensor-parallel rank) of each pipeline stage."""

import itertools
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from ds_moe_npu.checkpoint.format import MODEL_FILE, TIED, MisfitError, check_belongs, of_part, record_of
from ds_moe_npu.checkpoint.model import ALONE, SavedModel, Slice, check_format, open_model
from ds_moe_npu.checkpoint.reader import read

State = dict[str, Any]
WITHOUT_US = "DeepSpeed's zero_to_fp32 gives its weights, which a converted model loads to start a new run."
_NAME = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")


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
        result.append(_with_tied_layers(stages))
    return result


def _with_tied_layers(stages: list[SavedModel]) -> list[SavedModel]:
    """A stage without experts writes no file for a tied layer that has a `forward_fn`. Take another stage's copy."""
    tied = {name: value for model in stages for name, value in model.weights.items() if name.startswith(TIED)}
    return [replace(model, weights=tied | model.weights) if model.is_by_layer else model for model in stages]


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


def layer_files(folder: Path) -> dict[tuple[int, int], Path]:
    """By the layer's number and the slice's."""
    matches = filter(None, (_NAME.fullmatch(path.name) for path in folder.iterdir()))
    return dict(sorted(((int(match[1]), int(match[2] or 0)), folder / match[0]) for match in matches))


def count_slices(folder: Path) -> int:
    return 1 + max((index for _, index in layer_files(folder)), default=0)


def read_dense_stages(folder: Path, index: int, stages: dict[int, State]) -> dict[int, State]:
    """The weights of those `stages` of slice `index` whose model files hold none."""
    dense = {part: state for part, state in stages.items() if state["module"] is None}
    listed = {part: (record := record_of(state)) and record.layer_files for part, state in dense.items()}
    if any(files is None for files in listed.values()):
        return _read_unlisted(folder, index, dense)
    weights: dict[int, State] = {part: {} for part in dense}
    for part, files in listed.items():
        for file, prefix in (files or {}).items():
            check_belongs(folder / file, layer := read(folder / file), dense[part])
            weights[part] |= {prefix + name: value for name, value in layer.items()}
    return weights


def _read_unlisted(folder: Path, index: int, stages: dict[int, State]) -> dict[int, State]:
    """Without a record, nothing says which stage wrote a file. So each stage gets all but the others' tied layers."""
    trained = {part: _trained_layers(state) for part, state in stages.items()}
    layers = {f"{number}.": read(path) for (number, owner), path in layer_files(folder).items() if owner == index}
    # The optimizer knows a tied layer by its key, and so by no number.
    unknown = [prefix for prefix in layers if not any(prefix in own for own in trained.values())]
    tied: dict[int, State] = defaultdict(dict)
    for part, own in trained.items():
        for prefix, shapes in own.items():
            fitting = (number for number in unknown if _fits(layers[number], shapes))
            if prefix.startswith(TIED) and (number := next(fitting, None)):
                unknown.remove(number)
                tied[part] |= {prefix + name: value for name, value in layers.pop(number).items()}
            elif not prefix.startswith(TIED) and prefix not in layers:
                raise FileNotFoundError(f"The file of layer {prefix.rstrip('.')} is missing from {folder}.")
    numbered = {prefix + name: value for prefix, layer in layers.items() for name, value in layer.items()}
    return {part: tied[part] | numbered for part in trained}


def _trained_layers(state: State) -> dict[str, State]:
    """For each layer's prefix, the shapes of its weights in the optimizer. Only ZeRO lists them."""
    layers: dict[str, State] = defaultdict(dict)
    for shapes in state.get("param_shapes") or ():
        for name, shape in shapes.items():
            if match := re.fullmatch(rf"((?:{re.escape(TIED)}[^.]+|\d+)\.)(.+)", name):
                layers[match[1]][match[2]] = tuple(shape)
    return layers


def _fits(layer: State, shapes: State) -> bool:
    return all(getattr(layer.get(name), "shape", None) == shape for name, shape in shapes.items())
