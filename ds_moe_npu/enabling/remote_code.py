"""Taking transformers' own class for an MoE model whose folder has remote code, which keeps its experts in a list.

The Auto classes find remote code by the config's `auto_map`. So one wrapper, around `AutoConfig`, is enough for all.
Tools read a config before they choose their devices, so this imports nothing of DeepSpeed.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from ds_moe_npu.utils.log import inform_once
from ds_moe_npu.utils.model_configs import own_config, own_type

_GENERATING = (
    "CausalLM",
    "ImageTextToText",
    "Vision2Seq",
)  # These Auto classes may give a ...ForConditionalGeneration.


def read_config(stock: Callable[..., Any], cls: type, /, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
    """`AutoConfig.from_pretrained`, as if the folder had no code for a model that transformers has too."""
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
    return (
        dir(importlib.import_module(home))
        if home.startswith("transformers.") and importlib.util.find_spec(home)
        else []
    )
