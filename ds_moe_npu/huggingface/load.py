"""Loading a model of which this rank reads only its own experts."""

import contextlib
import contextvars
import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import deepspeed
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.integrations import deepspeed_config, is_deepspeed_zero3_enabled
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ds_moe_npu.config import ConfigLike
from ds_moe_npu.engine import zero3
from ds_moe_npu.experts.hf_interface import is_from_transformers
from ds_moe_npu.huggingface import balancing
from ds_moe_npu.huggingface.block import LOADED, ParallelExperts, blocks
from ds_moe_npu.huggingface.compute import outline
from ds_moe_npu.huggingface.convert import check_request, checked_settings, convert_experts, finish
from ds_moe_npu.huggingface.layout import ExpertReader
from ds_moe_npu.huggingface.request import Request
from ds_moe_npu.huggingface.ties import refuse_declared_ties, refuse_ties
from ds_moe_npu.intercept import replaced
from ds_moe_npu.log import warn_once
from ds_moe_npu.private import TRANSFORMERS

_HUB_ARGUMENTS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_REFUSED = ("distributed_config", "gguf_file", "quantization_config", "state_dict", "tp_plan")
_loading = contextvars.ContextVar("loading", default=False)


def from_pretrained(path: str | os.PathLike[str], config: ConfigLike, *, model_class: Any = None, **kwargs: Any) -> Any:
    """A model, converted. Each rank reads only its own experts. Only under ZeRO-3 must all ranks call this.

    Args:
        path: a folder with safetensors files, or a model's name on the Hugging Face Hub.
        config: the ds_config, as anything that `MoEConfig.load` takes.
        model_class: a model's class or an Auto class. By default `AutoModelForCausalLM` if that takes the model, and
            otherwise the class that the folder names.
        kwargs: for that class's `from_pretrained`, such as `dtype`.
    """
    check_request(Request.read(config))
    own = None
    if model_class is None:
        model_class, own = _classes(path, kwargs)
    result = load(lambda: model_class.from_pretrained(path, **kwargs), path, config, kwargs)
    model = result[0] if isinstance(result, tuple) else result
    if not any(map(is_from_transformers, model.modules())):
        raise ValueError(f"{type(model).__name__} has no experts that use transformers' experts interface to convert.")
    if own and not any(isinstance(part, own) for part in model.modules()):
        warn_once(
            f"{path} holds a {own.__name__}, but is loaded as a {type(model).__name__}. What only the former has, such "
            f"as a vision tower or a head, is left out. Pass model_class={own.__name__} to keep and save it."
        )
    return result


