"""Sharding the experts of a model that uses transformers' experts interface."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ds_moe_npu.config import RUNTIME_KEYS, ConfigLike, MoEConfig, require_divisor
from ds_moe_npu.dispatch import Dispatcher
from ds_moe_npu.engine import ownership, shards, zero3
from ds_moe_npu.experts.module import is_from_transformers, tag_weights
from ds_moe_npu.hf import balancing, compute, expert_bits, lora, padding, patches
from ds_moe_npu.hf.block import ParallelExperts, Request, blocks, expected_group
from ds_moe_npu.hf.lockstep import sync_forward_passes
from ds_moe_npu.hf.parameter_counts import count_whole_models
from ds_moe_npu.utils.patching import replaced
from ds_moe_npu.utils.private import TRANSFORMERS

LOADED = "_is_hf_initialized"  # transformers' mark on a weight that it is not to initialise


def convert_experts(model: nn.Module, config: ConfigLike, *, alone: bool) -> None:
    """Shard the model's experts, or update the settings of sharded ones. All checks come before any change.

    Args:
        alone: the model has no other MoE layers that the section's keys could be meant for.
    """
    request = Request.read(config)
    found: dict[str, Any] = {path: module for path, module in model.named_modules() if is_from_transformers(module)}
    check_request(request, alone=alone)
    balancing.check_model(model, request.section.router, alone=alone)
    if not request.leaves_stacks_alone:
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
    lora.refuse_earlier_adapters(model, [path for path, settings in planned.items() if settings.lora_experts])
    for path, settings in planned.items():
        if isinstance(module := found[path], ParallelExperts):
            module.dispatcher.settings, module.dispatcher.info = settings, None
            if module.is_patched():
                del module.forward
            module.is_dense |= request.zero3 and module.ep_size == 1
            _pack(module)
        else:
            _shard(ParallelExperts.adopt(module, settings, request))
    finish_conversion(model, request)


def check_request(request: Request, *, alone: bool = True) -> None:
    """Raise if a transformers model cannot have these settings. `alone` is as for `convert_experts`."""
    if request.zero3:
        zero3.wait_for_every_gather()  # here, since every way to load or convert a model starts with this check
        if request.section.ep_size > 1:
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


def finish_conversion(model: nn.Module, request: Request) -> None:
    """Prepare the rest of the model once its experts are sharded: padding, `generate`, LoRA, balancing and more."""
    padding.watch(model, blocks(model))
    count_whole_models()
    for path, block in blocks(model).items():
        block.dispatcher.label = f"MoE layer {path!r}"
        if block.bits:
            zero3.gather_each_dtype_apart()
        if block.dispatcher.settings.lora_experts:
            lora.adapt_experts_too()
    for module in model.modules():
        layers = blocks(module).values() if isinstance(module, PreTrainedModel) else ()
        if any(block.ep_size > 1 or block.is_dense for block in layers):
            sync_forward_passes(module)
        if any(block.ep_size > 1 for block in layers):
            _initialise_whole_stacks(module)
            lora.shard_after_loading(module)
    lora.adopt_wrappers(model)
    for weight in shards.sharded_weights(model).values():
        tag_weights([weight.parameter], weight.shard.group_name)
    balancing.apply_rules(model, request.section.router)


def _shard(block: ParallelExperts) -> None:
    was_partitioned = zero3.is_partitioned(block)  # as under zero.Init
    shards.cut_to_shards(block, even_if_whole=bool(block.dispatcher.settings.expert_bits))
    _pack(block)
    if was_partitioned and not hasattr(block.down_proj, "ds_id"):
        place_for_zero3(block)
        block.down_proj.convert_to_zero_parameters(param_list=list(block.parameters()))


def place_for_zero3(block: ParallelExperts) -> None:
    if block.ep_size > 1:
        block.join()
        zero3.place(block, block)


def _pack(block: ParallelExperts) -> None:
    if (bits := block.dispatcher.settings.expert_bits) and not block.bits:
        for name in compute.matrix_names(block):
            expert_bits.pack(block, name, bits)


def _settings(path: str, module: Any, section: MoEConfig) -> MoEConfig:
    shape = compute.on_meta(module.down_proj).shape
    require_divisor("ep_size", section.ep_size, shape[0], f"the {shape[0]} experts of {path!r}")
    given = {key: getattr(section, key) for key in ("ep_size", *RUNTIME_KEYS)}
    return MoEConfig.parse({**given, "num_experts": shape[0], "hidden_size": shape[1 + module.is_transposed]})


def _new_settings(path: str, block: ParallelExperts, request: Request) -> MoEConfig:
    given = request.section.given()
    if given.get("ep_size", block.ep_size) != block.ep_size:
        raise ValueError(
            f"The experts {path!r} are already sharded with ep_size {block.ep_size}, but moe_npu.ep_size is "
            f"{given['ep_size']}. Load the model with the ds_config that it is to be trained with."
        )
    if given.get("expert_bits", block.bits) != block.bits and (block.bits or zero3.is_partitioned(block)):
        state = f"packed in {block.bits} bits" if block.bits else "partitioned by ZeRO-3"
        raise ValueError(
            f"The experts {path!r} are already {state}, but moe_npu.expert_bits is {given['expert_bits']}. Load the "
            "model with the ds_config that it is to be trained with."
        )
    return MoEConfig.parse(
        block.dispatcher.settings.given() | {key: given[key] for key in RUNTIME_KEYS if key in given}
    )


def _refusal(path: str, module: nn.Module, reason: str) -> ValueError:
    return ValueError(f"The experts {path!r} ({type(module).__name__}) cannot be converted exactly: {reason}.")


def _check_forward(path: str, module: Any) -> None:
    if missing := [name for name in compute.weight_names(module) if not hasattr(module, name)]:
        raise _refusal(path, module, f"they have no {missing[0]}")
    if problem := patches.patch_problem(module):
        raise _refusal(path, module, problem)


def _check_weights(path: str, module: Any, request: Request) -> None:
    refuse, names = functools.partial(_refusal, path, module), compute.weight_names(module)
    others = [name for name, _ in (*module.named_parameters(), *module.named_buffers()) if name not in names]
    if others and not request.leaves_stacks_alone:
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


def _initialise_whole_stacks(model: Any) -> None:
    """Make the model's `_init_weights` give each expert the values that it would get unconverted.

    Any other initialisation fills the shards directly. The engine then checks that they differ between the ranks.
    """
    model._init_weights = functools.partial(_init_weights, model)
    for block in blocks(model).values():
        ownership.note_sharded(block)


def _init_weights(model: Any, module: nn.Module) -> None:
    with contextlib.ExitStack() as stack:
        for block in (module, *module.children()):  # Some models initialise the experts from the module around them.
            if isinstance(block, ParallelExperts) and block.ep_size > 1:
                for name in block.stacks():
                    stack.enter_context(_shown_whole(block, name))
        type(model)._init_weights(model, module)


@contextlib.contextmanager
def _shown_whole(block: ParallelExperts, name: str) -> Iterator[None]:
    """Inside, the block has a whole stack under this name. What is written to this rank's part of it is kept."""
    own, rows = block.get_parameter(name), slice(block.held.start, block.held.stop)
    # transformers does not initialise a loaded weight, and one that ZeRO-3 has partitioned has no values here.
    if getattr(own, LOADED, False) or not own.numel():
        yield
        return
    whole = nn.Parameter(own.new_zeros(block.num_experts, *own.shape[1:]), own.requires_grad)
    whole.data[rows] = own.data
    with replaced(block._parameters, name, whole):
        yield
    with torch.no_grad():
        own.copy_(whole[rows])


