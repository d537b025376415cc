"""What `explain` says of transformers' experts, converted or not."""

from typing import Any

from torch import nn

from ds_moe_npu.dispatch import Dispatcher
from ds_moe_npu.huggingface import compute, lora
from ds_moe_npu.huggingface.block import ParallelExperts
from ds_moe_npu.huggingface.patches import has_own_forward
from ds_moe_npu.private import TRANSFORMERS


def explain_experts(model: nn.Module, experts: Any) -> str:
    if isinstance(experts, ParallelExperts):
        return experts.explain(lora.pending_outlines(model, experts))
    if has_own_forward(experts):
        return "not on ds_moe_npu: the experts' forward has been replaced. If the patch changes no result, convert."
    implementation = TRANSFORMERS.get("_experts_implementation", experts.config)
    if implementation != compute.IMPLEMENTATION:
        return (
            f"not on ds_moe_npu: experts_implementation is {implementation!r}. Call ds_moe_npu.convert, or load the "
            f'model with ds_moe_npu.hf.from_pretrained or with experts_implementation="{compute.IMPLEMENTATION}".'
        )
    dispatcher = Dispatcher.over(None, type(experts).__name__)
    weights = {name: getattr(experts, name) for name in compute.weight_names(experts)}
    return compute.explain(dispatcher, compute.Share(experts, weights))
