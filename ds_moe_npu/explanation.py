"""Saying how each MoE layer of a model runs."""

import textwrap

from deepspeed import DeepSpeedEngine
from deepspeed.moe.layer import MoE
from torch import nn

from ds_moe_npu.experts.hf_interface import is_from_transformers
from ds_moe_npu.layer import NPUMoE


def explain(model: nn.Module) -> str:
    """For every MoE layer, by its name: which back end, expert path and schedule run, and why no faster one does.

    A layer that does not run on ds_moe_npu is listed with the way to change that. No other rank is needed.

    Args:
        model: any module, or its engine.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain takes a model or its engine, not {type(model).__name__}.")
    if isinstance(model, DeepSpeedEngine):
        model = model.module
    entries = [
        f"{path or type(module).__name__}\n{textwrap.indent(text, '  ')}"
        for path, module in model.named_modules()
        if (text := _explain_layer(model, path, module))
    ]
    return "\n".join(entries) or f"{type(model).__name__} has no MoE layer."


def _explain_layer(model: nn.Module, path: str, module: nn.Module) -> str | None:
    """None for a module that is no MoE layer."""
    if isinstance(module, NPUMoE):
        return module.explain()
    if is_from_transformers(module):
        from ds_moe_npu.huggingface.explain import explain_experts  # transformers is optional

        return explain_experts(model, module)
    if isinstance(module, MoE):
        return "not on ds_moe_npu: it is DeepSpeed's MoE. Call ds_moe_npu.convert, or use ds_moe_npu.initialize."
    known = (isinstance(part, MoE) or is_from_transformers(part) for part in module.modules())
    if "experts" in module._modules and not path.endswith("deepspeed_moe") and not any(known):
        return (
            f"not on ds_moe_npu: {type(module).__name__} cannot be converted. Build the layer as an NPUMoE, or use a "
            "model class with transformers' experts interface."
        )
    return None
