"""A checkpoint as a job with another `ep_size` and world size would have saved it."""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from ds_moe_npu.checkpoint.groups import groups_at
from ds_moe_npu.checkpoint.layer_files import layer_files
from ds_moe_npu.checkpoint.layouts import open_optimizer
from ds_moe_npu.checkpoint.model import SavedModel, find_tag
from ds_moe_npu.checkpoint.names import FORMAT, FORMAT_KEY, MODEL_FILE, of_part
from ds_moe_npu.checkpoint.optimizer import SavedFile, State
from ds_moe_npu.checkpoint.output import check_output, staged
from ds_moe_npu.checkpoint.parts import open_parts
from ds_moe_npu.checkpoint.record import Record, record_of
from ds_moe_npu.checkpoint.writers import write_torch
from ds_moe_npu.checkpoint.zero3 import Stage3, is_stage_3
from ds_moe_npu.schedulers import follow_groups

MAX_WORLD_SIZE = 2**16


def reshard(source: Path, output: Path, ep_size: int, world_size: int, tag: str | None = None) -> str:
    """Returns a line that says what was written."""
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise ValueError(f"--world-size is {world_size}, but it should be from 1 to {MAX_WORLD_SIZE}.")
    check_output(output, source)
    folder, tag = find_tag(source, tag)
    stage_3 = Stage3(folder, tag) if is_stage_3(folder) else None
    stages, *other_slices = [[stage_3.model]] if stage_3 else open_parts(folder, tag)
    if other_slices:
        raise ValueError(f"{folder} was saved with tensor parallelism, which reshard does not support. Use export.")
    _check_sizes(stages, ep_size, world_size)
    if stage_3:
        planned = [(stage_3.files(ep_size, world_size), 2 * world_size)]
    else:
        planned = [_files(model, ep_size, world_size // len(stages)) for model in stages]
    # Expert files go by global numbers, and layer files by the layer's, whatever the layout.
    copied = [*(path for model in stages for path in model.expert_files), *layer_files(folder).values()]
    total = sum(count for _, count in planned) + len(copied)
    with staged(output) as root, tqdm(total=total, desc="reshard", unit="file") as bar:
        folder = root / tag
        folder.mkdir(parents=True, exist_ok=True)
        for model, (files, _) in zip(stages, planned, strict=True):
            for file in files:
                content = _with_record(file, record_of(model.state), ep_size)  # A pipeline's files have none.
                write_torch(folder / of_part(file.name, model.part), content)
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


def _files(model: SavedModel, ep_size: int, world_size: int) -> tuple[Iterator[SavedFile], int]:
    """Up to ZeRO stage 2, the files of a pipeline stage on that many ranks that are not copied; and their number."""
    if model.is_by_layer and model.state.get("optimizer"):
        return iter([SavedFile(MODEL_FILE, 0, model.state | {"dp_world_size": world_size, FORMAT_KEY: FORMAT})]), 1
    optimizer = open_optimizer(model)
    if optimizer is None:
        raise ValueError(
            f"{model.folder} has no optimizer state to reshard. Its weights load at any ep_size with "
            "load_checkpoint(..., load_module_only=True)."
        )
    origins, groups = map(list, zip(*groups_at(model, optimizer.groups, ep_size), strict=True))
    files = optimizer.files(groups, ep_size, world_size)

    # Frozen weights are in the state dict too, and DeepSpeed would copy rank 0's over those of all ranks.
    state = model.state | {"frozen_param_fragments": None, "frozen_param_shapes": None}
    state |= {"dp_world_size": world_size, "param_shapes": optimizer.param_shapes(groups, world_size)}
    state |= {"optimizer": None, FORMAT_KEY: FORMAT}
    follow_groups(state.get("lr_scheduler") or {}, len(optimizer.groups), origins)
    return itertools.chain([SavedFile(MODEL_FILE, 0, state)], files), 1 + optimizer.file_count(ep_size, world_size)


def _with_record(file: SavedFile, source: Record | None, ep_size: int) -> State:
    """The expert files are copied, so the others stay of the same save, or stay without a record."""
    if source is None:
        return file.content
    placement = [place and (ep_size, file.ep_rank) for place in source.placement or ()]
    record = source._replace(file=file.name, placement=placement)
    return record._replace(experts=source.experts if file.name.endswith(MODEL_FILE) else None).put_on(file.content)
