"""A `forward` that a tool has put in place of the experts' own. Our kernels replace it if it computes the same.

Liger's needs no trial. Before loading, Liger puts its class `LigerExperts` in place of the model's own. We give that
class transformers' experts interface, so it is converted like any other. After loading, Liger binds that class's
`forward` to the experts, or to PEFT's wrapper around them. We make that function step aside for converted experts.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.integrations import moe

from ds_moe_npu.engine.shards import moe_layers
from ds_moe_npu.hf.compute import matrix_names, on_meta, stacked_weights
from ds_moe_npu.utils.log import inform_once
from ds_moe_npu.utils.patching import wrap_in_place
from ds_moe_npu.utils.private import TRANSFORMERS

# Patches that cannot be tried, since they run only on Ascend. By their source, they compute what the stock one does.
_KNOWN_PATCHES = {("swift", "npu_packed_moe_experts_forward"), ("llamafactory", "npu_moe_experts_v5_forward")}
_TOKENS, _CHOICES = 64, 2
_STEP = 64  # elements from one expert's trial weights to the next's
_SCALES = (1, 64)  # the larger shows a clamp
_LIGER_FLAGS = {"has_gate": True, "has_bias": False, "is_transposed": False}


def has_own_forward(module: nn.Module) -> bool:
    """Whether the experts bypass transformers' choice of an implementation."""
    if "forward" in vars(module):
        return True
    return getattr(type(module).forward, "__globals__", None) is not vars(moe)


def patch_problem(module: Any) -> str | None:
    """Why our kernels cannot replace these experts' `forward`, or None. The weights may be on the meta device."""
    if not has_own_forward(module) or _gives_way(module.forward):
        return None
    reason = "their forward is not that of transformers' experts interface"
    if not inspect.ismethod(forward := module.forward) or forward.__self__ is not module:
        return f"{reason}, nor a method of theirs"
    function = forward.__func__
    home, name = str(function.__module__), getattr(function, "__name__", "forward")
    if (home.partition(".")[0], name) not in _KNOWN_PATCHES:
        try:
            if not _matches_plain_loop(module, function):
                return f"{reason}, and {home}.{name} computes something else"
        except Exception as error:
            return f"{reason}, and a trial of {home}.{name} raised {error!r}"
    inform_once(f"our kernels take the place of {home}.{name}, which computes the same")
    return None


def _matches_plain_loop(module: Any, function: Callable[..., Tensor]) -> bool:
    """Whether `function` gives the outputs and input gradients of a plain loop, in training and in evaluation."""
    device, dtype = torch.device(get_accelerator().current_device_name()), module.down_proj.dtype
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1) -> Tensor:
        return (scale * torch.randn(shape, generator=generator, device="cpu")).to(device, dtype)

    trial = copy.copy(module)
    trial._parameters = {}
    for name, stack in stacked_weights(module).items():
        count, *shape = on_meta(stack).shape
        one = torch.empty(shape, device="meta")
        # Overlapping windows give every expert weights of its own, in the memory of one.
        values = random(one.numel() + count * _STEP, scale=shape[-1] ** -0.5)
        trial._parameters[name] = values.as_strided((count, *shape), (_STEP, *one.stride()))
    hidden, tokens = trial.down_proj.shape[1 + module.is_transposed], max(_TOKENS, count)
    tolerance = max(1e-4, 3 * torch.finfo(dtype).eps)
    with torch.device(device), torch.inference_mode(False), torch.enable_grad():
        # Every expert gets a token, and the first gets all of them, which shows a capacity.
        ids = torch.stack([1 + torch.arange(tokens) % max(count - 1, 1), torch.zeros(tokens).long()], 1) % count
        for trial.training, scale in zip((True, False), _SCALES, strict=True):
            inputs = random(tokens, hidden, scale=scale), random(tokens, _CHOICES)
            inputs[0].requires_grad_(), inputs[1].requires_grad_()
            gradient, results = random(tokens, hidden), []
            for forward in (function, _plain_loop):
                output = forward(trial, inputs[0], ids, inputs[1])
                gradients = torch.autograd.grad(output, inputs, gradient, materialize_grads=True)
                results.append([each.float() for each in (output, *gradients)])
            for found, expected in zip(*results, strict=True):
                if not (found - expected).norm() <= tolerance * expected.norm():  # NaN fails too
                    return False
    return True


def _plain_loop(module: Any, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    def project(rows: Tensor, name: str, number: int) -> Tensor:
        weight = getattr(module, name)[number]
        bias = getattr(module, f"{name}_bias")[number] if module.has_bias else None
        return linear(rows, weight.T if module.is_transposed else weight, bias)

    up, down = matrix_names(module)
    activate = TRANSFORMERS.get("_apply_gate", module) if module.has_gate else module.act_fn
    total = torch.zeros_like(tokens)
    for number in range(len(module.down_proj)):
        token, choice = torch.where(ids == number)
        rows = project(activate(project(tokens[token], up, number)), down, number)
        if getattr(module, "has_post_expert_norm", False):
            rows = module._apply_post_expert_norm(rows, ids[token, choice])
        total = total.index_add(0, token, (rows * weights[token, choice, None]).to(total.dtype))
    return total


def watch_liger() -> None:
    """Patch Liger's experts class, now or when the program imports it."""
    wrapt.register_post_import_hook(_patch_liger, "liger_kernel.transformers.swiglu")


def _gives_way(forward: Callable[..., Any]) -> bool:
    """Whether this is the `forward` of Liger's experts. If so, log that ours replaces it."""
    if is_ligers := getattr(forward, "__qualname__", "") == "LigerExperts.forward":
        inform_once("our experts take the place of Liger's; its other kernels stay")
    return is_ligers


def _patch_liger(swiglu: ModuleType) -> None:
    if (experts := getattr(swiglu, "LigerExperts", None)) is None:  # a release from before transformers 5
        return
    swiglu_parts = {"act_fn": staticmethod(nn.functional.silu), "_apply_gate": TRANSFORMERS.get("_default_apply_gate")}
    for name, value in (_LIGER_FLAGS | swiglu_parts | {"config": None}).items():
        setattr(experts, name, value)
    wrapt.wrap_function_wrapper(experts, "__init__", _construct_ligers)
    wrap_in_place(experts.forward, lambda stock: functools.partial(_ligers_forward, stock))


def _construct_ligers(stock: Callable[..., None], experts: nn.Module, args: Any, kwargs: Any) -> None:
    stock(*args, **kwargs)
    vars(experts).update(_LIGER_FLAGS, config=args[0] if args else kwargs["config"])


def _ligers_forward(stock: Callable[..., Tensor], module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    """Run the module's own `forward` if it is or wraps converted experts. Liger would take a shard for all experts."""
    forward = type(module).forward if moe_layers(module) and _gives_way(stock) else stock
    return forward(module, *args, **kwargs)
