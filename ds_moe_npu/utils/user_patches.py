"""Noticing that a project has put code of its own into DeepSpeed's MoE, before or after importing us."""

import sys
from typing import Any

import torch
from deepspeed.moe import experts, layer, sharded_moe

# Each place, with the module whose code should be there.
Places = tuple[tuple[Any, str, str], ...]

_GATING = ("top1gating", "top2gating", "topkgating", "_capacity", "gumbel_rsample", "multiplicative_jitter")
IN_THE_GATE: Places = (
    (sharded_moe.TopKGate, "forward", sharded_moe.__name__),
    *((sharded_moe, name, sharded_moe.__name__) for name in _GATING),
)
IN_THE_EXPERTS: Places = ((experts.Experts, "forward", experts.__name__),)
IN_THE_LAYER: Places = (
    (layer.MoE, "forward", layer.__name__),
    (sharded_moe.MOELayer, "forward", sharded_moe.__name__),
    *IN_THE_EXPERTS,
)


def patched(places: Places) -> str | None:
    """The name of the first function there that is not DeepSpeed's own."""
    for owner, name, home in places:
        if not _is_from(getattr(owner, name), name, home):
            return f"{owner.__name__}.{name}"
    return None


def has_forward_of(module: torch.nn.Module, cls: type) -> bool:
    """Whether the module's class has the `forward` that `cls` was written with."""
    return _is_from(type(module).forward, "forward", cls.__module__)


def _is_from(function: Any, name: str, home: str) -> bool:
    # Some releases of DeepSpeed compile or script one of these.
    function = getattr(function, "_torchdynamo_orig_callable", function)
    if isinstance(function, torch.jit.ScriptFunction):
        return function.qualified_name.endswith(f"{home}.{name}")
    # `functools.wraps` copies a function's name and module, but not its globals.
    return getattr(function, "__globals__", None) is vars(sys.modules[home]) and function.__name__ == name
