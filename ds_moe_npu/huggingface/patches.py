"""Experts whose `forward` has been replaced. Ours may take its place only if it computes the same."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.integrations import moe

from ds_moe_npu.huggingface.compute import matrix_names, weight_names
from ds_moe_npu.log import inform_once
from ds_moe_npu.private import TRANSFORMERS

# These tools' own grouped matmuls for Ascend. We have read them, and they run nowhere else.
_KNOWN = {("swift", "npu_packed_moe_experts_forward"), ("llamafactory", "npu_moe_experts_v5_forward")}
_TOKENS, _CHOICES = 64, 2
_STEP = 64  # elements from one expert's trial weights to the next's
_SCALES = (1, 64)  # the larger shows a clamp


def has_own_forward(module: nn.Module) -> bool:
    """Whether the experts bypass transformers' choice of an implementation."""
    if "forward" in vars(module):
        return True
    return getattr(type(module).forward, "__globals__", None) is not vars(moe)


def objection(module: Any) -> str | None:
    """Why these experts' `forward` cannot be replaced, if so. Their weights are not read, so they may be on meta."""
    if not has_own_forward(module):
        return None
    reason = "their forward is not that of transformers' experts interface"
    if not inspect.ismethod(forward := module.forward) or forward.__self__ is not module:
        return f"{reason}, nor a method of theirs"
    function = forward.__func__
    home, name = str(function.__module__), getattr(function, "__name__", "forward")
    if (home.partition(".")[0], name) not in _KNOWN:
        try:
            if not _agrees(module, function):
                return f"{reason}, and {home}.{name} computes something else"
        except Exception as error:
            return f"{reason}, and a trial of {home}.{name} raised {error!r}"
    inform_once(f"our kernels take the place of {home}.{name}, which computes the same")
    return None


def _agrees(module: Any, function: Callable[..., Tensor]) -> bool:
    """In results and in the gradients of the inputs, to the dtype's rounding, in training and in evaluation."""
    device, dtype = torch.device(get_accelerator().current_device_name()), module.down_proj.dtype
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1) -> Tensor:
        return (scale * torch.randn(shape, generator=generator, device="cpu")).to(device, dtype)

    trial = copy.copy(module)
    trial._parameters = {}
    for name in weight_names(module):
        stack = getattr(module, name)
        count, *shape = getattr(stack, "ds_shape", stack.shape)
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
            for forward in (function, _plain):
                output = forward(trial, inputs[0], ids, inputs[1])
                gradients = torch.autograd.grad(output, inputs, gradient, materialize_grads=True)
                results.append([each.float() for each in (output, *gradients)])
            if not all((found - due).norm() <= tolerance * due.norm() for found, due in zip(*results, strict=True)):
                return False
    return True


def _plain(form: Any, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    def project(rows: Tensor, name: str, number: int) -> Tensor:
        weight, bias = getattr(form, name)[number], getattr(form, f"{name}_bias")[number] if form.has_bias else None
        return linear(rows, weight.T if form.is_transposed else weight, bias)

    up, down = matrix_names(form)
    activate = TRANSFORMERS.get("_apply_gate", form) if form.has_gate else form.act_fn
    total = torch.zeros_like(tokens)
    for number in range(len(form.down_proj)):
        token, choice = torch.where(ids == number)
        rows = project(activate(project(tokens[token], up, number)), down, number)
        if getattr(form, "has_post_expert_norm", False):
            rows = form._apply_post_expert_norm(rows, ids[token, choice])
        total = total.index_add(0, token, (rows * weights[token, choice, None]).to(total.dtype))
    return total
