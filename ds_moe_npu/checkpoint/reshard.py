"""A checkpoint as a job with another `ep_size` and world size would have saved it, in the present format."""

import itertools
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from ds_moe_npu.checkpoint.files import read, write_torch
from ds_moe_npu.checkpoint.format import FORMAT_KEY, MODEL_FILE, of_mp_rank, record_of, shard_file, shard_name
from ds_moe_npu.checkpoint.model import SavedModel, State, find_tag, layer_files, open_mp_ranks
from ds_moe_npu.checkpoint.optimizer import SavedFile
from ds_moe_npu.checkpoint.resize import Restacked, groups_at
from ds_moe_npu.checkpoint.unpartitioned import open_unpartitioned
from ds_moe_npu.checkpoint.zero import open_partitioned
from ds_moe_npu.checkpoint.zero3 import Stage3, is_stage_3
from ds_moe_npu.utils.atomic_write import check_output, staged
from ds_moe_npu.utils.schedulers import follow_groups

MAX_WORLD_SIZE = 2**16
_TRAINER_STATE, _TRAINER_SCHEDULER = "trainer_state.json", "scheduler.pt"


class _Plan(NamedTuple):
    """The files to write for one pipeline stage."""

    files: Iterable[SavedFile]
    length: int
    groups_before: int = 0
    origins: Sequence[int] = ()  # for each new parameter group, the old one that it comes from


def reshard(source: Path, output: Path, ep_size: int, world_size: int, tag: str | None = None) -> str:
    """Write the checkpoint to `output` for these sizes. Returns a line that says what was written."""
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise ValueError(f"--world-size is {world_size}, but it should be from 1 to {MAX_WORLD_SIZE}.")
    check_output(output, source)
    folder, tag = find_tag(source, tag)
    stage_3 = Stage3(folder, tag) if is_stage_3(folder) else None
    stages, *other_tp_ranks = [[stage_3.model]] if stage_3 else open_mp_ranks(folder, tag)
    if other_tp_ranks:
        raise ValueError(f"{folder} was saved with tensor parallelism, which reshard does not support. Use export.")
    if not any(model.num_experts for model in stages):
        raise ValueError(f"{folder} does not list its experts. Load it at ep_size 1, where it fits, and save it again.")
    _check_sizes(stages, ep_size, world_size)
    targets = [Restacked(model, ep_size) for model in stages]
    if stage_3:
        planned = [_Plan(stage_3.files(targets[0], ep_size, world_size), 2 * world_size)]
    else:
        ranks = world_size // len(stages)
        planned = [_files(model, target, ep_size, ranks) for model, target in zip(stages, targets, strict=True)]
    # Expert files go by global numbers, and layer files by the layer's, whatever the layout.
    copied = [*(path for target in targets for path in target.model.expert_files), *layer_files(folder).values()]
    total = sum(plan.length for plan in planned) + len(copied)
    if is_trainers := (folder.parent / _TRAINER_STATE).is_file():
        check_output(output, folder.parent)
    with staged(output) as root, tqdm(total=total, desc="reshard", unit="file") as bar:
        if is_trainers:
            _copy_trainer_files(folder.parent, root, planned[0])
        folder = root / tag
        folder.mkdir(parents=True, exist_ok=True)
        for target, plan in zip(targets, planned, strict=True):
            for file in plan.files:
                write_torch(
                    folder / of_mp_rank(file.name, target.model.mp_rank), _with_record(file, target.model, ep_size)
                )
                bar.update()
        for path in copied:
            shutil.copyfile(path, folder / path.name)
            bar.update()
        (root / "latest").write_text(tag)
    pipeline = f", in {len(stages)} pipeline stages" if len(stages) > 1 else ""
    return f"Wrote {tag} to {output}, for ep_size {ep_size} and world size {world_size}{pipeline}."


