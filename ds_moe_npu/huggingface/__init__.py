"""Models that use transformers' experts interface. Only this package and `callback` import transformers."""

from ds_moe_npu.private import TRANSFORMERS

TRANSFORMERS.refuse_too_old()  # before the imports that it would fail in

from torch.nn.modules.module import register_module_module_registration_hook  # noqa: E402
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS  # noqa: E402

from ds_moe_npu.huggingface import lora  # noqa: E402
from ds_moe_npu.huggingface.compute import IMPLEMENTATION, experts_forward  # noqa: E402

ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
register_module_module_registration_hook(lora.on_registration)
