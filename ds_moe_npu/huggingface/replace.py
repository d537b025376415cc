"""Replacing the model in a Hugging Face folder, so that a kill leaves the earlier model or the new one.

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
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ds_moe_npu.checkpoint.output import flush, flush_all, locked_workspace

_WEIGHT_FILE = re.compile(r"model(-save\d+)?(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A hidden folder to fill with a config, weights and their index. If the block ends well, they move into `folder`.

    Files that are neither weights nor replaced stay.
    """
    with locked_workspace(folder / ".partial", folder) as new:
        yield new
        _switch(folder, new)


def _switch(folder: Path, new: Path) -> None:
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
