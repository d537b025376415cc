"""Running a layer whose gate, `MOELayer` or `Experts` the user has replaced, patched or hooked.

Each part decides that for itself in each call, since activation checkpointing may call it again without the others.
"""

import inspect
from typing import Any

from deepspeed.moe import sharded_moe
from deepspeed.moe.experts import Experts
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from ds_moe_npu.config import MoEConfig
from ds_moe_npu.experts import NPUExperts
from ds_moe_npu.experts.recognise import has_global_hooks, has_hooks
from ds_moe_npu.layer.gate import LAYER_ARGUMENTS, Gate, Routing, from_deepspeed
from ds_moe_npu.utils.log import Fallback, warn_once
from ds_moe_npu.utils.patching import is_original, replaced

# DeepSpeed's code that ours stands in for: each function's owner and name, and the module that it was written in.
_GATING = ("top1gating", "top2gating", "topkgating", "_capacity", "gumbel_rsample", "multiplicative_jitter")
_IN_THE_GATE = [(sharded_moe.TopKGate, "forward", sharded_moe.__name__)]
_IN_THE_GATE += [(sharded_moe, name, sharded_moe.__name__) for name in _GATING]
_IN_THE_LAYER = [(cls, "forward", cls.__module__) for cls in (MoE, sharded_moe.MOELayer, Experts)]
_DENSE = Fallback(
    "the gate builds DeepSpeed's tensors of tokens x experts x capacity",
    "it has a hook or code of its own, and this DeepSpeed's gates give their routes that way",
    "From DeepSpeed 0.19.4 on they do not",
)


def custom_part(routed: Any, ours: type[nn.Module]) -> str | None:
    """Say how the user has changed `deepspeed_moe`, if that rules out our dispatcher. `ours` is our class for it."""
    if not isinstance(routed, ours):
        return f"deepspeed_moe is a {type(routed).__name__}"
    if "forward" in vars(routed) or not is_original(type(routed), "forward", ours.__module__):
        return "the forward of deepspeed_moe has been replaced"
    if not isinstance(experts := routed.experts, NPUExperts):
        return f"deepspeed_moe.experts is a {type(experts).__name__}"
    is_ours = is_original(type(experts), "forward", NPUExperts.__module__)
    if not is_ours or ("forward" in vars(experts) and not _takes_counts(experts.forward)):
        return "the forward of deepspeed_moe.experts has been replaced"
    return _patched(_IN_THE_LAYER)


def _patched(functions: list[tuple[Any, str, str]]) -> str | None:
    """Say which of these functions a project has replaced, before or after importing us."""
    for owner, name, home in functions:
        if not is_original(owner, name, home):
            return f"{owner.__name__}.{name} has been replaced"
    return None


def check_parts(routed: Any) -> None:
    if not hasattr(getattr(routed, "experts", None), "deepspeed_experts"):
        raise TypeError(
            "NPUMoE cannot run a layer that has no deepspeed_moe.experts.deepspeed_experts. DeepSpeed's checkpoints "
            "find the experts there, as a ModuleList."
        )


def warn_of_stock_code(routed: Any, cause: str) -> None:
    """Warn that DeepSpeed's own code runs, or raise if it cannot run this layer."""
    check_parts(routed)
    if any(isinstance(part, Gate) and not part.has_deepspeeds_rules() for part in routed.modules()):
        raise TypeError(
            f"NPUMoE cannot run this layer: {cause}, so DeepSpeed's own code has to, and that cannot route as "
            "moe_npu.router does. Give up one of them."
        )
    warn_once(f"{cause}, so NPUMoE runs DeepSpeed's own code: padded, and without overlap. See docs/pretraining.md.")


def _takes_counts(forward: Any) -> bool:
    return "tokens_per_expert" in inspect.signature(forward).parameters


def custom_gate(gate: nn.Module) -> str | None:
    """Say how the user has changed the gate, or return None."""
    if not isinstance(gate, Gate):
        return f"the gate is a {type(gate).__name__}"
    if "forward" in vars(gate) or not is_original(type(gate), "forward", Gate.__module__):
        return "the gate's forward has been replaced"
    return _patched(_IN_THE_GATE) if gate.has_deepspeeds_rules() else None


def route_with_our_gate(gate: Gate, tokens: Tensor, mask: Tensor | None, sequence_length: int) -> Routing:
    """Route with our gate. If it has hooks, call it as a module, so that they see the routes in DeepSpeed's form."""
    if not has_hooks(gate) and not has_global_hooks():
        return gate.route(tokens, mask, sequence_length)
    gate.sequence_length = sequence_length
    with replaced(gate, "is_called_for_hooks", True):
        return _call_gate(gate, tokens, mask, gate.k)


def route_with_custom_gate(
    gate: nn.Module, tokens: Tensor, mask: Tensor | None, sequence_length: int, settings: MoEConfig
) -> Routing:
    """Route with the user's gate, which may have ours inside it."""
    ours = [module for module in gate.modules() if isinstance(module, Gate)]
    if settings.router is not None and not ours:
        raise ValueError(f"moe_npu.router is set, but {custom_gate(gate)}. Give up one of them.")
    for module in ours:
        module.sequence_length = sequence_length
    return _call_gate(gate, tokens, mask, getattr(gate, "k", settings.k))


def _call_gate(gate: Any, tokens: Tensor, mask: Tensor | None, k: int) -> Routing:
    if not LAYER_ARGUMENTS:
        _DENSE.log()
    return from_deepspeed(gate(tokens, mask, *LAYER_ARGUMENTS), k, mask)
