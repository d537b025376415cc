"""Models that use transformers' experts interface. This is the only package that imports transformers."""

from torch.nn.modules.module import register_module_module_registration_hook
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ds_moe_npu.huggingface import lora
from ds_moe_npu.huggingface.compute import IMPLEMENTATION, experts_forward

ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
register_module_module_registration_hook(lora.on_registration)
