"""A checkpoint as safetensors files of the whole model."""

import json
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from ds_moe_npu.checkpoint.model import find_tag
from ds_moe_npu.checkpoint.names import FORMAT, FORMAT_KEY
from ds_moe_npu.checkpoint.output import check_output, staged
from ds_moe_npu.checkpoint.stored import Stored
from ds_moe_npu.checkpoint.whole import whole_weights
from ds_moe_npu.checkpoint.writers import write_safetensors

SHARD_BYTES = 5 * 10**9


def export(source: Path, output: Path, tag: str | None = None) -> str:
    """Returns a line that says what was written."""
    check_output(output, source)
    folder, tag = find_tag(source, tag)
    slices = whole_weights(folder, tag, masters=True)
    weights = [weight for each in slices for weight in each.values()]
    version = FORMAT if any(weight.is_stack for weight in weights) else 1
    total = sum(weight.values.nbytes for weight in weights)
    with staged(output) as root, tqdm(total=total, desc="export", unit="B", unit_scale=True) as bar:
        for rank, each in enumerate(slices):
            tensors = {name: weight.values for name, weight in each.items()}
            _write(root / f"tp_rank_{rank:02d}" if len(slices) > 1 else root, tensors, version, bar.update)
    masters = sum(weight.is_master for weight in weights)
    origin = f"{masters} of them from master weights" if masters else "as saved: there are no master weights"
    folders = f" Each of the {len(slices)} tensor-parallel ranks has a folder." if len(slices) > 1 else ""
    return f"Wrote {len(weights)} tensors of {tag} to {output}, {origin}.{folders}"


def _write(folder: Path, tensors: dict[str, Stored], version: int, advance: Callable[[int], object]) -> None:
    folder.mkdir(exist_ok=True)
    shards = _shards(tensors)
    for file, shard in shards.items():
        write_safetensors(folder / file, shard, {"format": "pt", FORMAT_KEY: str(version)}, advance)
    if len(shards) > 1:
        weight_map = {name: file for file, shard in shards.items() for name in shard}
        index = {"metadata": {"total_size": sum(each.nbytes for each in tensors.values())}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(tensors: dict[str, Stored]) -> dict[str, dict[str, Stored]]:
    shards: list[dict[str, Stored]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if size and size + tensor.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, start=1)}
