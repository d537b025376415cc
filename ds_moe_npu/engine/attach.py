"""Attaching to a DeepSpeed engine as it starts: the layers join their groups, and the engine gets our wrappers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from deepspeed import DeepSpeedEngine, InferenceEngine, PipelineModule
from deepspeed.moe.layer import MoE
from deepspeed.moe.sharded_moe import MOELayer
from deepspeed.utils import groups
from deepspeed.utils.bwc import bwc_pipeline_parallel_world_size, bwc_tensor_model_parallel_world_size
from torch import nn

from ds_moe_npu.config import require_divisor
from ds_moe_npu.dispatch import dispatchers
from ds_moe_npu.dispatch.group import for_new_groups, inherit_timeout
from ds_moe_npu.engine import (
    checkpointing,
    config_validation,
    optimizer,
    ownership,
    parallelism,
    shards,
    steps,
    zero3,
)
from ds_moe_npu.experts.module import tag_weights
from ds_moe_npu.op_builder.cpu import warn_of_scalar_adam
from ds_moe_npu.utils.collective_errors import gather_objects
from ds_moe_npu.utils.log import inform_once
from ds_moe_npu.utils.patching import by_name, calling, is_wrapped, wrap
from ds_moe_npu.utils.private import DEEPSPEED

# A stage builds only its own layers. So if one of them is importing us, the stages without experts never will.
_on_all_stages = calling(PipelineModule) is None


def attach(layer: MoE, data_first: bool = False) -> dist.ProcessGroup | None:
    """Join a layer to its process groups and to the engine that is starting. Returns its expert-parallel group.

    `set_deepspeed_parallelism` calls this. That is the one call that a module gets from its engine, which does not
    pass itself.

    Args:
        layer: an `MoE` that holds a dispatcher. It gets no group if ZeRO-3 treats its experts as dense weights.
        data_first: the engine's `use_data_before_expert_parallelism`.
    """
    if (engine := calling(DeepSpeedEngine)) is not None:
        attach_engine(engine)
    else:
        inform_once(
            "set_deepspeed_parallelism was called, but not by a DeepSpeedEngine. The layers have their process groups, "
            "but only an engine that calls it gets our optimizer groups, checkpoint corrections and balancing."
        )
    model = layer if engine is None else engine.module
    weights = shards.expert_weights(model, layer)
    if engine is not None and zero3.is_dense(engine, layer):
        for weight in weights:
            weight.allreduce = True
        return None
    group = join_groups(layer, data_first)
    tag_weights(weights, layer.expert_group_name)
    if engine is not None and engine.zero_optimization_partition_weights():
        zero3.place(model, layer)
    ownership.check_seeds(layer, group)
    return group


def attach_engine(engine: Any) -> None:
    """Validate an engine's settings and wrap its methods, once. This also works on an engine that has been built."""
    if is_wrapped(engine):
        return
    layers = list(shards.moe_layers(engine.module).values())
    if parallel := [layer for layer in layers if not zero3.is_dense(engine, layer)]:
        config_validation.check(engine, parallel)
    trains = engine.client_optimizer is not None or engine.optimizer_name() is not None
    if trains and any(layer.bits for layer in layers if shards.is_converted(layer)):
        config_validation.require_adapter(engine.module)
    if layers and engine.zero_optimization_partition_weights():
        zero3.prepare(engine)
        wrap(engine, optimizer.STAGE_3_WRAPPERS | checkpointing.STAGE_3_WRAPPERS)
    elif layers:
        wrap(engine, optimizer.WRAPPERS | checkpointing.WRAPPERS)
    elif parallelism.expert_groups(engine):  # The other stages have experts.
        wrap(engine, checkpointing.WRAPPERS)
    if groups.mpu is None:  # else the group is the user's own
        inherit_timeout(DEEPSPEED.get("_get_sequence_data_parallel_group")())
    if engine.zero_use_cpu_optimizer():
        warn_of_scalar_adam()
    steps.watch(engine)
    for _, module, dispatcher in dispatchers(engine.module):
        if not isinstance(module, MOELayer):  # the engine finds those itself
            dispatcher.wall_clock_breakdown = engine.wall_clock_breakdown()
            engine.moe_layers.append(dispatcher)


