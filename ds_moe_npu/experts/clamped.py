"""Moved to `recognise`."""

from ds_moe_npu.experts.recognise import as_clamped_swiglu

__all__ = ["as_clamped_swiglu"]
