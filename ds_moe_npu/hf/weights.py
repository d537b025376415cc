"""A converted model's whole weights, with its adapters merged into copies: for a rollout engine, and for saving."""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn
from transformers import PreTrainedModel

from ds_moe_npu.engine.balancing import moved_biases
from ds_moe_npu.engine.shards import moe_layers, sharded_weights
from ds_moe_npu.engine.zero3 import gathered
from ds_moe_npu.hf import lora
from ds_moe_npu.hf.block import ParallelExperts, blocks, streamed_blocks
from ds_moe_npu.hf.expert_bits import oriented, packed_matrix
from ds_moe_npu.hf.layout import batch_size
from ds_moe_npu.kernels import backend_for
from ds_moe_npu.kernels.packed import Packed
from ds_moe_npu.utils.log import warn_once

NamedWeights = Iterator[tuple[str, Tensor]]
# A stack's name, a global expert id, and the weights [n, ...] from that expert on. The next batch may overwrite them.
ExpertBatch = tuple[str, int, Tensor]


def named_weights(model: nn.Module) -> NamedWeights:
    """What the unconverted model's `named_parameters()` would give, detached, and with PEFT adapters merged.

    All ranks call this, and run it to its end. Each weight is gathered just before it is yielded. One that needs
    neither gathering nor merging shares the model's memory. The routers' biases come last, if the engine moves them.

    Args:
        model: a transformers model, or the engine or the `PeftModel` around one.
    """
    plain = unwrap(model, "named_weights")
    uses = Counter(parameter for _, parameter in plain.named_parameters(remove_duplicate=False))
    if any(uses[weight] > 1 for each in filter(lora.is_wrapper, plain.modules()) for weight in each.parameters()):
        warn_once("a tied weight has an adapter, so named_weights gives it under each name. Do not tie them again.")
    biases = ((lora.plain_path(name), bias) for name, bias in moved_biases(plain).items())
    return itertools.chain(_walk(plain, "", set()), biases)


def _walk(module: nn.Module, prefix: str, seen: set[Tensor]) -> NamedWeights:
    if (isinstance(module, ParallelExperts) and streamed_blocks(module)) or lora.is_wrapper(module):
        held = list(streamed_blocks(module).values())
        for name, weight in _stacks(module, held[0]) if held else _merged_weights(module):
            yield prefix + name, weight
        return
    for name, parameter in module.named_parameters(recurse=False):
        if parameter not in seen:
            seen.add(parameter)
            yield prefix + name, _whole(parameter)
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.", seen)


def _whole(parameter: Tensor) -> Tensor:
    with gathered(parameter):
        return parameter.detach().clone() if hasattr(parameter, "ds_id") else parameter.detach()


def _merged_weights(wrapper: nn.Module) -> NamedWeights:
    with gathered(wrapper):
        return ((name, parameter.detach()) for name, parameter in merged(wrapper).named_parameters())


@torch.no_grad()
def _stacks(wrapped: nn.Module, block: ParallelExperts) -> NamedWeights:
    block.join()
    with gathered(wrapped):
        by_name = itertools.groupby(own_experts(wrapped, block), lambda batch: batch[0])
        stacks = {name: torch.cat([weight for _, _, weight in experts]) for name, experts in by_name}
    for name, weight in sharded_weights(block).items():
        if name in stacks:  # and not the scales of a packed one
            yield name, weight.gather(stacks.pop(name))


def unwrap(model: Any, caller: str) -> PreTrainedModel:
    """The transformers model inside an engine, `torch.compile`'s wrapper or a `PeftModel`."""
    if isinstance(model, deepspeed.DeepSpeedEngine):
        model = model.module
    model = _base_model(getattr(model, "_orig_mod", model))
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"hf.{caller} takes a transformers model, not {type(model).__name__}.")
    if moe_layers(model) != blocks(model):
        raise ValueError("transformers cannot open MoE or NPUMoE layers. Save a checkpoint and run ds_moe_npu export.")
    return model


def own_experts(model: nn.Module, block: ParallelExperts) -> Iterator[ExpertBatch]:
    """This rank's experts, unpacked, and with the adapters that `model` has around the block merged in."""
    deltas = lora.pending_deltas(model, block)
    for name, stack in block.stacks().items():
        for index, weights in enumerate(batches_of(stack)):
            rows = slice(index * len(weights), (index + 1) * len(weights))
            if packed := packed_matrix(block, name):
                some = Packed(packed.codes[rows], packed.scales[rows])
                weights = oriented(block, backend_for(weights).unpack(some, weights.dtype)).contiguous()
            for delta in deltas:
                if delta.name == name:
                    with torch.autocast(weights.device.type, enabled=False):
                        weights = weights.baddbmm(delta.left[rows], delta.right[rows], alpha=delta.scale)
            yield name, block.held[rows.start], weights.detach()


def batches_of(stack: Tensor) -> tuple[Tensor, ...]:
    return stack.detach().split(batch_size(len(stack), stack.nbytes // len(stack)))


def _base_model(model: Any) -> nn.Module:
    """The model inside a `PeftModel` whose adapters can be merged into it. Any other model is returned as it is."""
    if not hasattr(type(model), "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("A learned prompt cannot be merged into the weights. Use the PeftModel's save_pretrained.")
    return model.get_base_model()


def merged(wrapper: Any) -> nn.Module:
    """A copy of the module inside, with weights that make it compute what the wrapper computes now."""
    if "modules_to_save" in wrapper._modules:
        names = [] if wrapper.disable_adapters else [n for n in wrapper.active_adapters if n in wrapper.modules_to_save]
        wrapper = wrapper.modules_to_save[names[0]] if names else wrapper.original_module
    layer = wrapper._modules.get("token_adapter", wrapper)
    # Parameters that ZeRO has flattened are views, and a deep copy of one would copy the whole buffer.
    copies = {id(parameter): nn.Parameter(parameter.detach().clone()) for parameter in layer.parameters()}
    with torch.autocast(get_accelerator().device_name(), enabled=False):
        return _merge_in_place(copy.deepcopy(layer, copies))


def _merge_in_place(layer: Any) -> nn.Module:
    if not lora.is_wrapper(layer):
        return layer
    if hasattr(layer, "trainable_tokens_delta") and set(layer.active_adapters).isdisjoint(layer.trainable_tokens_delta):
        layer.enable_adapters(False)  # Without an active adapter, this kind of layer runs as if it were disabled.
    if lora.adapters_to_apply(layer):
        layer.unmerge() if layer.merged else layer.merge(safe_merge=True)
    if hasattr(layer, "unload_and_optionally_merge_module") and not lora.is_wrapper(layer.base_layer):
        return layer.unload_and_optionally_merge_module(False, True, None)  # It restores an attention's Parameters.
    return _merge_in_place(layer.base_layer)
