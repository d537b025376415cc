"""Differentiable operators, on the best back end for their tensors' device, in fp32, bf16 and fp16."""

from ds_moe_npu.ops.matmul import all2all_grouped_matmul, grouped_matmul, grouped_matmul_all2all
from ds_moe_npu.ops.mlp import dispatch_mlp_combine
from ds_moe_npu.ops.permute import npu_moe_token_permute, npu_moe_token_unpermute

__all__ = [
    "all2all_grouped_matmul",
    "dispatch_mlp_combine",
    "grouped_matmul",
    "grouped_matmul_all2all",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
]
