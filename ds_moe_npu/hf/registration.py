"""What importing this package tells transformers and torch."""

import functools
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ds_moe_npu.hf import lora
from ds_moe_npu.hf.compute import IMPLEMENTATION, experts_forward
from ds_moe_npu.utils.private import TRANSFORMERS


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
    register_module_module_registration_hook(lora.on_registration)
    if TRANSFORMERS.is_before("5.19"):
        _admit_our_name()


def _admit_our_name() -> None:
    """Older releases check the name against a fixed list, and not against what is registered."""
    stock = PreTrainedModel.get_correct_experts_implementation

    @functools.wraps(stock)
    def check(self: Any, requested_experts: str | None) -> str:
        return IMPLEMENTATION if requested_experts == IMPLEMENTATION else stock(self, requested_experts)

    PreTrainedModel.get_correct_experts_implementation = check  # type: ignore[method-assign]
