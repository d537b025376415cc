"""`moe_npu.lora_experts`: adding the experts' projections to the targets of every new LoRA."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import wrapt
from torch import nn

from ds_moe_npu.hf.block import blocks
from ds_moe_npu.hf.compute import matrix_names
from ds_moe_npu.hf.lora import is_loading_adapter, plain_path

_NOT_ON_PARAMETERS = ("lora_dropout", "lora_bias", "use_dora")  # PEFT has none of them for a stacked weight


@functools.cache
def adapt_experts_too() -> None:
    """From now on, PEFT's LoRA also targets the layers that have the key."""

    def wrap(module: Any) -> None:
        wrapt.wrap_function_wrapper(module, "LoraModel.inject_adapter", _inject)

    wrapt.register_post_import_hook(wrap, "peft.tuners.lora")


def _inject(inject: Callable[..., None], tuner: Any, args: Any, kwargs: Any) -> None:
    """Add the targets to a copy of the adapter's config. PEFT saves that, so the adapter opens without us."""
    given = dict(zip(("model", "adapter_name"), args, strict=False)) | kwargs
    targets = {
        f"{plain_path(path).rpartition('.')[2]}.{name}"
        for path, block in blocks(given["model"]).items()
        if block.dispatcher.settings.lora_experts
        for name in matrix_names(block)
    }
    if targets and not is_loading_adapter():
        config = tuner.peft_config[given["adapter_name"]] = copy.deepcopy(tuner.peft_config[given["adapter_name"]])
        for key in _NOT_ON_PARAMETERS:
            if value := getattr(config, key):
                raise ValueError(
                    f"moe_npu.lora_experts is true, but PEFT cannot adapt experts while {key} is {value}. Set {key} "
                    f"to {type(value)()}."
                )
        config.target_parameters = sorted(targets.union(config.target_parameters or ()))
    inject(*args, **kwargs)


def refuse_earlier_adapters(model: nn.Module, paths: list[str]) -> None:
    """Raise if a LoRA is trained, but not on the experts at `paths`."""
    trained = [plain_path(name) for name, each in model.named_parameters() if each.requires_grad and ".lora_A." in name]
    for path in map(plain_path, paths):
        if trained and not any(name.startswith(f"{path}.") for name in trained):
            raise ValueError(
                f"moe_npu.lora_experts is true, but the LoRA that is trained does not adapt {path!r}. It was loaded "
                "from a file, or made before the model was converted with that key. Start a new adapter on the "
                "converted model, or remove the key."
            )
