"""The job's other kinds of parallelism: tensor, sequence and pipeline."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from deepspeed.utils.bwc import bwc_pipeline_parallel_group, bwc_tensor_model_parallel_world_size
from torch import nn

from ds_moe_npu.checkpoint.format import TIED
from ds_moe_npu.utils.collective_errors import gather_objects
from ds_moe_npu.utils.private import DEEPSPEED

T = TypeVar("T")
_GROUPS = "_moe_npu_all_stages_groups"


def is_ulysses(mpu: Any) -> bool:
    """Whether this is DeepSpeed's sequence-parallel mpu, which passes its group off as a tensor-parallel one."""
    return mpu is not None and getattr(mpu, "get_model_parallel_group", 0) == getattr(
        mpu, "get_sequence_parallel_group", None
    )


def tensor_parallel_size(mpu: Any) -> int:
    """How many ranks hold the same tokens."""
    return 1 if is_ulysses(mpu) else bwc_tensor_model_parallel_world_size(mpu)


def set_expert_groups(engine: Any, names: Iterable[str]) -> None:
    vars(engine)[_GROUPS] = sorted(set(names))


def expert_groups(engine: Any) -> list[str]:
    """The names of all stages' expert groups. Empty, unless the job has several stages."""
    return vars(engine).get(_GROUPS, [])


def gather_stages(engine: Any, stats: dict[str, T]) -> dict[str, T]:
    """Join the statistics of all pipeline stages. A collective."""
    if not expert_groups(engine):
        return stats
    stages = gather_objects(stats, bwc_pipeline_parallel_group(engine.mpu))
    return {path: layer for stage in stages for path, layer in stage.items()}


def load_and_tie(engine: Any, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Load a stage with experts, and join the broadcast of tied weights that the stages without experts wait in."""
    load(*args, **kwargs)
    DEEPSPEED.get("_synchronize_tied_weights", engine.module)()


def layer_files(engine: Any) -> dict[str, str]:
    """For a `PipelineModule`'s stage without experts: the file of each layer, with the prefix of its weights' names."""
    if engine.has_moe_layers or not engine.pipeline_parallelism:
        return {}
    pipeline = engine.module
    numbers = {index: number for number, index in pipeline.fwd_map.items()}
    tied = {layer: TIED + key for key, layer in pipeline.tied_modules.items()}
    return {
        pipeline.ckpt_layer_path("", index): f"{numbers.get(index) or tied[layer]}."
        for index, layer in enumerate(pipeline.forward_funcs)
        if isinstance(layer, nn.Module)
    }
