"""The weights of pipeline stages without experts. Such a stage saves a numbered file for each layer."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ds_moe_npu.checkpoint.names import TIED
from ds_moe_npu.checkpoint.reader import read
from ds_moe_npu.checkpoint.record import check_belongs, record_of

State = dict[str, Any]
_NAME = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")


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
            elif prefix not in layers:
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
