"""A converted model's whole weights, on every rank, for a rollout engine."""

import itertools
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ds_moe_npu.engine.balancing import balancers
from ds_moe_npu.engine.shards import sharded_weights
from ds_moe_npu.engine.zero3 import gathered
from ds_moe_npu.hf import lora
from ds_moe_npu.hf.block import ParallelExperts, streamed_blocks
from ds_moe_npu.hf.save import own_experts, unwrap
from ds_moe_npu.utils.log import warn_once

NamedWeights = Iterator[tuple[str, Tensor]]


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
    return itertools.chain(_walk(plain, "", set()), _moved_biases(plain))


def _moved_biases(model: nn.Module) -> NamedWeights:
    moved = {balancer.current_bias() for balancer in balancers(model)}
    return ((lora.plain_path(name), bias) for name, bias in model.named_buffers() if bias in moved)


def _walk(module: nn.Module, prefix: str, seen: set[Tensor]) -> NamedWeights:
    if (isinstance(module, ParallelExperts) and streamed_blocks(module)) or lora.is_wrapper(module):
        held = list(streamed_blocks(module).values())
        for name, weight in _stacks(module, held[0]) if held else _merged(module):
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


def _merged(wrapper: nn.Module) -> NamedWeights:
    with gathered(wrapper):
        merged = lora.merged(wrapper)
    return ((name, parameter.detach()) for name, parameter in merged.named_parameters())


@torch.no_grad()
def _stacks(wrapped: nn.Module, block: ParallelExperts) -> NamedWeights:
    block.join()
    with gathered(wrapped):
        by_name = itertools.groupby(own_experts(wrapped, block), lambda batch: batch[0])
        stacks = {name: torch.cat([weight for _, _, weight in experts]) for name, experts in by_name}
    for name, weight in sharded_weights(block).items():
        if name in stacks:  # and not the scales of a packed one
            yield name, weight.gather(stacks.pop(name))
