"""Consolidating a checkpoint into the whole model's weights, and writing them as safetensors files."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from tqdm import tqdm

from ds_moe_npu.checkpoint.files import Opaque, write_safetensors
from ds_moe_npu.checkpoint.format import FORMAT, FORMAT_KEY, TIED, ExpertKey
from ds_moe_npu.checkpoint.model import SavedModel, find_tag, open_mp_ranks
from ds_moe_npu.checkpoint.resize import Restacked
from ds_moe_npu.checkpoint.stored import Stored
from ds_moe_npu.checkpoint.unpartitioned import open_unpartitioned
from ds_moe_npu.checkpoint.zero import open_partitioned
from ds_moe_npu.checkpoint.zero3 import Stage3, is_stage_3
from ds_moe_npu.utils.atomic_write import check_output, staged

SHARD_BYTES = 5 * 10**9


class Weight(NamedTuple):
    values: Stored
    is_master: bool
    dtype: torch.dtype  # in which the job's model held it
    is_stack: bool  # of a converted model


def whole_weights(folder: Path, tag: str, *, masters: bool) -> list[dict[str, Weight]]:
    """The consolidated weights, by name, for each tensor-parallel rank.

    Without `masters`, master copies are read only if nothing else is saved.
    """
    if is_stage_3(folder):
        stage_3 = Stage3(folder, tag)
        whole = Restacked(_complete(stage_3.model), 1)
        model, trained = whole.model, whole.parameters(stage_3.trained)
        return [
            {
                name: Weight(each, name in trained, _held_as(model, name), name in model.stacks)
                for name, each in model.weights.items()
            }
        ]
    tp_ranks = [[_complete(model) for model in stages] for stages in open_mp_ranks(folder, tag)]
    wholes = {model.mp_rank: Restacked(model, 1) for stages in tp_ranks for model in stages}
    found = {
        m.mp_rank: wholes[m.mp_rank].tensors(_masters(m)) if masters else {} for stages in tp_ranks for m in stages
    }
    return [_join_stages([wholes[model.mp_rank].model for model in stages], found) for stages in tp_ranks]


def _complete(model: SavedModel) -> SavedModel:
    """Add the experts of shared layers, and refuse entries that are no tensors."""
    for name, value in model.weights.items():
        if not isinstance(value, Stored):
            kind = value.name if isinstance(value, Opaque) else type(value).__name__
            raise ValueError(f"The model's {name} is a {kind}, but safetensors holds only plain tensors.")
    return replace(model, weights=model.weights | _shared_experts(model))


def _held_as(model: SavedModel, name: str) -> torch.dtype:
    """The dtype in which a ZeRO-3 job held a weight. Its model file has an empty tensor for each of rank 0's."""
    key = ExpertKey.parse(name)
    return model.state["module"].get(str(key._replace(number=0)) if key else name, model.weights[name]).dtype


def _join_stages(stages: list[SavedModel], masters: dict[int, dict[str, Stored]]) -> dict[str, Weight]:
    """Join the stages into one model, given each mp_rank's `masters`. A tied layer comes from its first stage."""
    joined: dict[str, Weight] = {}
    for model in stages:
        own, first = dict(masters[model.mp_rank]), model.mp_rank - model.tp.rank
        for peer in range(first, first + model.tp.size):
            own |= {name: master for name, master in masters[peer].items() if ExpertKey.parse(name)}
        for name, weight in model.weights.items():
            if name in joined and not name.startswith(TIED) and not model.is_by_layer:
                raise ValueError(
                    f"Several pipeline stages in {model.folder} have a weight {name}. export joins only the stages of "
                    "a PipelineModule, which numbers its layers throughout."
                )
            if name not in joined or (name in own and not joined[name].is_master):
                values = own.get(name, weight).shaped(weight.shape)
                joined[name] = Weight(values, name in own, weight.dtype, name in model.stacks)
    return joined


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
    optimizer = open_partitioned(model) or open_unpartitioned(model, masters_only=True)
    parameters = {} if optimizer is None else optimizer.parameters
    masters = {name: own.master for name, own in parameters.items() if own.master is not None and name in model.weights}
    by_kind = defaultdict(list)
    for name in masters:
        by_kind[model.weights[name].shape, (ExpertKey.parse(name) or ())[:2]].append(name)
    ties, has_record = model.ties(), model.state.get("shared_params") is not None
    for name, weight in model.weights.items():
        if name in masters:
            continue
        key, tied_to = ExpertKey.parse(name), ties.get(name)
        if tied_to is None and (key or not has_record):
            alike = by_kind[weight.shape, (key or ())[:2]]
            tied_to = next((other for other in alike if model.look_tied(name, other)), None)
        if tied_to in masters and model.rounds_to(masters[tied_to], name):
            masters[name] = masters[tied_to]
    return masters


def export(source: Path, output: Path, tag: str | None = None) -> str:
    """Write the checkpoint's whole model to `output`. Returns a line that says what was written."""
    check_output(output, source)
    folder, tag = find_tag(source, tag)
    tp_ranks = whole_weights(folder, tag, masters=True)
    weights = [weight for each in tp_ranks for weight in each.values()]
    if not weights:
        raise ValueError(f"{folder} has no weights to export. Save it without exclude_frozen_parameters.")
    version = FORMAT if any(weight.is_stack for weight in weights) else 1
    total = sum(weight.values.nbytes for weight in weights)
    with staged(output) as root, tqdm(total=total, desc="export", unit="B", unit_scale=True) as bar:
        for rank, each in enumerate(tp_ranks):
            tensors = {name: weight.values for name, weight in each.items()}
            _write(root / f"tp_rank_{rank:02d}" if len(tp_ranks) > 1 else root, tensors, version, bar.update)
    masters = sum(weight.is_master for weight in weights)
    origin = f"{masters} of them from master weights" if masters else "as saved: there are no master weights"
    folders = f" Each of the {len(tp_ranks)} tensor-parallel ranks has a folder." if len(tp_ranks) > 1 else ""
    return f"Wrote {len(weights)} tensors of {tag} to {output}, {origin}.{folders}"


def _write(folder: Path, tensors: dict[str, Stored], version: int, advance: Callable[[int], object]) -> None:
    folder.mkdir(exist_ok=True)
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        shard = {name: tensors[name] for name in names}
        write_safetensors(folder / file, shard, {"format": "pt", FORMAT_KEY: str(version)}, advance)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
