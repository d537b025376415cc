"""A drop-in Mixture-of-Experts layer for DeepSpeed on Ascend NPUs.

Names are imported on first use, so that the command line works where torch or the build is broken.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ds_moe_npu import ops
    from ds_moe_npu.config import MoEConfig
    from ds_moe_npu.conversion import convert
    from ds_moe_npu.decode import MoeDistributeBuffer, decoding
    from ds_moe_npu.engine.stats import routing_stats
    from ds_moe_npu.experts import NPUExperts
    from ds_moe_npu.explanation import explain
    from ds_moe_npu.initialization import initialize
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

_HOMES = {
    "MoEConfig": "config",
    "MoeDistributeBuffer": "decode",
    "NPUExperts": "experts",
    "NPUMoE": "layer",
    "convert": "conversion",
    "decoding": "decode",
    "explain": "explanation",
    "initialize": "initialization",
    "ops": "ops",
    "recording_routes": "replay",
    "replaying_routes": "replay",
    "routing_stats": "engine.stats",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    # Build now rather than in the first step, where the other ranks' collectives would be timing out.
    accelerator = importlib.import_module("deepspeed.accelerator").get_accelerator()
    importlib.import_module(f"{__name__}.kernels").choose(accelerator.device_name())
    globals()[name] = home if name == "ops" else getattr(home, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
