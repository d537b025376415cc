"""Opening a checkpoint's model-parallel ranks. Each tensor-parallel rank of each pipeline stage has its own files."""

import itertools
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from ds_moe_npu.checkpoint.format import MODEL_FILE, TIED, MismatchError, check_belongs, of_mp_rank, record_of
from ds_moe_npu.checkpoint.model import UNSPREAD, SavedModel, TpRank, check_format, open_model
from ds_moe_npu.checkpoint.reader import read

State = dict[str, Any]
ZERO_TO_FP32_ADVICE = "DeepSpeed's zero_to_fp32 gives its weights, which a converted model loads to start a new run."
_NAME = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")


def open_mp_ranks(folder: Path, tag: str) -> list[list[SavedModel]]:
    """For each tensor-parallel rank, its stages in order. Checks every file that holds weights."""
    states = _read_states(folder)
    tp_size = _tp_size(folder, states)
    if len(states) % tp_size:
        raise MismatchError(f"{folder} has files of {tp_size} tensor-parallel ranks, but {len(states)} model files.")
    result = []
    for tp_rank in range(tp_size):
        own = {mp_rank: states[mp_rank] for mp_rank in range(tp_rank, len(states), tp_size)}
        dense = _read_dense_stages(folder, tp_rank, own)
        stages = []
        for mp_rank, state in own.items():
            is_spread = _experts_are_spread(folder, range(mp_rank - tp_rank, mp_rank - tp_rank + tp_size))
            tp = TpRank(tp_rank, tp_size) if is_spread else UNSPREAD
            stages.append(open_model(folder, tag, state, mp_rank, tp, dense.get(mp_rank)))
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
    for mp_rank in range(1, first.get("mp_world_size", 1)):
        path = folder / of_mp_rank(MODEL_FILE, mp_rank)
        states.append(state := read(path, "module", "dp_world_size"))
        check_belongs(path, state, first)
        if any(state.get(key) != first.get(key) for key in ("global_steps", "dp_world_size", "mp_world_size")):
            raise MismatchError(f"{path} is of another step or job than {MODEL_FILE}. Restore it, or use another tag.")
    if not any(state.get("num_experts") and isinstance(state["num_experts"], list) for state in states):
        raise ValueError(f"{folder} has no MoE layer, or is from a run without ds_moe_npu. {ZERO_TO_FP32_ADVICE}")
    return states


def _tp_size(folder: Path, states: list[State]) -> int:
    """The tensor-parallel size. Where it is not recorded: a stage's ranks are adjacent, and name weights alike."""
    if dimensions := states[0].get("checkpoint_parallel_dimensions"):
        return dimensions["tp_degree"]
    if any(state["module"] is None for state in states):
        return 1 + max((tp_rank for _, tp_rank in layer_files(folder)), default=0)
    return len(list(itertools.takewhile(lambda state: list(state["module"]) == list(states[0]["module"]), states)))


def _experts_are_spread(folder: Path, mp_ranks: range) -> bool:
    """Whether each expert is whole in the files of one tensor-parallel rank, as without expert tensor parallelism."""
    pattern = f"layer_*_{MODEL_FILE}"  # the files of experts and of shards
    held = [
        {path.name.partition("_mp_")[0] for path in folder.glob(of_mp_rank(pattern, mp_rank))} for mp_rank in mp_ranks
    ]
    return all(held) and sum(map(len, held)) == len(set().union(*held))


def layer_files(folder: Path) -> dict[tuple[int, int], Path]:
    """The files of the stages without experts, by layer number and tensor-parallel rank."""
    matches = filter(None, (_NAME.fullmatch(path.name) for path in folder.iterdir()))
    return dict(sorted(((int(match[1]), int(match[2] or 0)), folder / match[0]) for match in matches))


def _read_dense_stages(folder: Path, tp_rank: int, stages: dict[int, State]) -> dict[int, State]:
    """The weights of those `stages` of this tensor-parallel rank whose model files hold none."""
    dense = {mp_rank: state for mp_rank, state in stages.items() if state["module"] is None}
    listed = {mp_rank: (record := record_of(state)) and record.layer_files for mp_rank, state in dense.items()}
    if any(files is None for files in listed.values()):
        return _read_unlisted(folder, tp_rank, dense)
    weights: dict[int, State] = {mp_rank: {} for mp_rank in dense}
    for mp_rank, files in listed.items():
        for file, prefix in (files or {}).items():
            check_belongs(folder / file, layer := read(folder / file), dense[mp_rank])
            weights[mp_rank] |= {prefix + name: value for name, value in layer.items()}
    return weights


def _read_unlisted(folder: Path, tp_rank: int, stages: dict[int, State]) -> dict[int, State]:
    """Read layer files that no record assigns to a stage. Each stage gets all but the other stages' tied layers."""
    trained = {mp_rank: _trained_layers(state) for mp_rank, state in stages.items()}
    layers = {f"{number}.": read(path) for (number, owner), path in layer_files(folder).items() if owner == tp_rank}
    # The optimizer knows a tied layer by its key, and so by no number.
    unknown = [prefix for prefix in layers if not any(prefix in own for own in trained.values())]
    tied: dict[int, State] = defaultdict(dict)
    for mp_rank, own in trained.items():
        for prefix, shapes in own.items():
            fitting = (number for number in unknown if _fits(layers[number], shapes))
            if prefix.startswith(TIED) and (number := next(fitting, None)):
                unknown.remove(number)
                tied[mp_rank] |= {prefix + name: value for name, value in layers.pop(number).items()}
            elif not prefix.startswith(TIED) and prefix not in layers:
                raise FileNotFoundError(f"The file of layer {prefix.rstrip('.')} is missing from {folder}.")
    numbered = {prefix + name: value for prefix, layer in layers.items() for name, value in layer.items()}
    return {mp_rank: tied[mp_rank] | numbered for mp_rank in trained}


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
