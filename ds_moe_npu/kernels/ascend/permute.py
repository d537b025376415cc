"""CANN's four permute operators: through our extension, or through torch_npu if that cannot be built."""

from typing import Protocol

import torch
from torch import Tensor

from ds_moe_npu.log import warn_once
from ds_moe_npu.op_builder.ascend import AscendBuilder
from ds_moe_npu.op_builder.jit import BuildError

# The operators hold slot numbers in fp32.
MAX_SLOTS = 2**24 - 2
MAX_CHOICES = 512


class PermuteOperators(Protocol):
    """`row_of_slot` is [T, K] int32, in which N or more marks a dropped slot. No tensor may be empty."""

    def permute(self, tokens: Tensor, keys: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """Sort the slots stably by `keys` [T, K], none negative: the first `rows` rows, and `row_of_slot`."""

    def permute_grad(self, grad: Tensor, row_of_slot: Tensor) -> Tensor:
        """Each token's sum of its rows: [N, H] to [T, H]."""

    def unpermute(self, rows: Tensor, row_of_slot: Tensor, weights: Tensor) -> Tensor:
        """The same sum, weighted by `weights` [T, K]."""

    def unpermute_grad(self, rows: Tensor, grad: Tensor, row_of_slot: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `unpermute`, for `rows` and for `weights`."""


class TorchNpuPermute:
    def permute(self, tokens: Tensor, keys: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        permuted, row_of_slot = torch.ops.npu.npu_moe_token_permute(tokens, keys, rows)
        return permuted, row_of_slot.view(keys.shape)

    def permute_grad(self, grad: Tensor, row_of_slot: Tensor) -> Tensor:
        # Of the forward call's tokens and indices, only the shapes are read.
        tokens = grad.new_empty(row_of_slot.shape[0], grad.shape[1])
        return torch.ops.npu.npu_moe_token_permute_grad(tokens, grad, row_of_slot, row_of_slot.reshape(-1))

    def unpermute(self, rows: Tensor, row_of_slot: Tensor, weights: Tensor) -> Tensor:
        return torch.ops.npu.npu_moe_token_unpermute(rows, row_of_slot.reshape(-1), weights)

    def unpermute_grad(self, rows: Tensor, grad: Tensor, row_of_slot: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        operator, tensors = torch.ops.npu.npu_moe_token_unpermute_grad, (rows, grad, row_of_slot.reshape(-1))
        # The kernel wants the weights and their gradient in one dtype, and torch_npu 2.7.1 chooses that of the rows.
        dtype = operator(*(torch.empty_like(tensor, device="meta") for tensor in (*tensors, weights)))[1].dtype
        grad_rows, grad_weights = operator(*tensors, weights.to(dtype))
        return grad_rows, grad_weights.to(weights.dtype)


def load_operators() -> PermuteOperators:
    try:
        return AscendBuilder().load()
    except BuildError as error:
        cause = str(error).rstrip(".")
        warn_once(f"the Ascend permute extension cannot be built: {cause}. torch_npu's permute operators run instead.")
        return TorchNpuPermute()
