"""Loading a model of which this rank reads only its own experts."""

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
from ds_moe_npu.conversion import convert, has_interface
from ds_moe_npu.huggingface.block import ParallelExperts, blocks
from ds_moe_npu.huggingface.convert import check_request, empty_block, finish
from ds_moe_npu.huggingface.layout import Reader
from ds_moe_npu.huggingface.request import Request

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
    if request.zero3:
        return convert(AutoModelForCausalLM.from_pretrained(path, **kwargs), config)

    def leave_experts_out(parent: nn.Module, name: str, child: nn.Module) -> Any:
        if isinstance(parent, PreTrainedModel) and child is not None:
            _expect_unread_keys(parent, name, child)
        return (
            empty_block(f"{type(parent).__name__}.{name}", child, request)
            if child is not None and has_interface(child)
            else None
        )

    # transformers builds the model on the meta device, and reads only the weights for which it then finds a place.
    with register_module_module_registration_hook(leave_experts_out):
        model = AutoModelForCausalLM.from_pretrained(path, **kwargs)
    found = blocks(model)
    if not found:
        raise ValueError(f"{type(model).__name__} has no experts that use transformers' experts interface to convert.")
    if model._hf_peft_config_loaded:
        raise ValueError(f"{path} holds an adapter. Load its base model, then call peft.PeftModel.from_pretrained.")
    stacks = {f"{at}.{name}": stack for at, block in found.items() for name, stack in block.form.named_parameters()}
    reader = Reader(model, _weight_files(path, kwargs), stacks, kwargs.get("key_mapping"))
    for at, block in found.items():
        _fill(model, at, block, reader)
    finish(model)
    return model


def _expect_unread_keys(model: PreTrainedModel, name: str, child: nn.Module) -> None:
    """Keep the experts out of transformers' report on weights that it has not used."""
    if getattr(model.config, "quantization_config", None):
        raise ValueError(f"{model.config.name_or_path} is quantized. Save it dequantized first, and load that.")
    paths = (re.escape(f"{name}.{path}".rstrip(".") + ".") for path in blocks(child))
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *paths}


def _fill(model: PreTrainedModel, at: str, block: ParallelExperts, reader: Reader) -> None:
    device = next(model.get_submodule(at.rpartition(".")[0]).parameters(), model).device
    if device.type == "meta":
        raise ValueError(f"device_map offloads the layer of {at!r}, which converted experts do not support.")

    def read(name: str, number: int) -> Tensor:
        return reader.read(f"{at}.{name}", number).to(device)

    block.fill(read)


def _weight_files(path: str | os.PathLike[str], kwargs: dict[str, Any]) -> list[str]:
    """The files that transformers has just read from."""
    hub = {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}

    def find(name: str) -> Any:
        if variant := kwargs.get("variant"):
            stem, _, suffix = name.rpartition(".")
            name = f"{stem}.{variant}.{suffix}"
        return cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub)

    if single := find(SAFE_WEIGHTS_NAME):
        return [single]
    if not (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        raise ValueError(f"{path} has no safetensors files. Open it with transformers and save it again first.")
    names = set(json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values())
    return [str(Path(index).with_name(name)) for name in sorted(names)]
