"""`save_checkpoint` as all or nothing.

1. Each rank writes its files, each with its record, into a staging folder inside the tag's folder.
2. Once all have, each leaves a marker there. So a marker on any disk says that every disk has complete files.
3. Each rank moves its files in, and `latest` changes last.

After a kill during step 3, the next save or load moves the rest.
"""

import contextlib
import functools
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

from ds_moe_npu.checkpoint.format import COMPLETE, STAGING, Place, Record
from ds_moe_npu.engine import parallelism
from ds_moe_npu.engine.shards import ep_rank_of, expert_weights, is_converted, moe_layers
from ds_moe_npu.kernels.indices import shape_of
from ds_moe_npu.utils.atomic_write import flush
from ds_moe_npu.utils.collective_errors import Barrier, together
from ds_moe_npu.utils.log import warn_once
from ds_moe_npu.utils.patching import replaced

NODE_LOCAL = (
    "With use_node_local_storage, DeepSpeed writes most files of an MoE model on one node only. To resume, copy all "
    "nodes' files to each node."
)
_OPTIMIZER_FILE = re.compile(r"((bf16_)?zero_pp|expp)_rank_\d+_mp_rank_\d+_optim_states\.pt")


def save_atomically(
    engine: Any, save: Callable[[bool], Any], root: Path, tag: str, latest: bool, verify: Callable[[], None]
) -> Any:
    """Run the engine's save through the steps above. A collective: if one rank fails, all raise.

    Args:
        save: the engine's own method. It is told whether to write the file `latest`.
        latest: whether that file is to name this tag.
        verify: raises if what has been written must not count.
    """
    # DeepSpeed's other writers finish their files later, or elsewhere. A mixture of theirs is refused, not prevented.
    folder, staged = root / tag, type(engine.checkpoint_engine) is TorchCheckpointEngine
    if engine.use_node_local_storage() and engine.has_moe_layers and engine.local_rank != engine.global_rank:
        warn_once(NODE_LOCAL)
    incomplete = False  # whether there are staged files, and no rank can have left a marker
    try:
        with together(f"save the checkpoint {folder}") as barrier:
            if staged:
                root.mkdir(parents=True, exist_ok=True)
                finish_earlier_save(folder, barrier)
                incomplete = True
                _drop_staged(folder)
            with _recording(engine, barrier, folder if staged else None) as names:
                result = save(latest and not staged)
            verify()
            if staged:
                for name in names:
                    if (folder / name).exists():  # A power cut could otherwise lose both the old file and the new.
                        flush(folder / STAGING / name)
                barrier()
                incomplete = False
                _publish(folder, names, barrier)
                if latest and (engine.local_rank if engine.use_node_local_storage() else engine.global_rank) == 0:
                    _write_latest(root, tag, engine.global_rank)
    except Exception:
        if incomplete:
            with contextlib.suppress(OSError):
                _drop_staged(folder)
        raise
    return result


def finish_earlier_save(folder: Path, barrier: Barrier) -> None:
    """Move in the staged files of a save that was complete when its job was killed."""
    if any(barrier((folder / STAGING / COMPLETE).exists())):
        _move_in(folder, [path.name for path in (folder / STAGING).glob("*.pt")])
        barrier()


@contextlib.contextmanager
def _recording(engine: Any, barrier: Barrier, folder: Path | None) -> Iterator[list[str]]:
    """Inside, the engine's files get their records. Those for `folder` are staged, and their names join the list."""
    writer, token, names = engine.checkpoint_engine, barrier(uuid.uuid4().hex)[0], []
    write = writer.save

    def write_with_record(state_dict: dict[str, Any], path: str) -> None:
        file = Path(path)
        if file.parent == folder:
            names.append(file.name)
            path = str(_staged_path(file))
        write(_record(engine, token, file.name).put_on(state_dict), path)

    # A rank that has failed would not reach the collectives that are in or after these methods.
    def barrier_before(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        barrier()
        return method(*args, **kwargs)

    def barrier_after(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        barrier()

    barriers = [
        (engine, "_save_moe_checkpoint" if engine.has_moe_layers else "_save_checkpoint", barrier_after),
        (engine.optimizer, "checkpoint_event_epilogue", barrier_before),
        (writer, "commit", barrier_before),
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(writer, "save", write_with_record))
        for owner, name, with_barrier in barriers:
            if method := getattr(owner, name, None):
                stack.enter_context(replaced(owner, name, functools.partial(with_barrier, method)))
        yield names


def _record(engine: Any, token: str, name: str) -> Record:
    record = Record(token, engine.global_steps, name)
    if name.startswith("layer_"):
        return record
    record = record._replace(placement=_placement(engine))
    if name.endswith("_optim_states.pt"):
        return record
    layers = moe_layers(engine.module).items()
    experts = {f"{path}.".removeprefix("."): _expert_shapes(layer) for path, layer in layers}
    return record._replace(experts=experts, layer_files=parallelism.layer_files(engine))


def _placement(engine: Any) -> list[Place | None]:
    """This rank's (ep_size, ep_rank) in each layer. None for frozen experts, which have no optimizer state."""
    return [
        (layer.ep_size, ep_rank_of(layer))
        if any(weight.requires_grad for weight in expert_weights(engine.module, layer))
        else None
        for layer in moe_layers(engine.module).values()
    ]


def _expert_shapes(layer: Any) -> dict[str, tuple[int, ...]]:
    """The shapes of one expert's weights. A converted layer has stacks instead, which the model file lists."""
    weights = () if is_converted(layer) else layer.deepspeed_moe.experts.deepspeed_experts[0].named_parameters()
    return {name: tuple(shape_of(weight)) for name, weight in weights}


def _staged_path(path: Path) -> Path:
    """Where to write a file. It keeps its name, which torch stores inside it."""
    (path.parent / STAGING).mkdir(parents=True, exist_ok=True)
    return path.parent / STAGING / path.name


def _publish(folder: Path, own: Collection[str], barrier: Barrier) -> None:
    """Move this rank's files in, and remove optimizer files that an earlier save with other ranks has left."""
    everyones = {name for theirs in barrier(own) for name in theirs}
    _staged_path(folder / COMPLETE).touch()
    barrier()
    _move_in(folder, own)
    for path in list(folder.iterdir()):
        if _OPTIMIZER_FILE.fullmatch(path.name) and path.name not in everyones:
            path.unlink(missing_ok=True)
    barrier()
    _drop_staged(folder)


def _move_in(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):  # another rank has moved it
            (folder / STAGING / name).replace(folder / name)


def _drop_staged(folder: Path) -> None:
    """Remove the staging folder. No rank may be writing or moving."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        (folder / STAGING / COMPLETE).unlink()  # If it stayed, it would vouch for the next save's files.
    shutil.rmtree(folder / STAGING, ignore_errors=True)


def _write_latest(root: Path, tag: str, rank: int) -> None:
    """Replace `latest` in one step. Older DeepSpeeds empty it first, and none tells all ranks of a failure."""
    new = root / f".latest.{rank}"
    try:
        new.write_text(tag)
        flush(new)
        os.replace(new, root / "latest")
    finally:
        new.unlink(missing_ok=True)
