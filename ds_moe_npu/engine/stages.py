"""What the stages of a pipeline can do together, once each is known to have our wrappers.

Under plain `deepspeed.initialize` a stage without our layers has none, and the others cannot tell. So there no stage
may wait for another, except where DeepSpeed does.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.distributed as dist
from deepspeed.utils.bwc import bwc_pipeline_parallel_group, bwc_pipeline_parallel_world_size

from ds_moe_npu.engine.wrapping import wrap
from ds_moe_npu.log import warn_once
from ds_moe_npu.private import DEEPSPEED

T = TypeVar("T")
_GROUPS = "_moe_npu_all_stages_groups"


def unite(engine: Any, group_names: Iterable[str]) -> None:
    """Say that every rank of the job makes this call. `group_names` are those of all stages' experts."""
    vars(engine)[_GROUPS] = sorted(set(group_names))
    if engine.has_moe_layers:
        wrap(engine, {"load_module_state_dict": _load_and_tie})


def expert_groups(engine: Any) -> list[str]:
    """The names of all stages' expert groups. Empty, unless the stages are united."""
    return vars(engine).get(_GROUPS, [])


def from_all(engine: Any, stats: dict[str, T]) -> dict[str, T]:
    """These statistics and those of the other stages, which all call this."""
    if not expert_groups(engine):
        if stats and dist.get_rank() >= dist.get_world_size() // bwc_pipeline_parallel_world_size(engine.mpu):
            warn_once(
                "the routing statistics of this pipeline stage do not reach the monitor, which is on rank 0. Start "
                "the PipelineModule with ds_moe_npu.initialize."
            )
        return stats
    group = bwc_pipeline_parallel_group(engine.mpu)
    stages: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(stages, stats, group=group)
    return {path: layer for stage in stages for path, layer in stage.items()}


def _load_and_tie(engine: Any, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A stage without experts ends its loading with a broadcast of the tied weights, which the others leave out."""
    load(*args, **kwargs)
    DEEPSPEED.get("_synchronize_tied_weights", engine.module)()
