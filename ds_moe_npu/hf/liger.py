"""Making Liger's experts give way to ours. Its fused loss, norms, rotary embedding and dense MLPs are left alone.

Before loading, Liger puts its class `LigerExperts` in place of the model's own. We give that class transformers'
experts interface, so it is converted like any other. After loading, Liger binds that class's `forward` to the experts,
or to PEFT's wrapper around them. We make that function step aside where the experts are converted.
"""

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import wrapt
from torch import Tensor, nn

from ds_moe_npu.engine.shards import moe_layers
from ds_moe_npu.utils.log import inform_once
from ds_moe_npu.utils.private import TRANSFORMERS

_FLAGS = {"has_gate": True, "has_bias": False, "is_transposed": False}


def watch() -> None:
    """Patch Liger's experts class, now or when the program imports it."""
    wrapt.register_post_import_hook(_patch, "liger_kernel.transformers.swiglu")


def gives_way(forward: Callable[..., Any]) -> bool:
    """Whether this is the `forward` of Liger's experts. If so, log that ours replaces it."""
    if is_ligers := getattr(forward, "__qualname__", "") == "LigerExperts.forward":
        inform_once("our experts take the place of Liger's; its other kernels stay")
    return is_ligers


def _patch(swiglu: ModuleType) -> None:
    if (experts := getattr(swiglu, "LigerExperts", None)) is None:  # a release from before transformers 5
        return
    swiglu_parts = {"act_fn": staticmethod(nn.functional.silu), "_apply_gate": TRANSFORMERS.get("_default_apply_gate")}
    for name, value in (_FLAGS | swiglu_parts | {"config": None}).items():
        setattr(experts, name, value)
    wrapt.wrap_function_wrapper(experts, "__init__", _construct)

    def redirect(self: Any, *args: Any, _target: Callable[..., Tensor], **kwargs: Any) -> Tensor:
        return _target(self, *args, **kwargs)

    # Replace the function's code, since Liger may have bound the function to a model already.
    forward = experts.forward
    stock = functools.wraps(forward)(FunctionType(forward.__code__, forward.__globals__, argdefs=forward.__defaults__))
    forward.__code__, forward.__kwdefaults__ = redirect.__code__, {"_target": functools.partial(_forward, stock)}


def _construct(stock: Callable[..., None], experts: nn.Module, args: Any, kwargs: Any) -> None:
    stock(*args, **kwargs)
    vars(experts).update(_FLAGS, config=args[0] if args else kwargs["config"])


def _forward(stock: Callable[..., Tensor], module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    """Run the module's own `forward` if it is or wraps converted experts. Liger would take a shard for all experts."""
    forward = type(module).forward if moe_layers(module) and gives_way(stock) else stock
    return forward(module, *args, **kwargs)
