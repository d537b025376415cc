"""A layer whose `MOELayer` or `Experts` a project has replaced or patched runs on DeepSpeed's own code."""

import contextlib
import functools
import inspect
from typing import Any

from deepspeed.moe.experts import Experts
from deepspeed.moe.layer import MoE
from torch import Tensor

from ds_moe_npu.experts import NPUExperts
from ds_moe_npu.intercept import replaced
from ds_moe_npu.layer.routed import RoutedExperts
from ds_moe_npu.log import warn_once
from ds_moe_npu.patches import IN_THE_LAYER, patched
from ds_moe_npu.routing import Gate


def own_part(layer: MoE) -> str | None:
    """What the project has changed, if it rules out our exchange."""
    routed = layer.deepspeed_moe
    if not isinstance(routed, RoutedExperts):
        return f"deepspeed_moe is a {type(routed).__name__}"
    if "forward" in vars(routed):
        return "the forward of deepspeed_moe has been replaced"
    if not isinstance(experts := routed.experts, NPUExperts):
        return f"deepspeed_moe.experts is a {type(experts).__name__}"
    if "forward" in vars(experts) and not _takes_counts(experts.forward):
        return "the forward of deepspeed_moe.experts has been replaced"
    return (name := patched(IN_THE_LAYER)) and f"{name} has been replaced"


def check_parts(layer: MoE) -> None:
    if not hasattr(getattr(layer.deepspeed_moe, "experts", None), "deepspeed_experts"):
        raise TypeError(
            "NPUMoE cannot run a layer that has no deepspeed_moe.experts.deepspeed_experts. DeepSpeed's checkpoints "
            "find the experts there, as a ModuleList."
        )


def run_stock(layer: MoE, cause: str, hidden_states: Tensor, used_token: Tensor | None) -> tuple[Tensor, ...]:
    """`MoE.forward`, with DeepSpeed's code back in those parts that are still ours."""
    check_parts(layer)
    routed = layer.deepspeed_moe
    gate = getattr(routed, "gate", None)
    if isinstance(gate, Gate) and not gate.has_deepspeeds_rules():
        raise TypeError(
            f"NPUMoE cannot run this layer: {cause}, so DeepSpeed's own code has to, and that cannot route as "
            f"moe_npu.router or a {type(gate).__name__} does. Give up one of them."
        )
    warn_once(f"{cause}, so NPUMoE runs DeepSpeed's own code: padded, and without overlap. See docs/pretraining.md.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(routed, "_runs_stock", True))
        if isinstance(gate, Gate):
            stack.enter_context(replaced(gate, "_runs_stock", True))
            stack.enter_context(replaced(gate, "ep_group", getattr(routed, "ep_group", None)))
        if type(experts := routed.experts) is NPUExperts and "forward" not in vars(experts):
            stack.enter_context(replaced(experts, "forward", functools.partial(Experts.forward, experts)))
        return MoE.forward(layer, hidden_states, used_token)


def _takes_counts(forward: Any) -> bool:
    try:
        inspect.signature(forward).bind("inputs", "tokens_per_expert")
    except TypeError:
        return False
    return True
