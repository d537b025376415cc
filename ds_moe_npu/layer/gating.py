"""Getting routes from a layer's gate, whoever wrote it and whoever is watching it."""

from typing import Any

from torch import Tensor, nn

from ds_moe_npu.config import MoEConfig
from ds_moe_npu.experts.recognise import has_global_hooks, has_hooks
from ds_moe_npu.intercept import replaced
from ds_moe_npu.log import Fallback
from ds_moe_npu.patches import IN_THE_GATE, has_forward_of, patched
from ds_moe_npu.routing import Gate, Routing, padded

_DENSE = Fallback(
    "the gate builds DeepSpeed's tensors of tokens x experts x capacity",
    "it has a hook or code of its own, and this DeepSpeed's gates give their routes that way",
    "From DeepSpeed 0.19.4 on they do not",
)


def own_gate(gate: nn.Module) -> str | None:
    """What the project has changed about the gate, if anything."""
    if not isinstance(gate, Gate):
        return f"the gate is a {type(gate).__name__}"
    if "forward" in vars(gate) or not has_forward_of(gate, Gate):
        return "the gate's forward has been replaced"
    name = patched(IN_THE_GATE) if gate.has_deepspeeds_rules() else None
    return name and f"{name} has been replaced"


def routes_from_ours(gate: Gate, tokens: Tensor, mask: Tensor | None, sequence_length: int) -> Routing:
    """Hooks see them in DeepSpeed's form, and change nothing unless they mean to."""
    if not has_hooks(gate) and not has_global_hooks():
        return gate.route(tokens, mask, sequence_length)
    gate.sequence_length = sequence_length
    with replaced(gate, "is_only_watched", True):
        return _call(gate, tokens, mask, gate.k)


def routes_from_theirs(
    gate: nn.Module, tokens: Tensor, mask: Tensor | None, sequence_length: int, settings: MoEConfig
) -> Routing:
    ours = [module for module in gate.modules() if isinstance(module, Gate)]
    if settings.router is not None and not ours:
        raise ValueError(f"moe_npu.router is set, but {own_gate(gate)}. Give up one of them.")
    for module in ours:
        module.sequence_length = sequence_length
    return _call(gate, tokens, mask, getattr(gate, "k", settings.k))


def _call(gate: Any, tokens: Tensor, mask: Tensor | None, k: int) -> Routing:
    if not padded.LAYER_ARGUMENTS:
        _DENSE.log()
    return padded.read(gate(tokens, mask, *padded.LAYER_ARGUMENTS), k, mask)