def _classes(path: str | os.PathLike[str], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """The class to load with, and the one that the folder names, if transformers has it."""
    stored, _ = PreTrainedConfig.get_config_dict(path, **_hub_arguments(kwargs))
    own = getattr(transformers, next(iter(stored.get("architectures") or ()), ""), None)
    is_causal = stored.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "auto_map" in stored
    return AutoModelForCausalLM if is_causal or own is None else own, own


def load(stock: Callable[[], Any], path: Any, config: ConfigLike, kwargs: Mapping[str, Any]) -> Any:
    """The result of `stock`, a call of transformers' `from_pretrained`, with its experts converted if it has any.

    Args:
        path: what that call reads.
        kwargs: its other arguments.
    """
    if _loading.get():  # `hf.from_pretrained` under `hf.enable`, whose own config counts
        return stock()
    left_out: dict[nn.Module, list[str]] = {}  # for each block, the names of its stacks

    @functools.cache
    def request() -> Request:
        """Checked once there are experts, so that no other model is refused."""
        check_request(asked := Request.read(config))
        if refused := [key for key in _REFUSED if kwargs.get(key)]:
            raise ValueError(
                f"Experts cannot be sharded while loading with {refused[0]}. Leave it out; or load without "
                "hf.from_pretrained or hf.enable, and then call convert."
            )
        if is_deepspeed_zero3_enabled() and not asked.zero3:
            raise ValueError("Trainer's ds_config has ZeRO-3, but ds_moe_npu's has not. Give both the same one.")
        return asked

    def leave_experts_out(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is None:
            return
        if is_from_transformers(child) and child not in left_out and not request().experts_are_dense:
            if is_deepspeed_zero3_enabled():
                raise _StartAgain
            settings = checked_settings(f"{type(parent).__name__}.{name}", child, request())
            left_out[child] = _hide_stacks(ParallelExperts.adopt(child, settings, request()))
        if left_out and isinstance(parent, PreTrainedModel):
            _prepare_for_blocks(parent, name, child)

    # transformers builds the model on the meta device, and reads only the weights for which it then has a Parameter.
    token, partitions = _loading.set(True), False
    try:
        with register_module_module_registration_hook(leave_experts_out):
            try:
                result = stock()
            except _StartAgain:
                partitions = True
            if partitions:
                TRANSFORMERS.get("_hf_deepspeed_config_weak_ref")
                with replaced(transformers.integrations.deepspeed, "_hf_deepspeed_config_weak_ref", None):
                    result = stock()
    finally:
        _loading.reset(token)
    model = result[0] if isinstance(result, tuple) else result
    for module in model.modules():
        vars(module).pop("post_init", None)  # if it has not been called
    if blocks(model):
        balancing.check_model(model, request().section.router, alone=True)
        _read_experts(model, left_out, path, kwargs)
        finish(model, request())
        if partitions:
            _partition(model)
    elif any(map(is_from_transformers, model.modules())):  # transformers has loaded them as dense weights
        convert_experts(model, config, alone=True)
    return result


class _StartAgain(Exception):
    """Under ZeRO-3, transformers would read all experts on every rank. Only by now is the model known to have any."""


def _partition(model: nn.Module) -> None:
    """Leave the model as transformers would have under ZeRO-3. A collective."""
    for block in blocks(model).values():
        block.join()
        zero3.place(block, block)
    dtype = deepspeed.zero.Init(config_dict_or_path=deepspeed_config()).dtype
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)  # The engine casts nothing that is partitioned.
    deepspeed.zero.Init(model, config_dict_or_path=deepspeed_config())


def _hide_stacks(block: ParallelExperts) -> list[str]:
    """Turn the Parameters into plain meta tensors, which transformers neither loads nor moves. Returns their names."""
    names = list(block._parameters)
    for name in names:
        stack = block.__dict__[name] = outline(block.get_parameter(name))
        setattr(stack, LOADED, True)
        del block._parameters[name]
    return names


def _read_experts(
    model: PreTrainedModel, left_out: Mapping[nn.Module, list[str]], path: Any, kwargs: Mapping[str, Any]
) -> None:
    if TRANSFORMERS.get("_hf_peft_config_loaded", model):
        raise ValueError(f"{path} holds an adapter. Load its base model, then call peft.PeftModel.from_pretrained.")
    # All the room first: between the temporaries of reading, it would leave the heap a quarter holes.
    allocated: dict[Tensor, nn.Parameter] = {}  # by outline, so that a tie is still there to be refused
    for at, block in blocks(model).items():
        device = next(model.get_submodule(at.rpartition(".")[0]).parameters(), model).device
        if device.type == "meta":
            raise ValueError(f"device_map offloads the layer of {at!r}, which converted experts do not support.")
        for name in left_out[block]:
            if (whole := block.__dict__.pop(name)) not in allocated:
                allocated[whole] = nn.Parameter(whole.new_empty(len(block.held), *whole.shape[1:], device=device))
                setattr(allocated[whole], LOADED, True)
            block.register_parameter(name, allocated[whole])
    refuse_ties(model)
    reader = ExpertReader(model, _weight_files(path, kwargs), _stacks(model), kwargs.get("key_mapping"))
    for at, block in blocks(model).items():
        for name, stack in block.stacks().items():
            for number, weight in zip(block.held, stack.detach(), strict=True):
                weight.copy_(reader.read(f"{at}.{name}", number))


def _stacks(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """A meta tensor for each whole stacked weight of the module's blocks, by its name."""
    found = ((at, part) for at, part in module.named_modules(prefix=prefix) if isinstance(part, ParallelExperts))
    return {f"{at}.{name}": stack for at, block in found for name, stack in block.outlines().items()}


def _prepare_for_blocks(model: PreTrainedModel, name: str, child: nn.Module) -> None:
    """Refuse what they cannot hold, and keep them out of transformers' report on weights that it has not used."""
    if getattr(model.config, "quantization_config", None):
        raise ValueError(f"{model.config.name_or_path} is quantized. Save it dequantized first, and load that.")
    stacks = _stacks(child, name)
    refuse_declared_ties(model, stacks)
    _ignore_when_unused(model, stacks)
    vars(model)["post_init"] = functools.partial(_post_init, model)


def _post_init(model: PreTrainedModel) -> None:
    """The last step of a model's `__init__`. Some, like Gemma 4, have replaced their list of ignored keys by then."""
    del model.post_init
    _ignore_when_unused(model, _stacks(model))
    model.post_init()


def _ignore_when_unused(model: PreTrainedModel, stacks: Iterable[str]) -> None:
    paths = (re.escape(stack.rpartition(".")[0] + ".") for stack in stacks)
    ignored = TRANSFORMERS.get("_keys_to_ignore_on_load_unexpected", model)
    kind = set if isinstance(ignored, set) else list  # Later releases make a set of it once the model is built.
    model._keys_to_ignore_on_load_unexpected = kind([*(ignored or ()), *paths])


def _hub_arguments(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}


def _weight_files(path: str | os.PathLike[str], kwargs: Mapping[str, Any]) -> list[str]:
    """The files that transformers has just read from."""

    def find(name: str) -> Any:
        if variant := kwargs.get("variant"):
            stem, _, suffix = name.rpartition(".")
            name = f"{stem}.{variant}.{suffix}"
        with contextlib.suppress(OSError):
            return cached_file(path, name, **_hub_arguments(kwargs))

    if single := find(SAFE_WEIGHTS_NAME):
        return [single]
    if not (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        raise ValueError(f"{path} has no safetensors files. Open it with transformers and save it again first.")
    names = set(json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values())
    return [str(Path(index).with_name(name)) for name in sorted(names)]
