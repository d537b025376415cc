"""Models that use transformers' experts interface. This is the only package that imports transformers."""

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ds_moe_npu.huggingface.compute import IMPLEMENTATION, experts_forward

ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
