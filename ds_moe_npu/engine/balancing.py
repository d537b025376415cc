"""Balancing by a bias, as in DeepSeek-V3: the one rule for `Router` and for transformers' routers."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ds_moe_npu.config import RouterConfig
from ds_moe_npu.dispatch.recomputation import is_recomputation


class Balancer:
    """Counts a router's choices, and moves its bias once the engine has taken a step."""

    rules: RouterConfig
    step_load: Tensor | int = 0  # choices since the last optimizer step
    is_stepped = False  # whether anything will call `move_bias`

    def home(self) -> tuple[nn.Module, str]:
        """The module that has the bias as a buffer, and its name there."""
        raise NotImplementedError

    def current_bias(self) -> Tensor:
        return getattr(*self.home())

    def expect_steps(self) -> None:
        module, name = self.home()
        self.is_stepped = True
        setattr(module, name, getattr(module, name).float())  # The engine can be told to cast buffers.

    def note_load(self, counts: Tensor) -> None:
        """Count the choices [E] of one forward pass in training."""
        if not self.is_stepped:
            raise RuntimeError(
                "moe_npu.router.balance is 'bias', which has to know of each optimizer step. Start the engine with "
                "deepspeed.initialize or ds_moe_npu.initialize, and train the model that it was given."
            )
        total = self.step_load + counts
        if not is_recomputation():
            self.step_load = total

    def move_bias(self, load: Tensor) -> None:
        """Favour the experts whose `load` [E], over the whole job and step, was below the mean."""
        self.current_bias().add_(self.rules.bias_update_rate * (load.mean() - load).sign())


def balancers(model: nn.Module) -> Iterator[Balancer]:
    """Those that have a bias to move. Our router is one itself, and transformers' experts hold one for theirs."""
    for module in model.modules():
        found = module if isinstance(module, Balancer) else vars(module).get("balancer")
        if isinstance(found, Balancer) and found.rules.balances_by("bias"):
            yield found


def moved_biases(model: nn.Module) -> dict[str, Tensor]:
    """The biases that the engine moves, by name."""
    moved = {balancer.current_bias() for balancer in balancers(model)}
    return {name: bias for name, bias in model.named_buffers() if bias in moved}


def apply_keeping_fp32(module: nn.Module, name: str, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`module._apply`, which `to` and `bfloat16` call. The buffer `name` follows the device, but not the dtype.

    In bf16 a step of 0.001 is lost once the bias reaches 0.5.
    """
    before = getattr(module, name)
    apply(*args, **kwargs)
    if before is not None:
        after = getattr(module, name)
        kept = torch.zeros_like(after) if before.is_meta else before
        setattr(module, name, kept.to(after.device, torch.float32))
    return module
