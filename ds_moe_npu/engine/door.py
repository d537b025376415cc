"""The way in: a layer joins its process groups, and the engine that is being built around it gets our corrections."""

from typing import Any

import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.moe.layer import MoE
from deepspeed.moe.sharded_moe import MOELayer
from deepspeed.utils import groups
from deepspeed.utils.bwc import bwc_pipeline_parallel_world_size, bwc_tensor_model_parallel_world_size

from ds_moe_npu.config import divisors_in_words
from ds_moe_npu.dispatch import dispatchers
from ds_moe_npu.dispatch.timeout import for_new_groups, inherit_timeout
from ds_moe_npu.engine import equal_experts, optimizer, ownership, refusals, saving, shards, stages, steps, ties, zero3
from ds_moe_npu.engine.wrapping import is_wrapped, wrap
from ds_moe_npu.experts.tags import tag_weights
from ds_moe_npu.intercept import calling
from ds_moe_npu.log import inform_once
from ds_moe_npu.op_builder.cpu import warn_of_scalar_adam
from ds_moe_npu.private import DEEPSPEED


def attach(layer: MoE, data_first: bool = False) -> dist.ProcessGroup | None:
    """All that a layer's `set_deepspeed_parallelism` has to do. Returns its expert-parallel group.

    That is the one call that a module gets from its engine, which does not pass itself.

    Args:
        layer: an `MoE` that holds a dispatcher. It gets no group if ZeRO-3 treats its experts as dense weights.
        data_first: the engine's `use_data_before_expert_parallelism`.
    """
    if (engine := calling(DeepSpeedEngine)) is not None:
        take_part(engine)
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
    equal_experts.check(layer, group)
    return group


def take_part(engine: Any) -> None:
    """Give an engine, once, all that its model needs. Code that is handed the finished engine calls this too."""
    if is_wrapped(engine):
        return
    layers = [module for module in engine.module.modules() if isinstance(module, MoE)]
    if parallel := [layer for layer in layers if not zero3.is_dense(engine, layer)]:
        refusals.check(engine, parallel)
        ties.check(engine.module)
    if layers and engine.zero_optimization_partition_weights():
        zero3.prepare(engine)
        wrap(engine, optimizer.STAGE_3_WRAPPERS | saving.STAGE_3_WRAPPERS)
    elif layers:
        wrap(engine, optimizer.WRAPPERS | saving.WRAPPERS)
    elif stages.expert_groups(engine):  # The other stages have experts.
        wrap(engine, saving.WRAPPERS)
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
    """The part of `attach` that needs no engine. The first call for an `ep_size` is a collective of all ranks."""
    ranks = dist.get_world_size() // bwc_pipeline_parallel_world_size(groups.mpu)
    if layer.enable_expert_tensor_parallelism:
        ranks //= bwc_tensor_model_parallel_world_size(groups.mpu)
    if ranks % layer.ep_size:
        whose = "of this job" if ranks == dist.get_world_size() else "that hold the same layers"
        raise ValueError(
            f"moe_npu.ep_size is {layer.ep_size}, which does not divide the {ranks} ranks {whose}. "
            f"Use {divisors_in_words(ranks)}."
        )
    tag_weights(shards.expert_weights(layer, layer), layer.expert_group_name)
    with for_new_groups():
        MoE.set_deepspeed_parallelism(layer, data_first)
    group = DEEPSPEED.get("_get_expert_parallel_group_dict")()[layer.expert_group_name]
    inherit_timeout(group)
    inherit_timeout(DEEPSPEED.get("_get_expert_data_parallel_group_dict")()[layer.expert_group_name])
    if not shards.is_converted(layer):
        ownership.settle(layer, dist.get_rank(group))
    return group


def report_every(engine: Any, interval: int) -> None:
    """Send the routing statistics to the engine's monitor after this many steps, in place of `steps_per_print`."""
    take_part(engine)
    steps.of(engine).interval = interval
