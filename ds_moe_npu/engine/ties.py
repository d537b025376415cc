"""Layers and weights that a model holds under several names. The engine saves a layer's experts under its first."""

import itertools
from collections.abc import Iterable
from typing import Any

from deepspeed.moe.layer import MoE
from torch import nn

from ds_moe_npu.checkpoint.format import ExpertKey


def weights(model: nn.Module) -> dict[str, str]:
    """For each later name of a parameter or buffer, its first."""
    named = model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    return _first_names(itertools.chain(*named))


def layers(model: nn.Module) -> dict[str, str]:
    """For each later prefix of an MoE layer in the state dict, its first."""
    modules = model.named_modules(remove_duplicate=False)
    return _first_names((f"{path}.", module) for path, module in modules if isinstance(module, MoE))


def check(model: nn.Module) -> None:
    """Refuse a tie that would not hold across the ranks: between weights that are not of the same expert on all."""

    def holders(name: str) -> tuple[int, int, int] | None:
        """None if all ranks hold the same values."""
        if (key := ExpertKey.parse(name)) is None:
            return None
        layer: Any = model.get_submodule(key.layer.rstrip("."))
        return None if layer.ep_size == 1 else (layer.ep_size, layer.num_experts, key.number)

    for name, first in _first_names(model.named_parameters(remove_duplicate=False)).items():
        if holders(name) != holders(first):
            raise ValueError(
                f"{name} is tied to {first}, but each rank trains its own experts, so the ranks' copies would drift "
                "apart. Untie them, or set ep_size to 1. Layers may share all their experts."
            )


def _first_names(named: Iterable[tuple[str, object]]) -> dict[str, str]:
    firsts: dict[int, str] = {}
    return {name: first for name, each in named if (first := firsts.setdefault(id(each), name)) != name}
