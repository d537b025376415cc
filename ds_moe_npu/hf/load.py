"""Loading a model of which this rank reads only its own experts."""

import contextlib
import contextvars
import copy
import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import deepspeed
import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.integrations import deepspeed_config, is_deepspeed_zero3_enabled
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ds_moe_npu.config import ConfigLike
from ds_moe_npu.engine import ownership
from ds_moe_npu.experts.module import is_from_transformers
from ds_moe_npu.hf import balancing, convert, expert_bits
from ds_moe_npu.hf.block import ParallelExperts, Request, blocks
from ds_moe_npu.hf.compute import matrix_names, on_meta, weight_names
from ds_moe_npu.hf.layout import ExpertReader
from ds_moe_npu.hf.stored import Quantisation, Stored, open_files, refuse_unnamed_fp8
from ds_moe_npu.kernels.packed import Packed
from ds_moe_npu.utils.log import inform_once, warn_once
from ds_moe_npu.utils.model_configs import forget_quantisation, named_class, own_type
from ds_moe_npu.utils.patching import calling_class, replaced
from ds_moe_npu.utils.private import TRANSFORMERS

_HUB_ARGUMENTS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_REFUSED = ("distributed_config", "gguf_file", "state_dict", "tp_plan")
_loading = contextvars.ContextVar("loading", default=False)


def from_pretrained(path: str | os.PathLike[str], config: ConfigLike, *, model_class: Any = None, **kwargs: Any) -> Any:
    """A model, converted. Each rank reads only its own experts. Only under ZeRO-3 must all ranks call this.

    Args:
        path: a folder that transformers opens, or a model's name on the Hugging Face Hub. One in FP8, MXFP4 or
            compressed-tensors' int4 is dequantised as it is read.
        config: the ds_config, as anything that `MoEConfig.load` takes.
        model_class: a model's class or an Auto class. By default `AutoModelForCausalLM` if that takes the model, and
            otherwise the class that the folder names.
        kwargs: for that class's `from_pretrained`, such as `dtype`.
    """
    convert.check_request(Request.read(config))
    own = None  # the class that the folder names, if transformers has it
    if model_class is None:
        stored, _ = PreTrainedConfig.get_config_dict(path, **{k: kwargs[k] for k in _HUB_ARGUMENTS if k in kwargs})
        model_class = own = named_class(stored.get("architectures"))
        if own is not None and own_type(stored) != stored.get("model_type"):
            kwargs["model_type"] = own_type(stored)
        elif own is None or stored.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "auto_map" in stored:
            model_class = AutoModelForCausalLM
    result = load(functools.partial(model_class.from_pretrained, path, **kwargs), config)
    model = result[0] if isinstance(result, tuple) else result
    if not any(map(is_from_transformers, model.modules())):
        raise ValueError(f"{type(model).__name__} has no experts that use transformers' experts interface to convert.")
    if own and not any(isinstance(part, own) for part in model.modules()):
        warn_once(
            f"{path} holds a {own.__name__}, but is loaded as a {type(model).__name__}. What only the former has, such "
            f"as a vision tower or a head, is left out. Pass model_class={own.__name__} to keep and save it."
        )
    return result


def load(stock: functools.partial[Any], config: ConfigLike, *, under_run: bool = False) -> Any:
    """The result of `stock`, a call of transformers' `from_pretrained`, with its experts converted if it has any.

    Args:
        under_run: the user has only a tool's options, so errors advise no call.
    """
    if _loading.get():  # Under `hf.enable`, `hf.from_pretrained` gets here twice. Its own config wins.
        return stock()
    loader = _Loader(config, stock.keywords, under_run)
    try:
        with loader.watching():
            result = stock()
    except _StartAgain:
        result = None
    if result is None:
        # Load as if there were no ZeRO-3, and partition afterwards. ZeRO's dtype wins, as in plain transformers.
        loader.zero_init = deepspeed.zero.Init(config_dict_or_path=deepspeed_config())
        TRANSFORMERS.get("_hf_deepspeed_config_weak_ref")
        with loader.watching(), replaced(transformers.integrations.deepspeed, "_hf_deepspeed_config_weak_ref", None):
            result = stock(dtype=loader.zero_init.dtype)
    loader.complete(result[0] if isinstance(result, tuple) else result)
    return result


class _StartAgain(Exception):
    """Stops a load under ZeRO-3 when the first experts are built, since transformers would read them all."""


