"""`deepspeed.init_inference` never tells a layer of its groups. It only casts and moves it, on all ranks."""

import torch.distributed as dist
from deepspeed import InferenceEngine
from deepspeed.moe.layer import MoE

from ds_moe_npu.engine.door import join_groups
from ds_moe_npu.intercept import calling
from ds_moe_npu.private import DEEPSPEED


def attach_if_called(layer: MoE) -> None:
    """Join the layer's groups, if it is such an engine that is moving it."""
    if layer.ep_size == 1 or not dist.is_initialized() or (engine := calling(InferenceEngine)) is None:
        return
    if DEEPSPEED.get("_config", engine).tensor_parallel.tp_size > 1:
        raise ValueError(
            "init_inference has a tp_size above 1, and would add up the parts of different experts. Use either "
            "tensor parallelism or an ep_size above 1."
        )
    if layer.deepspeed_moe.ep_group is None:
        join_groups(layer)
