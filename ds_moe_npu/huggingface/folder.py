"""Writing the files of a Hugging Face folder."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ds_moe_npu.checkpoint.writers import safetensors_head


def write_in_pieces(path: Path, tensors: Mapping[str, Tensor], pieces: Iterable[tuple[str, int, Tensor]]) -> None:
    """A safetensors file of `tensors`, which are on the meta device. The library needs them all in memory at once.

    Args:
        pieces: the values, each with its tensor's name and its offset in elements.
    """
    head, starts = safetensors_head(tensors, {"format": "pt"})
    with path.open("wb") as file:
        file.write(head)
        for name, offset, values in pieces:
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
