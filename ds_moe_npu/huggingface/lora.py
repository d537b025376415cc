"""PEFT's LoRA on converted experts.

PEFT wraps the experts once for each of its `target_parameters`, with factors for all E experts. They stay PEFT's own
Parameters, whole on every rank, so PEFT saves and loads them as ever. A rank uses its experts' part and gives the
rest a zero gradient; the engine's average over the ranks is then the gradient of the unconverted model.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from peft.tuners.lora import layer
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ds_moe_npu.huggingface.block import ParallelExperts, blocks
from ds_moe_npu.huggingface.compute import LowRank

COPIED_EXPERTS = (
    "PEFT's modules_to_save covers routed experts, of which its adapter file would hold one rank's only. "
    "Name them in target_parameters instead."
)


class ParamWrapper(layer.ParamWrapper):
    """PEFT's wrapper, which it recognises by this name, for experts that have no stacked weight to add to."""

    def get_param(self) -> nn.Parameter:
        return self._block().stand_in(self.parameter_name)

    def forward(self, x: Tensor, *args: Any, updates: Sequence[LowRank] = (), **kwargs: Any) -> Tensor:
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        if self.disable_adapters and self.merged:
            self.unmerge()
        return self.base_layer(x, *args, updates=(*updates, *self.pending()), **kwargs)

    def pending(self) -> list[LowRank]:
        """What this wrapper adds to the weights as they are now."""
        return [] if self.disable_adapters or self.merged else self._updates(self.active_adapters)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for name in check_adapters_to_merge(self, adapter_names):
            for update in self._updates([name]):
                if safe_merge and not (update.left.isfinite().all() and update.right.isfinite().all()):
                    raise ValueError(f"The adapter {name!r} is not finite, so it cannot be merged.")
                self._add(update, 1)
                self.merged_adapters.append(name)

    def unmerge(self) -> None:
        while self.merged_adapters:
            self._add(self._updates([self.merged_adapters.pop()])[0], -1)

    def _block(self) -> Any:
        return self.get_base_layer()

    def _updates(self, adapters: Iterable[str]) -> list[LowRank]:
        return [LowRank(self.parameter_name, *self.get_delta_factors(name)) for name in adapters if name in self.lora_A]

    @torch.no_grad()
    def _add(self, update: LowRank, sign: int) -> None:
        block = self._block()
        for number, weight in zip(block.numbers, block.weights()[update.name], strict=True):
            weight.addmm_(update.left[number], update.right[number], alpha=sign * update.scale)


@functools.cache
def expect_wrappers() -> None:
    """From now on, a wrapper that PEFT puts around converted experts becomes ours, before PEFT has looked inside."""
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: Any, name: str, child: nn.Module) -> None:
    if (
        name == "base_layer"
        and type(parent) is layer.ParamWrapper
        and isinstance(child, ParallelExperts | ParamWrapper)
    ):
        parent.__class__ = ParamWrapper
    elif name == "original_module" and child is not None and blocks(child):
        raise ValueError(COPIED_EXPERTS)


def adopt_wrappers(model: nn.Module) -> None:
    """The same for wrappers that were there before the conversion."""
    expect_wrappers()
    for module in model.modules():
        if type(module) is layer.ParamWrapper and isinstance(module.get_base_layer(), ParallelExperts):
            module.__class__ = ParamWrapper


def pending_updates(model: nn.Module, block: ParallelExperts) -> list[LowRank]:
    wrappers = (module for module in model.modules() if isinstance(module, ParamWrapper))
    return [update for wrapper in wrappers if wrapper.get_base_layer() is block for update in wrapper.pending()]
