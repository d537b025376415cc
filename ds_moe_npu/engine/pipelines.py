"""Starting the engines of a pipeline. A stage without experts has no layer to call us, so we wrap the constructor."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from deepspeed import DeepSpeedEngine, PipelineModule
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups
from deepspeed.utils.bwc import bwc_pipeline_parallel_world_size
from torch import nn

from ds_moe_npu.dispatch import dispatchers
from ds_moe_npu.engine import stages
from ds_moe_npu.engine.door import join_groups, take_part
from ds_moe_npu.engine.wrapping import wrap
from ds_moe_npu.intercept import calling

# A stage builds only its own layers. So if one of them is importing us, the stages without experts never will.
_on_all_stages = calling(PipelineModule) is None


def confirm_all_stages() -> None:
    """Say that every rank of the job has imported this module."""
    global _on_all_stages
    _on_all_stages = True


@wrapt.patch_function_wrapper(DeepSpeedEngine, "__init__")
def _start(construct: Callable[..., None], engine: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    mpu = kwargs.get("mpu")
    if mpu is None or bwc_pipeline_parallel_world_size(mpu) == 1 or not (kinds := _all_kinds(kwargs["model"])):
        return construct(*args, **kwargs)
    groups.mpu, names = mpu, []  # as the engine is about to
    # All ranks have to make every process group, in one order. So each joins with an empty layer of every kind.
    for ep_size, is_split in kinds:
        with torch.device("meta"):
            layer = MoE(1, nn.Identity(), ep_size, ep_size, enable_expert_tensor_parallelism=is_split)
        join_groups(layer, kwargs["config_class"].use_data_before_expert_parallel_)
        names.append(layer.expert_group_name)
    stages.set_expert_groups(engine, names)
    construct(*args, **kwargs)
    take_part(engine)
    if engine.has_moe_layers and engine.pipeline_parallelism:
        wrap(engine, {"load_module_state_dict": stages.load_and_tie})


def _all_kinds(model: nn.Module) -> list[tuple[int, bool]]:
    """Each `ep_size` and `enable_expert_tensor_parallelism` of any stage's layers. Empty if no layer is ours."""
    if not _on_all_stages:
        raise RuntimeError(
            "NPUMoE was first imported while this pipeline stage built its layers, so a stage without experts would "
            "wait for ever. Import it at the top of your script, or start the model with ds_moe_npu.initialize."
        )
    layers = (module for module in model.modules() if isinstance(module, MoE))
    own = any(dispatchers(model)), [(layer.ep_size, layer.enable_expert_tensor_parallelism) for layer in layers]
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    if not any(is_ours for is_ours, _ in by_rank):
        return []
    return list(dict.fromkeys(kind for _, kinds in by_rank for kind in kinds))
