"""Loading a model of which this rank reads only its own experts."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ds_moe_npu.config import ConfigLike
from ds_moe_npu.experts.hf_interface import has_interface, is_from_transformers
from ds_moe_npu.huggingface.block import ParallelExperts, blocks
from ds_moe_npu.huggingface.convert import check_request, convert_experts, empty_block, finish
from ds_moe_npu.huggingface.layout import ExpertReader
from ds_moe_npu.huggingface.request import Request
from ds_moe_npu.huggingface.ties import refuse_declared_ties, refuse_ties
from ds_moe_npu.private import TRANSFORMERS

_HUB_ARGUMENTS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_REFUSED = ("distributed_config", "gguf_file", "output_loading_info", "quantization_config", "state_dict", "tp_plan")


def from_pretrained(path: str | os.PathLike[str], config: ConfigLike, **kwargs: Any) -> Any:
    """A causal language model, converted. Each rank reads only its own experts, and needs no other rank to do so.

    Args:
        path: a folder with safetensors files, or a model's name on the Hugging Face Hub.
        config: the ds_config, as anything that `MoEConfig.load` takes.
        kwargs: for `AutoModelForCausalLM.from_pretrained`, such as `dtype`.
    """
    request = Request.read(config)
    check_request(request)
    if refused := [key for key in _REFUSED if kwargs.get(key)]:
        raise ValueError(f"hf.from_pretrained does not take {refused[0]}. Load with transformers, then call convert.")
    replacements: dict[nn.Module, ParallelExperts] = {}

    def leave_experts_out(parent: nn.Module, name: str, child: nn.Module | None) -> Any:
        if child is None or request.zero3:
            return None
        if has_interface(child) and child not in replacements:
            replacements[child] = empty_block(f"{type(parent).__name__}.{name}", child, request)
        if isinstance(parent, PreTrainedModel):
            _prepare_for_blocks(parent, name, replacements.get(child, child))
        return replacements.get(child)

    # transformers builds the model on the meta device, and reads only the weights for which it then has a Parameter.
    with register_module_module_registration_hook(leave_experts_out):
        model = AutoModelForCausalLM.from_pretrained(path, **kwargs)
    if not any(map(is_from_transformers, model.modules())):
        raise ValueError(f"{type(model).__name__} has no experts that use transformers' experts interface to convert.")
    if request.zero3:
        convert_experts(model, config, alone=True)
        return model
    if TRANSFORMERS.get("_hf_peft_config_loaded", model):
        raise ValueError(f"{path} holds an adapter. Load its base model, then call peft.PeftModel.from_pretrained.")
    refuse_ties(model)
    reader = ExpertReader(model, _weight_files(path, kwargs), _stacks(model), kwargs.get("key_mapping"))
    for at, block in blocks(model).items():
        _fill(model, at, block, reader)
    finish(model)
    return model


def _stacks(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """A meta tensor for each stacked weight that the module's blocks stand for, by its name."""
    found = ((at, part) for at, part in module.named_modules(prefix=prefix) if isinstance(part, ParallelExperts))
    return {name: stack for at, block in found for name, stack in block.form.named_parameters(at)}


def _prepare_for_blocks(model: PreTrainedModel, name: str, child: nn.Module) -> None:
    """Refuse what they cannot hold, and keep them out of transformers' report on weights that it has not used."""
    if getattr(model.config, "quantization_config", None):
        raise ValueError(f"{model.config.name_or_path} is quantized. Save it dequantized first, and load that.")
    stacks = _stacks(child, name)
    refuse_declared_ties(model, stacks)
    paths = (re.escape(stack.rpartition(".")[0] + ".") for stack in stacks)
    ignored = TRANSFORMERS.get("_keys_to_ignore_on_load_unexpected", model)
    model._keys_to_ignore_on_load_unexpected = {*(ignored or ()), *paths}


def _fill(model: PreTrainedModel, at: str, block: ParallelExperts, reader: ExpertReader) -> None:
    device = next(model.get_submodule(at.rpartition(".")[0]).parameters(), model).device
    if device.type == "meta":
        raise ValueError(f"device_map offloads the layer of {at!r}, which converted experts do not support.")
    block.fill(lambda name, number: reader.read(f"{at}.{name}", number).to(device), loaded=lambda _: True)


def _weight_files(path: str | os.PathLike[str], kwargs: dict[str, Any]) -> list[str]:
    """The files that transformers has just read from."""
    hub = {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}

    def find(name: str) -> Any:
        if variant := kwargs.get("variant"):
            stem, _, suffix = name.rpartition(".")
            name = f"{stem}.{variant}.{suffix}"
        with contextlib.suppress(OSError):
            return cached_file(path, name, **hub)

    if single := find(SAFE_WEIGHTS_NAME):
        return [single]
    if not (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        raise ValueError(f"{path} has no safetensors files. Open it with transformers and save it again first.")
    names = set(json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values())
    return [str(Path(index).with_name(name)) for name in sorted(names)]
