"""The decode path: a buffer for low-latency dispatch and combine, and its use by the layers."""

from ds_moe_npu.decode.buffer import MoeDistributeBuffer
from ds_moe_npu.decode.layers import decoding

__all__ = ["MoeDistributeBuffer", "decoding"]
