"""Hugging Face MoE models: expert-parallel loading and saving, and Trainer.

Importing this module also makes `experts_implementation="ds_moe_npu"` available to every transformers model.
"""

from deepspeed.accelerator import get_accelerator

from ds_moe_npu.callback import MoECallback
from ds_moe_npu.enabling import enable
from ds_moe_npu.huggingface.load import from_pretrained
from ds_moe_npu.huggingface.save import save_pretrained
from ds_moe_npu.huggingface.weights import named_weights
from ds_moe_npu.kernels import choose

__all__ = ["MoECallback", "enable", "from_pretrained", "named_weights", "save_pretrained"]

# Build now rather than in the first step, where the other ranks' collectives would be timing out.
choose(get_accelerator().device_name())
