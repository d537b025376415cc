"""Getting routes from a layer's gate, whoever wrote it and whoever is watching it."""

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ds_moe_npu.experts.recognise import has_hooks
from ds_moe_npu.experts.snapshot import HOOKS
from ds_moe_npu.intercept import replaced
from ds_moe_npu.log import Fallback
from ds_moe_npu.routing import Gate, Routing, padded

_DENSE = Fallback(
    "the gate builds DeepSpeed's tensors of tokens x experts x capacity",
    "it has a hook or code of its own, and this DeepSpeed's gates give their routes that way",
    "From DeepSpeed 0.19.4 on they do not",
)


def own_gate(gate: nn.Module) -> str | None:
    """What the project has changed about the gate, if anything."""
    if not isinstance(gate, Gate) or type(gate).forward is not Gate.forward:
        return f"the gate is a {type(gate).__name__}"
    if "forward" in vars(gate):
        return "the gate's forward has been replaced"
    return (name := gate.patch()) and f"{name} has been replaced"


def routes_from(gate: nn.Module, tokens: Tensor, mask: Tensor | None, sequence_length: int, k: int) -> Routing:
    """`k` is for a gate that has no such attribute."""
    is_watched = has_hooks(gate) or any(getattr(torch_module, f"_global{name}") for name in HOOKS)
    if isinstance(gate, Gate) and not is_watched and own_gate(gate) is None:
        return gate.route(tokens, mask, sequence_length)
    if not padded.LAYER_ARGUMENTS:
        _DENSE.log()
    with replaced(gate, "_sequence_length", sequence_length):
        return padded.read(gate(tokens, mask, *padded.LAYER_ARGUMENTS), getattr(gate, "k", k), mask)
