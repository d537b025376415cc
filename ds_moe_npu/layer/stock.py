"""A layer whose `MOELayer` or `Experts` a project has replaced or patched runs on DeepSpeed's own code.

Each part decides that for itself in each call, since activation checkpointing may call it again without the others.
"""

import inspect
from typing import Any

from torch import nn

from ds_moe_npu.experts import NPUExperts
from ds_moe_npu.log import warn_once
from ds_moe_npu.patches import IN_THE_LAYER, has_forward_of, patched
from ds_moe_npu.routing import Gate


def own_part(routed: Any, ours: type[nn.Module]) -> str | None:
    """What the project has changed about `deepspeed_moe`, if it rules out our exchange. `ours` is our class of it."""
    if not isinstance(routed, ours):
        return f"deepspeed_moe is a {type(routed).__name__}"
    if "forward" in vars(routed) or not has_forward_of(routed, ours):
        return "the forward of deepspeed_moe has been replaced"
    if not isinstance(experts := routed.experts, NPUExperts):
        return f"deepspeed_moe.experts is a {type(experts).__name__}"
    if not has_forward_of(experts, NPUExperts) or ("forward" in vars(experts) and not _takes_counts(experts.forward)):
        return "the forward of deepspeed_moe.experts has been replaced"
    return (name := patched(IN_THE_LAYER)) and f"{name} has been replaced"


def check_parts(routed: Any) -> None:
    if not hasattr(getattr(routed, "experts", None), "deepspeed_experts"):
        raise TypeError(
            "NPUMoE cannot run a layer that has no deepspeed_moe.experts.deepspeed_experts. DeepSpeed's checkpoints "
            "find the experts there, as a ModuleList."
        )


def announce(routed: Any, cause: str) -> None:
    """Before DeepSpeed's code runs: refuse what it cannot do, and say that it runs."""
    check_parts(routed)
    if any(isinstance(part, Gate) and not part.has_deepspeeds_rules() for part in routed.modules()):
        raise TypeError(
            f"NPUMoE cannot run this layer: {cause}, so DeepSpeed's own code has to, and that cannot route as "
            "moe_npu.router does. Give up one of them."
        )
    warn_once(f"{cause}, so NPUMoE runs DeepSpeed's own code: padded, and without overlap. See docs/pretraining.md.")


def _takes_counts(forward: Any) -> bool:
    return "tokens_per_expert" in inspect.signature(forward).parameters
