"""The way in: a layer joins its process groups, and the engine that is being built around it gets our corrections."""

from typing import Any

import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups
from deepspeed.utils.bwc import bwc_pipeline_parallel_world_size, bwc_tensor_model_parallel_world_size
from torch import nn

from ds_moe_npu.config import divisors_in_words
from ds_moe_npu.engine import converted, guards, ownership
from ds_moe_npu.engine.steps import watch_steps
from ds_moe_npu.intercept import calling, replaced
from ds_moe_npu.private import DEEPSPEED


def attach(layer: nn.Module, data_first: bool = False) -> dist.ProcessGroup | None:
    """All that a layer's `set_deepspeed_parallelism` has to do. Returns its expert-parallel group.

    That is the one call that a module gets from its engine, which does not pass itself.

    Args:
        layer: an `MoE` that holds a core. Or, under ZeRO-3, any other module that does: it has no group.
        data_first: the engine's `use_data_before_expert_parallelism`.
    """
    if (engine := calling(DeepSpeedEngine)) is not None:
        if hasattr(layer, "from_transformers"):
            converted.adapt_engine(engine, layer.ep_size)
        guards.wrap(engine)
    return join_groups(layer, data_first) if isinstance(layer, MoE) else None


def join_groups(layer: MoE, data_first: bool) -> dist.ProcessGroup:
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
    layer.deepspeed_moe.experts.tag()
    MoE.set_deepspeed_parallelism(layer, data_first)
    group = DEEPSPEED.get("_get_expert_parallel_group_dict")()[layer.expert_group_name]
    ownership.place(layer)
    return group


def report_every(engine: Any, steps: int) -> None:
    """Send the routing statistics to the engine's monitor at this interval, in place of its `steps_per_print`."""
    with replaced(engine, "steps_per_print", lambda: steps):
        watch_steps(engine)