def refuse_ties(model: nn.Module) -> None:
    """Raise if the model has experts, or any of their Parameters, under two names."""
    names: defaultdict[int, list[str]] = defaultdict(list)
    for name, part in (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)):
        names[id(part)].append(name)
    for experts in filter(is_from_transformers, model.modules()):
        for part in (experts, *experts.parameters()):
            if len(names[id(part)]) > 1:
                raise _tie_refusal("{!r} and {!r} are the same".format(*names[id(part)]))


def refuse_declared_ties(model: nn.Module) -> None:
    """Raise if transformers will tie experts' weights once it has read this model's files."""
    for part in reversed(list(model.modules())):  # so that the error names the model that declares the tie
        if tied := getattr(part, "all_tied_weights_keys", None):
            experts = {path for path, module in part.named_modules() if is_from_transformers(module)}
            for name in itertools.chain(*tied.items()):
                if name.rpartition(".")[0] in experts:
                    raise _tie_refusal(f"{type(part).__name__} ties {name!r} to another weight")


def _tie_refusal(tie: str) -> ValueError:
    return ValueError(
        f"{tie}, but experts that are shared or tied cannot be spread over the ranks. Give each layer its own, or keep "
        'them whole and run our kernels on them: experts_implementation="ds_moe_npu", or ZeRO-3 with ep_size 1.'
    )


def explain_experts(model: nn.Module, experts: Any) -> str:
    """What `ds_moe_npu.explain` says of this experts module, converted or not."""
    if isinstance(experts, ParallelExperts):
        return experts.explain(lora.pending_deltas_on_meta(model, experts))
    if patches.has_own_forward(experts):
        return "not on ds_moe_npu: the experts' forward has been replaced. If the patch changes no result, convert."
    implementation = TRANSFORMERS.get("_experts_implementation", experts.config)
    if implementation != compute.IMPLEMENTATION:
        return (
            f"not on ds_moe_npu: experts_implementation is {implementation!r}. Call ds_moe_npu.convert, or load the "
            f'model with ds_moe_npu.hf.from_pretrained or with experts_implementation="{compute.IMPLEMENTATION}".'
        )
    dispatcher = Dispatcher.over(None, type(experts).__name__)
    return compute.explain(dispatcher, compute.LocalWeights(experts, compute.stacked_weights(experts)))
