"""The weights outside converted experts as plain transformers knows them, with any PEFT adapters merged in."""

import copy
from collections.abc import Iterator
from typing import Any

from deepspeed import zero
from torch import Tensor, nn

from ds_moe_npu.huggingface.block import blocks


def plain_path(path: str) -> str:
    """A module's name without PEFT's wrappers."""
    return path.replace(".base_layer", "")


def dense_state(model: nn.Module) -> dict[str, Tensor]:
    """The model stays as it is."""
    wrappers = dict(_peft_wrappers(model, ""))
    replaced = tuple(f"{path}." for path in (*wrappers, *blocks(model)))
    state = {key: value for key, value in model.state_dict().items() if not key.startswith(replaced)}
    for path, wrapper in wrappers.items():
        if not blocks(wrapper):
            state.update({f"{path}.{key}": value.cpu() for key, value in _merged(wrapper).state_dict().items()})
    return state


def gathered_state(model: nn.Module, keep: bool) -> dict[str, Tensor]:
    """The same under ZeRO-3, where all ranks call it. Only a rank that is to `keep` it gets the parameters."""
    if any(_peft_wrappers(model, "")):
        raise ValueError(
            "Adapters cannot be merged under ZeRO-3. Save them with trainer.save_model(), and merge them with PEFT."
        )
    state = model.state_dict(keep_vars=True)
    whole = {}
    for parameter in model.parameters():
        with zero.GatheredParameters([parameter]):
            if keep:
                whole[parameter] = parameter.detach().to("cpu", copy=True)
    return {key: whole.get(value, value) for key, value in state.items()}


def _peft_wrappers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones."""
    for name, child in module.named_children():
        if "base_layer" in child._modules or "original_module" in child._modules:
            yield prefix + name, child
        else:
            yield from _peft_wrappers(child, f"{prefix}{name}.")


def _merged(wrapper: Any) -> nn.Module:
    # Parameters that ZeRO has flattened are views, and a deep copy of one would copy the whole buffer.
    copies = {id(parameter): nn.Parameter(parameter.detach().clone()) for parameter in wrapper.parameters()}
    wrapper = copy.deepcopy(wrapper, copies)
    if hasattr(wrapper, "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(not wrapper.disable_adapters, True, None)
    if not wrapper.disable_adapters:
        wrapper.merge(safe_merge=True)
    return wrapper.get_base_layer()
