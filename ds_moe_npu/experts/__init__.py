"""A rank's experts: on the grouped matmul where they are a usual MLP, and one by one where they are not."""

from ds_moe_npu.experts.module import NPUExperts, SwiGLU

__all__ = ["NPUExperts", "SwiGLU"]