class _Loader:
    """Converts the experts during one call of transformers' `from_pretrained`.

    transformers finds the files, builds the model on the meta device, and reads the weights for which the model then
    has a Parameter. We take the experts' Parameters away before that, and afterwards read this rank's from those files.
    """

    def __init__(self, config: ConfigLike, kwargs: Mapping[str, Any], under_run: bool) -> None:
        self.zero_init: Any = None  # the `zero.Init` under which transformers would have built the model
        self._config, self._kwargs, self._under_run = config, kwargs, under_run
        self._has_seen_experts = self._is_quantised = False
        self._quantisation: Quantisation | None = None
        self._reader: ExpertReader | None = None

    @functools.cached_property
    def _request(self) -> Request:
        """The checked settings. Only a model with experts asks for them, so no other model is refused."""
        convert.check_request(request := Request.read(self._config))
        if refused := [key for key in _REFUSED if self._kwargs.get(key)]:
            by_call = "Leave it out; or load without hf.from_pretrained or hf.enable, and then call convert"
            cure = "Turn off the tool's option that sets it" if self._under_run else by_call
            raise ValueError(f"Experts cannot be sharded while loading with {refused[0]}. {cure}.")
        if (wanted := self._kwargs.get("quantization_config")) and not _as_dict(wanted).get("dequantize"):
            raise ValueError(
                "transformers' quantisers, which quantization_config asks for, cannot hold sharded experts. "
                f"{'Turn off the option of the tool that sets it' if self._under_run else 'Leave it out'}. "
                "For QLoRA, set moe_npu.expert_bits to 8 or 4 instead."
            )
        if is_deepspeed_zero3_enabled() and not request.zero3:
            raise ValueError("Trainer's ds_config has ZeRO-3, but ds_moe_npu's has not. Give both the same one.")
        return request

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Inside, once an experts module has been built, `_read_dense` reads the weights in place of transformers."""

        def notice(_parent: nn.Module, _name: str, child: nn.Module | None) -> None:
            if child is None or not is_from_transformers(child):
                return
            if self._request.leaves_stacks_alone and not self._is_quantised:
                return
            if is_deepspeed_zero3_enabled():
                raise _StartAgain
            if not self._has_seen_experts:
                self._has_seen_experts, read = True, TRANSFORMERS.get("_load_pretrained_model")
                install = functools.partial(TRANSFORMERS.set, "_load_pretrained_model", PreTrainedModel)
                install(staticmethod(functools.partial(self._read_dense, read)))
                stack.callback(install, staticmethod(read))

        choose = functools.partial(self._choose_quantizer, TRANSFORMERS.get("get_hf_quantizer"))
        with contextlib.ExitStack() as stack, register_module_module_registration_hook(notice):
            stack.callback(_loading.reset, _loading.set(True))
            stack.enter_context(replaced(transformers.modeling_utils, "get_hf_quantizer", choose))
            yield

    def _choose_quantizer(self, choose: Any, config: Any, wanted: Any, *args: Any, **kwargs: Any) -> Any:
        """Call `choose`, by which transformers finds its quantiser. A model with experts is made to look unquantised.

        transformers' own dequantising would need all experts at once.
        """
        stored = [getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
        self._is_quantised = any(stored)
        if not (self._is_quantised or wanted) or not _has_experts(config):
            return choose(config, wanted, *args, **kwargs)
        folder, config = config.name_or_path or "The model", copy.deepcopy(config)
        if self._is_quantised:
            self._quantisation = Quantisation(_as_dict(stored[0] or stored[1]), folder)
            inform_once(f"{folder} is quantised, and is dequantised as it is read")
            config.dtype = config.dtype or torch.bfloat16  # transformers might take that of the scales
        forget_quantisation(config)
        return choose(config, None, *args, **kwargs)

    def _read_dense(
        self, read: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **more: Any
    ) -> Any:
        """Call `read`, by which transformers fills a model from its files, with the experts left out."""
        if blocks(model):  # the second call, which reads an adapter
            cure = (
                "give this one to the tool's adapter option"
                if self._under_run
                else "call peft.PeftModel.from_pretrained"
            )
            raise ValueError(f"This folder holds an adapter for {model.name_or_path}. Load that model, then {cure}.")
        tensors = open_files(checkpoint_files, load_config.weights_only)
        if self._quantisation is not None:
            state_dict = tensors = self._quantisation.dequantised(tensors)
        else:
            refuse_unnamed_fp8(tensors, model.name_or_path)
        self._set_dtypes(model, load_config.dtype_plan)
        self._leave_experts_out(model, tensors, load_config)
        dtypes = {name: weight.dtype for name, weight in model.named_parameters()}
        result = read(model, state_dict, checkpoint_files, load_config, **more)
        for name, dtype in dtypes.items():  # transformers may have kept weights in fp32 that ZeRO-3 cannot
            weight = model.get_parameter(name)
            weight.data = weight.data.to(dtype)
        return result

    def _set_dtypes(self, model: nn.Module, dtype_plan: Mapping[str, torch.dtype]) -> None:
        """Give each Parameter of a model on the meta device its final dtype, so that no value is rounded twice."""
        for name, weight in model.named_parameters():
            if self.zero_init is None:
                planned = (dtype for glob, dtype in dtype_plan.items() if re.search(glob.replace("*", ".*"), name))
                weight.data = weight.data.to(next(planned, weight.dtype))
            elif weight.is_floating_point():
                weight.data = weight.data.to(self.zero_init.dtype)
        if hasattr(self.zero_init, "_keep_in_fp32"):  # Older releases of DeepSpeed keep no Parameter in fp32.
            self.zero_init._keep_in_fp32(model)

    def _leave_experts_out(self, model: Any, tensors: Mapping[str, Stored], load_config: Any) -> None:
        """Convert the experts, and turn their Parameters into plain meta tensors, which transformers does not load."""
        convert.refuse_ties(model)
        convert.refuse_declared_ties(model)
        for path, module in model.named_modules():
            if is_from_transformers(module):
                ParallelExperts.adopt(module, convert.checked_settings(path, module, self._request), self._request)
        balancing.check_model(model, self._request.section.router, alone=True)
        self._reader = ExpertReader(model, tensors, load_config)
        for block in blocks(model).values():
            for name in [name for name in block._parameters if name in weight_names(block)]:
                stack = block.__dict__[name] = on_meta(block.get_parameter(name))
                setattr(stack, convert.LOADED, True)
                del block._parameters[name]
        # transformers would report their tensors in the files as unused.
        ignored = TRANSFORMERS.get("_keys_to_ignore_on_load_unexpected", model)
        kind = set if isinstance(ignored, set) else list  # which depends on the release
        paths = (re.escape(f"{path}.") for path in blocks(model))
        model._keys_to_ignore_on_load_unexpected = kind([*(ignored or ()), *paths])

    def complete(self, model: nn.Module) -> None:
        """Read this rank's experts into the loaded model. Under ZeRO-3, also partition it, which is a collective."""
        if self._reader is not None:
            # Allocate all shards before reading any. Mixed with the reader's temporaries, they would fragment the heap.
            for path, block in blocks(model).items():
                _allocate(block, _device_of(model, path))
            for path, block in blocks(model).items():
                _read(block, path, self._reader)
                if block.ep_size > 1:
                    ownership.note_sharded(block)  # while that needs no gathering
                if self.zero_init is not None:  # at once, so that a rank holds only one layer's experts whole
                    convert.place_for_zero3(block)
                    deepspeed.zero.Init(block, config_dict_or_path=deepspeed_config())
            convert.finish_conversion(model, self._request)
        elif any(map(is_from_transformers, model.modules())):  # transformers has loaded them whole
            convert.convert_experts(model, self._config, alone=True)
        if self.zero_init is not None:
            deepspeed.zero.Init(model, config_dict_or_path=deepspeed_config())
            # That moves only the Parameters to the device, and the engine moves nothing of a partitioned model.
            for module in model.modules():
                for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                    setattr(module, name, buffer.to(self.zero_init.local_device))


