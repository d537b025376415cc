"""Reading a model's config with transformers' own class. Only code that already needs transformers imports this."""

from collections.abc import Callable, Mapping
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

# Types that are published with remote code alone, and that transformers has under another name.
_SAME_AS = {"kimi_k2": "deepseek_v3"}


def own_type(stored: Mapping[str, Any]) -> str:
    """The `model_type` under which transformers knows the model with this `config.json`."""
    return _SAME_AS.get(name := stored.get("model_type", ""), name)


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
