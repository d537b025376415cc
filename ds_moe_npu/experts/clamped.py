"""Telling whether the gating that a model of transformers brings along is a `ClampedSwiGLU`."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.experts.recognise import name_activation
from ds_moe_npu.kernels.mlp import ClampedSwiGLU
from ds_moe_npu.utils.private import TORCH

_known: dict[tuple[object, ...], ClampedSwiGLU | None] = {}


def as_clamped_swiglu(experts: Any, apply_gate: Any) -> ClampedSwiGLU | None:
    """`apply_gate` is the method of `experts` that turns a pre-activation into hidden rows.

    Its values are compared with those of each candidate that the module's numbers give. That cannot show what arbitrary
    code does, so only transformers' own functions are tried.
    """
    function = getattr(apply_gate, "__func__", None)
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers.models."):
        return None
    act_fn = getattr(experts, "act_fn", None)
    if act_fn is not None and name_activation(act_fn) != "silu":
        return None
    numbers = [(name, value) for name, value in vars(experts).items() if type(value) in (int, float)]
    if (key := (function, *numbers)) not in _known:
        with TORCH.get("_disable_current_modes")():
            _known[key] = _matching(apply_gate, {float(value) for _, value in numbers if value > 0})
    return _known[key]


def _matching(apply_gate: Callable[[Tensor], Tensor], numbers: set[float]) -> ClampedSwiGLU | None:
    sizes = torch.logspace(-3, 9, 49, dtype=torch.float64, device="cpu")
    pre = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).view(-1, 4)
    expected = apply_gate(pre)
    for limit, alpha, shift, interleaved in itertools.product(numbers, {1.0, *numbers}, (0.0, 1.0), (False, True)):
        candidate = ClampedSwiGLU(limit, alpha, shift, interleaved=interleaved)
        if torch.allclose(candidate(pre), expected, rtol=1e-12, atol=0):
            return candidate
    return None
