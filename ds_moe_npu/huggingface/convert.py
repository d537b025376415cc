"""Sharding the experts of a model that uses transformers' experts interface."""

import functools
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ds_moe_npu.config import RUNTIME_KEYS, ConfigLike, MoEConfig, divisors_in_words
from ds_moe_npu.dispatch import Dispatcher
from ds_moe_npu.engine import attach, zero3
from ds_moe_npu.experts.hf_interface import is_from_transformers
from ds_moe_npu.experts.recognise import has_hooks
from ds_moe_npu.huggingface import balancing, lora, patches
from ds_moe_npu.huggingface.block import ParallelExperts, blocks
from ds_moe_npu.huggingface.compute import IMPLEMENTATION, weight_names
from ds_moe_npu.huggingface.generation import keep_in_step
from ds_moe_npu.huggingface.request import Request
from ds_moe_npu.huggingface.save import guard_saving
from ds_moe_npu.huggingface.stand_in import LOADED
from ds_moe_npu.huggingface.ties import refuse_ties
from ds_moe_npu.private import TRANSFORMERS


def convert_experts(model: nn.Module, config: ConfigLike, *, alone: bool) -> None:
    """Everything is checked before anything is changed.

    Args:
        alone: the model has no other MoE layers that the section's keys could be meant for.
    """
    request = Request.read(config)
    found: dict[str, Any] = {path: module for path, module in model.named_modules() if is_from_transformers(module)}
    check_request(request, alone=alone)
    balancing.check_model(model, request.section.router, alone=alone)
    if not request.keeps_stacks:
        refuse_ties(model)
    planned: dict[str, Any] = {}
    for path, module in found.items():
        if isinstance(module, ParallelExperts):
            _check_forward(path, module.form)  # Its class may have been patched since.
            planned[path] = _new_settings(path, module, request)
        elif request.keeps_stacks:
            _check_forward(path, module)
            TRANSFORMERS.get("_experts_implementation", module.config)
            planned[path] = _settings(path, module, request.section)
        elif not path:
            raise ValueError("convert replaces the experts module, so give it the model or the block that holds it.")
        else:
            lora.check_wrappers(model, path)
            planned[path] = empty_block(path, module, request)
    # One at a time, so that each layer's stacks are freed before the next is sliced.
    for path, plan in planned.items():
        module = found.pop(path)
        if isinstance(plan, ParallelExperts):
            _slice(module, plan)
            model.set_submodule(path, plan)
        elif isinstance(module, ParallelExperts):
            module.dispatcher.settings, module.dispatcher.info = plan, None
        else:
            module.config._experts_implementation = IMPLEMENTATION
            patches.override(module)
            module.dispatcher = Dispatcher(plan, f"MoE layer {path!r}")
            module.set_deepspeed_parallelism = functools.partial(attach, module)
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


def empty_block(path: str, module: nn.Module, request: Request) -> ParallelExperts:
    _check_forward(path, module)
    _check_weights(path, module, request)
    settings = _settings(path, module, request.section)
    return ParallelExperts(module, settings, request.data_first)


def finish(model: nn.Module, request: Request) -> None:
    """What remains once the blocks are in place."""
    for path, block in blocks(model).items():
        block.dispatcher.label = f"MoE layer {path!r}"
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and blocks(module):
            guard_saving(module)
            keep_in_step(module)
    lora.adopt_wrappers(model)
    balancing.apply_rules(model, request.section.router)


def _slice(original: Any, block: ParallelExperts) -> None:
    with zero3.gathered(original):
        block.fill(
            lambda name, number: getattr(original, name).detach()[number].clone(memory_format=torch.contiguous_format),
            lambda name: getattr(getattr(original, name), LOADED, False),
        )
    if zero3.is_partitioned(original):  # as under zero.Init
        block.join()
        zero3.place(block)
        original.down_proj.convert_to_zero_parameters(param_list=list(block.parameters()))
    for name, slices in block.weights().items():
        # For an optimizer, or a list of parameters, that was made before the conversion.
        getattr(original, name)._moe_npu_slices = slices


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
            f"The experts {path!r} are already shared out with ep_size {block.ep_size}, but moe_npu.ep_size is "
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
    if objection := patches.objection(module):
        raise _refusal(path, module, objection)


def _check_weights(path: str, module: Any, request: Request) -> None:
    refuse, names = functools.partial(_refusal, path, module), weight_names(module)
    if others := [name for name, _ in (*module.named_parameters(), *module.named_buffers()) if name not in names]:
        raise refuse(f"besides their projections they have {others[0]}")
    if getattr(module, "has_post_expert_norm", False) and not hasattr(module, "_apply_post_expert_norm"):
        raise refuse("they have a norm after each expert, but no _apply_post_expert_norm")
    if has_hooks(module):
        raise refuse("they have a hook, which would be lost")
    weights = [getattr(module, name) for name in names]
    if getattr(module, "_is_expert_parallel", False) or (zero3.is_partitioned(module) and not request.zero3):
        raise refuse("they are sharded already")
    if any(type(w) is not nn.Parameter or not w.is_floating_point() or w.element_size() < 2 for w in weights):
        raise refuse("their weights are quantized, or not plain Parameters")
    if len({weight.dtype for weight in weights}) > 1:
        raise refuse("their weights have several dtypes")
