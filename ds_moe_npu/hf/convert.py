"""Sharding the experts of a model that uses transformers' experts interface."""

import functools
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ds_moe_npu.config import RUNTIME_KEYS, ConfigLike, MoEConfig, divisors_in_words
from ds_moe_npu.dispatch import Dispatcher
from ds_moe_npu.engine import shards, zero3
from ds_moe_npu.experts.module import tag_weights
from ds_moe_npu.experts.stacked import is_from_transformers
from ds_moe_npu.hf import balancing, compute, lora
from ds_moe_npu.hf.block import ParallelExperts, blocks, initialise_whole_stacks, refuse_ties
from ds_moe_npu.hf.compute import has_own_forward, weight_names
from ds_moe_npu.hf.generation import keep_in_step
from ds_moe_npu.hf.request import Request, expected_group
from ds_moe_npu.utils.private import TRANSFORMERS


def convert_experts(model: nn.Module, config: ConfigLike, *, alone: bool) -> None:
    """Everything is checked before anything is changed.

    Args:
        alone: the model has no other MoE layers that the section's keys could be meant for.
    """
    request = Request.read(config)
    found: dict[str, Any] = {path: module for path, module in model.named_modules() if is_from_transformers(module)}
    check_request(request, alone=alone)
    balancing.check_model(model, request.section.router, alone=alone)
    if not request.experts_are_dense:
        refuse_ties(model)
    planned = {}
    for path, module in found.items():
        if isinstance(module, ParallelExperts):
            _check_forward(path, module.unconverted())  # It may have been patched since.
            planned[path] = _new_settings(path, module, request)
        elif not path:
            raise ValueError("convert takes the model, or the block that holds the experts and their router.")
        else:
            lora.check_wrappers(model, path)
            planned[path] = checked_settings(path, module, request)
    for path, settings in planned.items():
        if isinstance(module := found[path], ParallelExperts):
            module.dispatcher.settings, module.dispatcher.info = settings, None
            if module.is_patched():
                del module.forward
            module.is_dense |= request.zero3 and module.ep_size == 1
        else:
            _shard(ParallelExperts.adopt(module, settings, request))
    finish(model, request)


def check_request(request: Request, *, alone: bool = True) -> None:
    if request.zero3 and request.section.ep_size > 1:
        zero3.refuse_older()
    keys = ("ep_size", *RUNTIME_KEYS, "router")
    if alone and (refused := [key for key in request.section.given() if key not in keys]):
        raise ValueError(
            f"A Hugging Face model keeps its own router and experts and drops no token, so remove "
            f"{', '.join(f'moe_npu.{key}' for key in refused)}. The keys for it are {', '.join(keys)}."
        )
    if alone and request.section.router is not None:
        balancing.check_keys(request.section.router)


def checked_settings(path: str, module: nn.Module, request: Request) -> MoEConfig:
    """The settings for converting these experts. Raises if they cannot be converted."""
    _check_forward(path, module)
    _check_weights(path, module, request)
    settings = _settings(path, module, request.section)
    expected_group(settings.ep_size, request.data_first)
    return settings


def finish(model: nn.Module, request: Request) -> None:
    """What remains once the blocks have their weights."""
    for path, block in blocks(model).items():
        block.dispatcher.label = f"MoE layer {path!r}"
    for module in model.modules():
        layers = blocks(module).values() if isinstance(module, PreTrainedModel) else ()
        if any(block.ep_size > 1 or block.is_dense for block in layers):
            keep_in_step(module)
        if any(block.ep_size > 1 for block in layers):
            initialise_whole_stacks(module)
            lora.shard_after_loading(module)
    lora.adopt_wrappers(model)
    for weight in shards.sharded_weights(model).values():
        tag_weights([weight.parameter], weight.shard.group_name)
    balancing.apply_rules(model, request.section.router)


def _shard(block: ParallelExperts) -> None:
    was_partitioned = zero3.is_partitioned(block)  # as under zero.Init
    shards.cut_to_shards(block)
    if was_partitioned and block.ep_size > 1:
        block.join()
        zero3.place(block, block)
        block.down_proj.convert_to_zero_parameters(param_list=list(block.parameters()))


def _settings(path: str, module: Any, section: MoEConfig) -> MoEConfig:
    shape = getattr(module.down_proj, "ds_shape", module.down_proj.shape)
    if shape[0] % section.ep_size:
        raise ValueError(
            f"moe_npu.ep_size is {section.ep_size}, which does not divide the {shape[0]} experts of {path!r}. "
            f"Use {divisors_in_words(shape[0])}."
        )
    given = {key: getattr(section, key) for key in ("ep_size", *RUNTIME_KEYS)}
    return MoEConfig.parse({**given, "num_experts": shape[0], "hidden_size": shape[1 + module.is_transposed]})


def _new_settings(path: str, block: ParallelExperts, request: Request) -> MoEConfig:
    given = request.section.given()
    if given.get("ep_size", block.ep_size) != block.ep_size:
        raise ValueError(
            f"The experts {path!r} are already sharded with ep_size {block.ep_size}, but moe_npu.ep_size is "
            f"{given['ep_size']}. Load the model with the ds_config that it is to be trained with."
        )
    return MoEConfig.parse(
        block.dispatcher.settings.given() | {key: given[key] for key in RUNTIME_KEYS if key in given}
    )


def _refusal(path: str, module: nn.Module, reason: str) -> ValueError:
    return ValueError(f"The experts {path!r} ({type(module).__name__}) cannot be converted exactly: {reason}.")


def _check_forward(path: str, module: Any) -> None:
    if missing := [name for name in weight_names(module) if not hasattr(module, name)]:
        raise _refusal(path, module, f"they have no {missing[0]}")
    if objection := compute.objection(module):
        raise _refusal(path, module, objection)


def _check_weights(path: str, module: Any, request: Request) -> None:
    refuse, names = functools.partial(_refusal, path, module), weight_names(module)
    others = [name for name, _ in (*module.named_parameters(), *module.named_buffers()) if name not in names]
    if others and not request.experts_are_dense:
        raise refuse(f"besides their projections they have {others[0]}")
    if getattr(module, "has_post_expert_norm", False) and not hasattr(module, "_apply_post_expert_norm"):
        raise refuse("they have a norm after each expert, but no _apply_post_expert_norm")
    weights = [getattr(module, name) for name in names]
    if getattr(module, "_is_expert_parallel", False) or (zero3.is_partitioned(module) and not request.zero3):
        raise refuse("they are sharded already")
    if any(type(w) is not nn.Parameter or not w.is_floating_point() or w.element_size() < 2 for w in weights):
        raise refuse("their weights are quantized, or not plain Parameters")
    if len({weight.dtype for weight in weights}) > 1:
        raise refuse("their weights have several dtypes")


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
