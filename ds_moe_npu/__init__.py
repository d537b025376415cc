"""A drop-in Mixture-of-Experts layer for DeepSpeed on Ascend NPUs."""

from typing import TYPE_CHECKING

from ds_moe_npu.utils.lazy_names import lazy_names

if TYPE_CHECKING:
    from ds_moe_npu import ops
    from ds_moe_npu.api import convert, explain, initialize
    from ds_moe_npu.config import MoEConfig
    from ds_moe_npu.decode import MoeDistributeBuffer, decoding
    from ds_moe_npu.engine.stats import routing_stats
    from ds_moe_npu.experts import NPUExperts
    from ds_moe_npu.layer import NPUMoE
    from ds_moe_npu.replay import recording_routes, replaying_routes

__all__ = [
    "MoEConfig",
    "MoeDistributeBuffer",
    "NPUExperts",
    "NPUMoE",
    "convert",
    "decoding",
    "explain",
    "initialize",
    "ops",
    "recording_routes",
    "replaying_routes",
    "routing_stats",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "MoEConfig": "config:MoEConfig",
        "MoeDistributeBuffer": "decode:MoeDistributeBuffer",
        "NPUExperts": "experts:NPUExperts",
        "NPUMoE": "layer:NPUMoE",
        "convert": "api:convert",
        "decoding": "decode:decoding",
        "explain": "api:explain",
        "initialize": "api:initialize",
        "ops": "ops:",
        "recording_routes": "replay:recording_routes",
        "replaying_routes": "replay:replaying_routes",
        "routing_stats": "engine.stats:routing_stats",
    },
)