def _check_sizes(stages: list[SavedModel], ep_size: int, world_size: int) -> None:
    if world_size % len(stages):
        raise ValueError(
            f"--world-size is {world_size}, but it should be a multiple of the {len(stages)} pipeline stages, which "
            "reshard keeps."
        )
    ranks, counts = world_size // len(stages), sorted({n for model in stages for n in model.num_experts.values()})
    possible = [size for size in range(1, counts[0] + 1) if not any(count % size for count in (*counts, ranks))]
    if ep_size not in possible:
        raise ValueError(
            f"--ep-size is {ep_size}, but it should divide both "
            f"{'the ranks of a pipeline stage' if len(stages) > 1 else '--world-size'} ({ranks}) and the number of "
            f"experts ({', '.join(map(str, counts))}). Use {' or '.join(map(str, possible))}."
        )


def _files(model: SavedModel, target: Restacked, ep_size: int, world_size: int) -> _Plan:
    """Plan the files that change for one pipeline stage on `world_size` ranks, up to ZeRO stage 2."""
    if not model.num_experts and model.state.get("optimizer"):
        return _Plan([SavedFile(MODEL_FILE, 0, {FORMAT_KEY: 1} | model.state | {"dp_world_size": world_size})], 1)
    optimizer = open_partitioned(model) or open_unpartitioned(model)
    if optimizer is None:
        raise ValueError(
            f"{model.folder} has no optimizer state to reshard. Its weights load at any ep_size with "
            "load_checkpoint(..., load_module_only=True)."
        )
    origins, groups = map(list, zip(*groups_at(model, optimizer.groups, ep_size, target), strict=True))
    model = optimizer.model = target.model
    optimizer.parameters = target.parameters(optimizer.parameters)
    files = list(optimizer.files(groups, ep_size, world_size))

    # Frozen weights are in the state dict too, and DeepSpeed would copy rank 0's over those of all ranks.
    state: State = {FORMAT_KEY: 1} | model.state
    state |= {"frozen_param_fragments": None, "frozen_param_shapes": None}
    state |= {"dp_world_size": world_size, "param_shapes": optimizer.param_shapes(groups, world_size)}
    state["optimizer"] = None
    for name in model.stacks:
        state["module"].pop(name, None)
    follow_groups(state.get("lr_scheduler") or {}, len(optimizer.groups), origins)
    files += [SavedFile(MODEL_FILE, 0, state), *_shard_files(model, ep_size)]
    return _Plan(files, len(files), len(optimizer.groups), origins)


def _shard_files(model: SavedModel, ep_size: int) -> Iterator[SavedFile]:
    layers = defaultdict(list)
    for name, stack in model.stacks.items():
        if stack.saved:
            layers[stack.layer].append(name)
    for (layer, names), rank in itertools.product(layers.items(), range(ep_size)):
        yield SavedFile(shard_file(layer, rank), rank, {name: model.weights[shard_name(name, rank)] for name in names})


def _copy_trainer_files(source: Path, output: Path, plan: _Plan) -> None:
    """Copy what Trainer keeps beside DeepSpeed's files: its state, its scheduler, the random states and the model."""
    for path in source.iterdir():
        if path.name == _TRAINER_SCHEDULER and plan.origins:
            follow_groups(scheduler := read(path), plan.groups_before, plan.origins)
            write_torch(output / path.name, scheduler)
        elif path.is_file() and path.name not in ("latest", "zero_to_fp32.py"):
            shutil.copyfile(path, output / path.name)
        elif path.is_dir() and not any(path.glob("*_states.pt")):
            shutil.copytree(path, output / path.name)


def _with_record(file: SavedFile, model: SavedModel, ep_size: int) -> State:
    """The file's content, with its record updated. It keeps the save's identity, which the copied expert files have."""
    if (source := record_of(model.state)) is None:
        return file.content
    layers = {stack.layer for stack in model.stacks.values()}
    # Once LoRA's factors are sharded, a layer of frozen experts has optimizer state that depends on its place.
    adapted = {stack.layer for name, stack in model.stacks.items() if ".lora_" in name}
    places = enumerate(source.placement or ())
    placement = [(ep_size, file.ep_rank) if place or index in adapted else None for index, place in places]
    experts = None
    if source.experts and file.name.endswith(MODEL_FILE) and not file.name.startswith("layer_"):
        experts = {name: {} if index in layers else each for index, (name, each) in enumerate(source.experts.items())}
    name = of_mp_rank(file.name, model.mp_rank)
    return source._replace(file=name, placement=placement, experts=experts).put_on(file.content)