def _as_dict(settings: Any) -> Mapping[str, Any]:
    """A `quantization_config` as a dict. Some classes leave `dequantize` out of `to_dict`."""
    return settings if isinstance(settings, Mapping) else settings.to_dict() | vars(settings)


def _has_experts(config: PreTrainedConfig) -> bool:
    """Whether the model that is being loaded has experts. Some families have dense members too, so this builds it."""
    model_class: Any = calling_class(PreTrainedModel)
    with torch.device("meta"):
        return any(map(is_from_transformers, model_class(copy.deepcopy(config)).modules()))


def _device_of(model: Any, path: str) -> torch.device:
    """The device of the layer around the experts at `path`."""
    device = next(model.get_submodule(path.rpartition(".")[0]).parameters(), model).device
    if device.type == "meta":
        raise ValueError(f"device_map offloads the layer of {path!r}, which converted experts do not support.")
    return device


def _allocate(block: ParallelExperts, device: torch.device) -> None:
    """Give a block Parameters for this rank's shards, in place of the whole stacks on the meta device."""
    bits = block.dispatcher.settings.expert_bits
    stacks = {
        name: block.__dict__.pop(name)[: len(block.held)] for name in list(vars(block)) if name in weight_names(block)
    }
    packed = matrix_names(block) if bits else ()
    for name, stack in stacks.items():
        block.register_parameter(
            name, nn.Parameter(stack.new_empty(0 if name in packed else stack.shape, device=device))
        )
        setattr(block.get_parameter(name), convert.LOADED, True)
    for name in packed:
        expert_bits.install(block, name, Packed.empty(expert_bits.oriented(block, stacks[name]), bits, device))


def _read(block: ParallelExperts, path: str, reader: ExpertReader) -> None:
    for name, stack in block.stacks().items():
        packed = expert_bits.packed_matrix(block, name)
        for index, number in enumerate(block.held):
            weight = reader.read(f"{path}.{name}", number)
            if packed:
                packed.store(index, expert_bits.oriented(block, weight))
            else:
                stack.detach()[index] = weight
