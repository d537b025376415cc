"""Writing the files of a Hugging Face folder, so that a kill leaves the earlier model or the new one.

1. The new weight files move in beside the old ones, under names that are free, with an index of their own.
2. The new `config.json` moves in, and names that index as `transformers_weights`. This one rename switches the model.
3. The usual index and the plain config take over, and the old weights are removed.

Only renames are needed, so this works on file systems without links.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ds_moe_npu.checkpoint.files import safetensors_head
from ds_moe_npu.utils.atomic_write import flush, flush_all, locked_workspace
from ds_moe_npu.utils.log import warn_once

# transformers' names, ours, and those of published models, such as `model.safetensors-00001-of-00014.safetensors`.
_WEIGHT_FILE = re.compile(r"model(-save\d+)?((\.safetensors)?-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def write_in_chunks(path: Path, tensors: Mapping[str, Tensor], chunks: Iterable[tuple[str, int, Tensor]]) -> None:
    """Write a safetensors file of `tensors`, which are on the meta device. The library would need them all in memory.

    Args:
        chunks: the values, each with its tensor's name and its offset in elements.
    """
    head, starts = safetensors_head(tensors, {"format": "pt"})
    with path.open("wb") as file:
        file.write(head)
        for name, offset, values in chunks:
            file.seek(starts[name] + offset * values.element_size())
            file.write(values.contiguous().view(torch.uint8).numpy().data)


def write_index(folder: Path) -> None:
    """Number the weight files in `folder`, and list their tensors."""
    files = sorted(folder.glob("*.safetensors"))
    weight_map, size = {}, 0
    for number, file in enumerate(files, start=1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        with safe_open(file, "pt") as opened:
            weight_map.update(dict.fromkeys(opened.keys(), name))
        with file.open("rb") as raw:
            size += file.stat().st_size - 8 - int.from_bytes(raw.read(8), "little")
        file.replace(folder / name)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A hidden folder to fill with a config, weights and their index. If the block ends well, they move into `folder`.

    Files that are neither weights nor replaced stay.
    """
    if (folder / ADAPTER_CONFIG_NAME).exists():
        warn_once(f"{folder} also holds an adapter, which transformers will add to the saved model. Keep them apart.")
    elif others := sorted(file.name for file in folder.glob("*.safetensors") if not _WEIGHT_FILE.fullmatch(file.name)):
        warn_once(f"{folder} also holds {others[0]}, which other tools may take for the saved model's weights.")
    with locked_workspace(folder / ".partial", folder) as new:
        yield new
        _switch(folder, new)


def _switch(folder: Path, new: Path) -> None:
    """Move the files of `new` into `folder`, in the three steps at the top of this file."""
    old = set(filter(_WEIGHT_FILE.fullmatch, os.listdir(folder)))
    index, config = (json.loads((new / name).read_text()) for name in (SAFE_WEIGHTS_INDEX_NAME, CONFIG_NAME))
    stems = (f"model-save{number}" for number in itertools.count(2))
    stem = next(stem for stem in stems if not any(name.startswith(stem) for name in old))
    files, own_index = set(index["weight_map"].values()), SAFE_WEIGHTS_INDEX_NAME.replace("model", stem)
    names = {file: file if old.isdisjoint(files) else file.replace("model", stem) for file in files}
    index["weight_map"] = {key: names[file] for key, file in index["weight_map"].items()}
    _write_json(new / SAFE_WEIGHTS_INDEX_NAME, index)
    _write_json(new / own_index, index)
    _write_json(new / "switching.json", config | {"transformers_weights": own_index})
    flush_all(new)

    for moves in (names | {own_index: own_index}, {"switching.json": CONFIG_NAME}):
        for source, target in moves.items():
            (new / source).replace(folder / target)
        flush(folder)
    for path in [path for path in new.iterdir() if path.name != CONFIG_NAME]:
        if path.is_dir():
            shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
        else:
            path.replace(folder / path.name)
    (folder / SAFE_WEIGHTS_NAME).unlink(missing_ok=True)  # transformers would prefer it to the index.
    flush(folder)
    (new / CONFIG_NAME).replace(folder / CONFIG_NAME)
    flush(folder)
    for name in (old | {own_index}) - {SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME}:
        (folder / name).unlink()


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")
