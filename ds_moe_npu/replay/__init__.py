"""Recording which experts tokens go to, and sending them there again. It all works by hooks that are removed after."""

from ds_moe_npu.replay.recording import recording_routes
from ds_moe_npu.replay.replaying import replaying_routes

__all__ = ["recording_routes", "replaying_routes"]
