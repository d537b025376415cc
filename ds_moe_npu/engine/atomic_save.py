"""`save_checkpoint` as all or nothing: each file gets its record, and the tag changes only once all are written."""

import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

from ds_moe_npu.checkpoint import staging
from ds_moe_npu.checkpoint.format import Record
from ds_moe_npu.engine import parallelism
from ds_moe_npu.engine.checkpoint_validation import NODE_LOCAL, layers_of, placement_of
from ds_moe_npu.engine.shards import is_converted
from ds_moe_npu.utils.atomic_write import flush
from ds_moe_npu.utils.collective_errors import Meet, together
from ds_moe_npu.utils.log import warn_once
from ds_moe_npu.utils.patching import replaced


def save_whole(
    engine: Any, save: Callable[[bool], Any], root: Path, tag: str, latest: bool, verify: Callable[[], None]
) -> Any:
    """A collective. If one rank fails, all raise.

    Args:
        save: the engine's own method. It is told whether to write the file `latest`.
        latest: whether that file is to name this tag.
        verify: raises if what has been written must not count.
    """
    # DeepSpeed's other writers finish their files later, or elsewhere. A mixture of theirs is refused, not prevented.
    folder, staged = root / tag, type(engine.checkpoint_engine) is TorchCheckpointEngine
    if engine.use_node_local_storage() and engine.has_moe_layers and engine.local_rank != engine.global_rank:
        warn_once(NODE_LOCAL)
    incomplete = False  # whether files are waiting that no rank can have marked
    try:
        with together(f"save the checkpoint {folder}") as meet:
            if staged:
                root.mkdir(parents=True, exist_ok=True)
                staging.finish(folder, meet)
                incomplete = True
                staging.drop(folder)
            with _recording(engine, meet, folder if staged else None) as names:
                result = save(latest and not staged)
            verify()
            if staged:
                staging.secure(folder, names)
                meet()
                incomplete = False
                staging.publish(folder, names, meet)
                if latest and (engine.local_rank if engine.use_node_local_storage() else engine.global_rank) == 0:
                    _write_latest(root, tag, engine.global_rank)
    except Exception:
        if incomplete:
            with contextlib.suppress(OSError):
                staging.drop(folder)
        raise
    return result


@contextlib.contextmanager
def _recording(engine: Any, meet: Meet, folder: Path | None) -> Iterator[list[str]]:
    """Inside, the engine's files get their records. Those for `folder` wait inside it, and their names are listed."""
    writer, token, names = engine.checkpoint_engine, meet(uuid.uuid4().hex)[0], []
    write = writer.save

    def write_with_record(state_dict: dict[str, Any], path: str) -> None:
        file = Path(path)
        if file.parent == folder:
            names.append(file.name)
            path = str(staging.place_of(file))
        write(_record(engine, token, file.name).put_on(state_dict), path)

    # A rank that has failed would not reach the collectives that are in or after these methods.
    def meet_before(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        meet()
        return method(*args, **kwargs)

    def meet_after(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        meet()

    meetings = [
        (engine, "_save_moe_checkpoint" if engine.has_moe_layers else "_save_checkpoint", meet_after),
        (engine.optimizer, "checkpoint_event_epilogue", meet_before),
        (writer, "commit", meet_before),
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(writer, "save", write_with_record))
        for owner, name, meeting in meetings:
            if method := getattr(owner, name, None):
                stack.enter_context(replaced(owner, name, functools.partial(meeting, method)))
        yield names


def _record(engine: Any, token: str, name: str) -> Record:
    record = Record(token, engine.global_steps, name)
    if name.startswith("layer_"):
        return record
    record = record._replace(placement=placement_of(engine))
    if name.endswith("_optim_states.pt"):
        return record
    experts = {f"{path}.".removeprefix("."): _expert_shapes(layer) for path, layer in layers_of(engine).items()}
    return record._replace(experts=experts, layer_files=parallelism.layer_files(engine))


def _expert_shapes(layer: Any) -> dict[str, tuple[int, ...]]:
    """Those of one expert's weights. A converted layer has stacks instead, which the model file lists."""
    weights = () if is_converted(layer) else layer.deepspeed_moe.experts.deepspeed_experts[0].named_parameters()
    return {name: tuple(getattr(weight, "ds_shape", weight.shape)) for name, weight in weights}


def _write_latest(root: Path, tag: str, rank: int) -> None:
    """Older releases of DeepSpeed empty the file first, and in all of them the other ranks miss a failure."""
    new = root / f".latest.{rank}"
    try:
        new.write_text(tag)
        flush(new)
        os.replace(new, root / "latest")
    finally:
        new.unlink(missing_ok=True)
