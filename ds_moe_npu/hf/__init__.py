"""Hugging Face MoE models: expert-parallel loading and saving, LoRA, `generate` and Trainer.

Importing this package also makes `experts_implementation="ds_moe_npu"` available to every transformers model.
"""

import os
from typing import TYPE_CHECKING

from ds_moe_npu.utils.lazy_names import lazy_names, start_back_end
from ds_moe_npu.utils.private import TRANSFORMERS

TRANSFORMERS.refuse_too_old()  # before the imports that it would fail in

from ds_moe_npu.hf import compute, lora, patches  # noqa: E402

if TYPE_CHECKING:
    from ds_moe_npu.enabling.hooks import enable
    from ds_moe_npu.hf.load import from_pretrained
    from ds_moe_npu.hf.save import save_pretrained
    from ds_moe_npu.hf.trainer import MoECallback
    from ds_moe_npu.hf.weights import named_weights

__all__ = ["MoECallback", "enable", "from_pretrained", "named_weights", "save_pretrained"]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "MoECallback": "hf.trainer:MoECallback",
        "enable": "enabling.hooks:enable",
        "from_pretrained": "hf.load:from_pretrained",
        "named_weights": "hf.weights:named_weights",
        "save_pretrained": "hf.save:save_pretrained",
    },
)
compute.register()
patches.watch_liger()
lora.watch_for_wrappers()
if "LOCAL_RANK" in os.environ:  # The offline commands import this package too, and need no device.
    start_back_end()
