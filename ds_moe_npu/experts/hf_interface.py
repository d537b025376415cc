"""Moved to `stacked`."""

from ds_moe_npu.experts.stacked import is_from_transformers, outermost_path

__all__ = ["is_from_transformers", "outermost_path"]
