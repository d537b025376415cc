"""Reading a model's config with transformers' own class, in place of remote code that keeps its experts in a list.

Only code that already needs transformers imports this. Tools read a config before they choose their devices, so it
imports nothing of DeepSpeed.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from ds_moe_npu.utils.log import inform_once

# Types that are published with remote code alone, and that transformers has under another name.
_SAME_AS = {"kimi_k2": "deepseek_v3"}
# The Auto classes for these heads may give a class that ends in ForConditionalGeneration.
_GENERATING = ("CausalLM", "ImageTextToText", "Vision2Seq")


def own_type(stored: Mapping[str, Any]) -> str:
    """The `model_type` under which transformers knows the model with this `config.json`."""
    return _SAME_AS.get(name := stored.get("model_type", ""), name)


def named_class(architectures: Sequence[str] | None) -> Any:
    """The class that a config's `architectures` names, if transformers has it."""
    return getattr(transformers, next(iter(architectures or ()), ""), None)


def own_config(path: Any, read: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    """What `read`, by default `AutoConfig.from_pretrained`, gives without remote code."""
    stored, unused = PreTrainedConfig.get_config_dict(path, **kwargs)
    if stored.get("model_type") not in _SAME_AS:
        return (read or AutoConfig.from_pretrained)(path, **kwargs, trust_remote_code=False)
    name = own_type(stored)
    return CONFIG_MAPPING[name].from_dict(stored | {"model_type": name}, **unused | {"name_or_path": path})


def forget_quantisation(config: PreTrainedConfig) -> None:
    for each in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        getattr(each, "__dict__", {}).pop("quantization_config", None)


def read_config(stock: Callable[..., Any], cls: type, /, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
    """`AutoConfig.from_pretrained`, as if the folder had no code for an MoE model that transformers has too.

    All Auto classes find remote code by the config's `auto_map`, so this one wrapper is enough for them.
    """
    path, others = pretrained_model_name_or_path, {key: kwargs[key] for key in kwargs.keys() - {"trust_remote_code"}}
    stored, _ = PreTrainedConfig.get_config_dict(path, **others)
    auto_map = stored.get("auto_map") or {}
    heads = {_head(name) for name in _modeling_names(stored)} if auto_map and is_moe_type(stored) else set()
    # Tokenizers, processors and heads that transformers lacks keep their remote code.
    for_models = (name for name in auto_map if name.startswith(("AutoConfig", "AutoModel")))
    replaced = {name for name in for_models if _head(name) in (*heads, *_GENERATING)}
    if not replaced or _head(next(iter(stored.get("architectures") or ()), "")) not in heads:
        return stock(cls, path, **kwargs)
    kept = {name: code for name, code in auto_map.items() if name not in replaced}
    inform_once(f"{path} has remote code, but we take transformers' own {own_type(stored)}, whose experts convert")
    result = own_config(path, functools.partial(stock, cls), **others)
    config = result[0] if isinstance(result, tuple) else result
    if kept:
        config.auto_map = kept
    else:
        del config.auto_map
    return result


def is_moe_type(stored: Mapping[str, Any]) -> bool:
    """Whether transformers has this config's type of model, with its experts interface."""
    names = *_modeling_names(stored), *_modeling_names(stored.get("text_config") or {})
    return "use_experts_implementation" in names


def _head(class_name: str) -> str:
    return class_name.partition("For")[2]


def _modeling_names(stored: Mapping[str, Any]) -> list[str]:
    """The names in transformers' module for this config's type of model. Empty if there is none."""
    if (model_type := own_type(stored)) not in CONFIG_MAPPING:
        return []
    home = CONFIG_MAPPING[model_type].__module__.replace(".configuration_", ".modeling_")
    exists = home.startswith("transformers.") and importlib.util.find_spec(home)
    return dir(importlib.import_module(home)) if exists else []
