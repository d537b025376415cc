"""A checkpoint as a job with another `ep_size` and world size would have saved it."""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from ds_moe_npu.checkpoint.groups import groups_at
from ds_moe_npu.checkpoint.layouts import open_optimizer
from ds_moe_npu.checkpoint.model import SavedModel, find_tag, open_model
from ds_moe_npu.checkpoint.names import FORMAT, FORMAT_KEY, MODEL_FILE
from ds_moe_npu.checkpoint.optimizer import SavedFile, State
from ds_moe_npu.checkpoint.output import check_output, staged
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
    model = stage_3.model if stage_3 else open_model(folder, tag)
    counts = sorted(set(model.num_experts.values()))
    possible = [size for size in range(1, counts[0] + 1) if not any(count % size for count in (*counts, world_size))]
    if ep_size not in possible:
        raise ValueError(
            f"--ep-size is {ep_size}, but it should divide both --world-size ({world_size}) and the number of experts "
            f"({', '.join(map(str, counts))}). Use {' or '.join(map(str, possible))}."
        )
    if stage_3:
        files, count = stage_3.files(ep_size, world_size), 2 * world_size
    else:
        files, count = _files(model, ep_size, world_size)
    with staged(output) as root, tqdm(total=count + len(model.expert_files), desc="reshard", unit="file") as bar:
        folder = root / model.tag
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            write_torch(folder / file.name, _with_record(file, record_of(model.state), ep_size))
            bar.update()
        # Expert files go by global numbers, whatever the layout.
        for path in model.expert_files:
            shutil.copyfile(path, folder / path.name)
            bar.update()
        (root / "latest").write_text(model.tag)
    return f"Wrote {model.tag} to {output}, for ep_size {ep_size} and world size {world_size}."


def _files(model: SavedModel, ep_size: int, world_size: int) -> tuple[Iterator[SavedFile], int]:
    """Up to stage 2, all but the expert files; and their number."""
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
