"""`moe_npu.lora_experts`: adding the experts' projections to the targets of every new LoRA."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import wrapt
from torch import nn

from ds_moe_npu.hf.block import blocks
from ds_moe_npu.hf.compute import matrix_names
from ds_moe_npu.hf.lora import is_loading_adapter, plain_path

_NOT_ON_PARAMETERS = ("lora_dropout", "lora_bias", "use_dora")  # PEFT has none of them for a stacked weight
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")  # the other values of init_lora_weights need a linear layer


@functools.cache
def adapt_experts_too() -> None:
    """From now on, PEFT's LoRA also targets the experts that were converted with `lora_experts`."""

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
        for key, cure in _unsupported(config):
            raise ValueError(
                f"moe_npu.lora_experts is true, but PEFT cannot adapt experts while {key} is {getattr(config, key)}. "
                f"Set {key} to {cure}."
            )
        config.target_parameters = sorted(targets.union(config.target_parameters or ()))
    inject(*args, **kwargs)


def _unsupported(config: Any) -> Iterator[tuple[str, object]]:
    """Each setting of the adapter that PEFT cannot apply to a stacked weight, with a value that it can."""
    if config.peft_type != "LORA":
        yield "peft_type", "LORA"
    if config.init_lora_weights not in _PLAIN_STARTS:
        yield "init_lora_weights", True
    yield from ((key, type(value)()) for key in _NOT_ON_PARAMETERS if (value := getattr(config, key)))


def refuse_earlier_adapters(model: nn.Module, paths: list[str]) -> None:
    """Raise if an adapter is trained, but not on the experts at `paths`."""
    wrappers = ((path, each) for path, each in model.named_modules() if "base_layer" in each._modules)
    weights = (weight for path, each in wrappers for weight in each.named_parameters(path))
    trained = [plain_path(name) for name, weight in weights if weight.requires_grad]
    for path in map(plain_path, paths):
        if trained and not any(name.startswith(f"{path}.") for name in trained):
            raise ValueError(
                f"moe_npu.lora_experts is true, but the adapter that is trained does not adapt {path!r}. It is no "
                "LoRA, or was loaded from a file, or was made before the model was converted with that key. Start a "
                "new LoRA on the converted model, or remove the key."
            )