def join_groups(layer: MoE, data_first: bool = False) -> dist.ProcessGroup:
    """Give a layer its process groups, without an engine. The first call for an `ep_size` is a collective of all."""
    ranks = dist.get_world_size() // bwc_pipeline_parallel_world_size(groups.mpu)
    if layer.enable_expert_tensor_parallelism:
        ranks //= bwc_tensor_model_parallel_world_size(groups.mpu)
    whose = "of this job" if ranks == dist.get_world_size() else "that hold the same layers"
    require_divisor("ep_size", layer.ep_size, ranks, f"the {ranks} ranks {whose}")
    tag_weights(shards.expert_weights(layer, layer), layer.expert_group_name)
    with for_new_groups():
        MoE.set_deepspeed_parallelism(layer, data_first)
    group = DEEPSPEED.get("_get_expert_parallel_group_dict")()[layer.expert_group_name]
    inherit_timeout(group)
    inherit_timeout(DEEPSPEED.get("_get_expert_data_parallel_group_dict")()[layer.expert_group_name])
    if not shards.is_converted(layer):
        ownership.assign_experts(layer, dist.get_rank(group))
    return group


def report_every(engine: Any, interval: int) -> None:
    """Send the routing statistics to the engine's monitor after this many steps, in place of `steps_per_print`."""
    attach_engine(engine)
    steps.state_of(engine).interval = interval


def attach_for_inference(layer: MoE) -> None:
    """Give the layer its groups if `init_inference` is moving it to the device. That engine makes no other call."""
    if layer.ep_size == 1 or not dist.is_initialized() or (engine := calling(InferenceEngine)) is None:
        return
    if DEEPSPEED.get("_config", engine).tensor_parallel.tp_size > 1:
        raise ValueError(
            "init_inference has a tp_size above 1, and would add up the parts of different experts. Use either "
            "tensor parallelism or an ep_size above 1."
        )
    if layer.deepspeed_moe.ep_group is None:
        join_groups(layer)


def confirm_all_stages() -> None:
    """Note that every pipeline stage has imported this module, so that all will take part in `_start`."""
    global _on_all_stages
    _on_all_stages = True


@wrapt.patch_function_wrapper(DeepSpeedEngine, "__init__")
def _start(construct: Callable[..., None], engine: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """In a pipeline, attach to the engines of all stages. A stage without experts has no layer to call `attach`."""
    given = by_name(DeepSpeedEngine.__init__, args, kwargs)
    mpu = given["mpu"]
    if (
        mpu is None
        or bwc_pipeline_parallel_world_size(mpu) == 1
        or not (kinds := _layer_kinds_of_all_stages(given["model"]))
    ):
        return construct(*args, **kwargs)
    groups.mpu, names = mpu, []  # as the engine is about to
    # All ranks have to make every process group, in one order. So each joins with an empty layer of every kind.
    for ep_size, is_split in kinds:
        with torch.device("meta"):
            layer = MoE(1, nn.Identity(), ep_size, ep_size, enable_expert_tensor_parallelism=is_split)
        join_groups(layer, given["config_class"].use_data_before_expert_parallel_)
        names.append(layer.expert_group_name)
    parallelism.set_expert_groups(engine, names)
    construct(*args, **kwargs)
    attach_engine(engine)
    if engine.has_moe_layers and engine.pipeline_parallelism:
        wrap(engine, {"load_module_state_dict": parallelism.load_and_tie})


def _layer_kinds_of_all_stages(model: nn.Module) -> list[tuple[int, bool]]:
    """Each `ep_size` and `enable_expert_tensor_parallelism` of any stage's layers. Empty if no layer is ours."""
    if not _on_all_stages:
        raise RuntimeError(
            "NPUMoE was first imported while this pipeline stage built its layers, so a stage without experts would "
            "wait for ever. Import it at the top of your script, or start the model with ds_moe_npu.initialize."
        )
    layers = shards.moe_layers(model).values()
    own = any(dispatchers(model)), [(layer.ep_size, layer.enable_expert_tensor_parallelism) for layer in layers]
    by_rank = gather_objects(own)
    if not any(is_ours for is_ours, _ in by_rank):
        return []
    return list(dict.fromkeys(kind for _, kinds in by_rank for kind in kinds))
