"""Moved to `module`."""

from ds_moe_npu.experts.module import tag, tag_weights

__all__ = ["tag", "tag_weights"]
