"""A checkpoint as safetensors files of the whole model."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from ds_moe_npu.checkpoint.inert import Inert
from ds_moe_npu.checkpoint.layouts import open_optimizer
from ds_moe_npu.checkpoint.model import SavedModel, find_tag, open_model
from ds_moe_npu.checkpoint.names import FORMAT, FORMAT_KEY, ExpertKey
from ds_moe_npu.checkpoint.output import check_output, staged
from ds_moe_npu.checkpoint.stored import Stored
from ds_moe_npu.checkpoint.writers import write_safetensors
from ds_moe_npu.checkpoint.zero3 import Stage3, is_stage_3

SHARD_BYTES = 5 * 10**9


def export(source: Path, output: Path, tag: str | None = None) -> str:
    """Returns a line that says what was written."""
    check_output(output, source)
    folder, tag = find_tag(source, tag)
    stage_3 = Stage3(folder, tag) if is_stage_3(folder) else None
    model = stage_3.model if stage_3 else open_model(folder, tag)
    for name, value in model.weights.items():
        if not isinstance(value, Stored):
            kind = value.name if isinstance(value, Inert) else type(value).__name__
            raise ValueError(f"The model's {name} is a {kind}, but safetensors holds only plain tensors.")
    model = replace(model, weights=model.weights | _shared_experts(model))
    masters = {name: model.weights[name] for name in stage_3.trained} if stage_3 else _masters(model)
    tensors = {name: masters.get(name, weight).shaped(weight.shape) for name, weight in model.weights.items()}
    shards, total = _shards(tensors), sum(tensor.nbytes for tensor in tensors.values())
    metadata = {"format": "pt", FORMAT_KEY: str(FORMAT)}
    with staged(output) as folder, tqdm(total=total, desc="export", unit="B", unit_scale=True) as bar:
        for file, shard in shards.items():
            write_safetensors(folder / file, shard, metadata, bar.update)
        if len(shards) > 1:
            weight_map = {name: file for file, shard in shards.items() for name in shard}
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    origin = f"{len(masters)} of them from master weights" if masters else "as saved: there are no master weights"
    return f"Wrote {len(tensors)} tensors of {model.tag} to {output}, {origin}."


def _shared_experts(model: SavedModel) -> dict[str, Stored]:
    """The experts under the later names of a shared layer. The checkpoint has at most rank 0's under those."""

    def has_no_files(name: str) -> bool:
        return (key := ExpertKey.parse(name)) is not None and key.layer not in model.num_experts

    ties = {name: first for name, first in model.ties().items() if has_no_files(name) and first in model.weights}
    untied = filter(None, (ExpertKey.parse(name) for name in model.weights if has_no_files(name) and name not in ties))
    for layer, count in {key.layer: key.number + 1 for key in untied}.items():
        if count not in model.num_experts.values():
            raise ValueError(
                f"{model.folder} does not say of which layer {layer.rstrip('.')!r} is a second name, and has only "
                "rank 0's experts under it. Load it and save it again with NPUMoE, which records that."
            )
    return {name: model.weights[first] for name, first in ties.items()}


def _masters(model: SavedModel) -> dict[str, Stored]:
    """The master copy of each weight that has one, under every name of a tied weight."""
    optimizer = open_optimizer(model, masters_only=True)
    parameters = {} if optimizer is None else optimizer.parameters
    masters = {name: own.master for name, own in parameters.items() if own.master is not None and name in model.weights}
    by_kind = defaultdict(list)
    for name in masters:
        by_kind[model.weights[name].shape, (ExpertKey.parse(name) or ())[:2]].append(name)
    ties, has_record = model.ties(), model.state.get("shared_params") is not None
    for name, weight in model.weights.items():
        if name in masters:
            continue
        key, twin = ExpertKey.parse(name), ties.get(name)
        if twin is None and (key or not has_record):
            alike = by_kind[weight.shape, (key or ())[:2]]
            twin = next((other for other in alike if model.look_tied(name, other)), None)
        if twin in masters and model.rounds_to(masters[twin], name):
            masters[name] = masters[twin]
    return masters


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
