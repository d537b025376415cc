"""The `ascend` back end: the kernel interface on CANN's operators, none of which takes an empty tensor.

Only this package imports torch_npu.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch_npu  # noqa: F401  (registers the "npu" device and torch.ops.npu)
from torch import Tensor

from ds_moe_npu.kernels.ascend import hardware, matmul
from ds_moe_npu.kernels.ascend.fused import AscendFusedExchange
from ds_moe_npu.kernels.indices import Groups, Permutation, TokensPerExpert, filled, numbers, to_device
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.kernels.mlp import MLP, Activation, matrix_shape
from ds_moe_npu.kernels.packed import Packed
from ds_moe_npu.kernels.portable import TorchBackend
from ds_moe_npu.op_builder.ascend import AscendBuilder
from ds_moe_npu.op_builder.jit import BuildError
from ds_moe_npu.utils.log import Fallback, warn_once

# The operators hold slot numbers in fp32.
MAX_SLOTS = 2**24 - 2
MAX_CHOICES = 512
_SWIGLU = Activation("silu", gated=True)
_WAITING = Fallback(
    "each layer waits for the device",
    "a projection of this rank's experts does not fit one call of npu_grouped_matmul",
    f"Raise ep_size until a rank holds at most {matmul.MAX_LISTED_WEIGHTS} experts, or {matmul.MAX_GROUPS} in a stack",
)


class TorchNpuPermute:
    """torch_npu's permute operators. They run if our extension, which has the same four methods, cannot be built.

    `row_of_slot` is [T, K] int32, in which N or more marks a dropped slot. No tensor may be empty.
    """

    def permute(self, tokens: Tensor, expert_ids: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """Sort the slots stably by `expert_ids` [T, K], none negative: the first `rows` rows, and `row_of_slot`."""
        permuted, row_of_slot = torch.ops.npu.npu_moe_token_permute(tokens, expert_ids, rows)
        return permuted, row_of_slot.view(expert_ids.shape)

    def permute_grad(self, grad: Tensor, row_of_slot: Tensor) -> Tensor:
        """Each token's sum of its rows: [N, H] to [T, H]."""
        # Of the forward call's tokens and indices, only the shapes are read.
        tokens = grad.new_empty(row_of_slot.shape[0], grad.shape[1])
        return torch.ops.npu.npu_moe_token_permute_grad(tokens, grad, row_of_slot, row_of_slot.reshape(-1))

    def unpermute(self, rows: Tensor, row_of_slot: Tensor, weights: Tensor) -> Tensor:
        """The same sum, weighted by `weights` [T, K]."""
        return torch.ops.npu.npu_moe_token_unpermute(rows, row_of_slot.reshape(-1), weights)

    def unpermute_grad(self, rows: Tensor, grad: Tensor, row_of_slot: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `unpermute`, for `rows` and for `weights`."""
        operator, tensors = torch.ops.npu.npu_moe_token_unpermute_grad, (rows, grad, row_of_slot.reshape(-1))
        # The kernel wants the weights and their gradient in one dtype, and torch_npu 2.7.1 chooses that of the rows.
        dtype = operator(*(torch.empty_like(tensor, device="meta") for tensor in (*tensors, weights)))[1].dtype
        grad_rows, grad_weights = operator(*tensors, weights.to(dtype))
        return grad_rows, grad_weights.to(weights.dtype)


def _load_operators() -> Any:
    """Our extension, or else `TorchNpuPermute`."""
    try:
        return AscendBuilder().load()
    except BuildError as error:
        cause = str(error).rstrip(".")
        warn_once(f"the Ascend permute extension cannot be built: {cause}. torch_npu's permute operators run instead.")
        return TorchNpuPermute()


class AscendBackend(Backend):
    name = "ascend"
    fused_exchange = AscendFusedExchange()
    grouped_matmul = staticmethod(matmul.grouped_matmul)
    grouped_weight_grad = staticmethod(matmul.grouped_weight_grad)
    multiplies_packed = staticmethod(matmul.multiplies_packed)

    def __init__(self) -> None:
        hardware.bind_device()  # Importing any public name gets here, so this comes before any collective.
        hardware.require_moe_operators()
        self.operators = _load_operators()
        self._plain = TorchBackend()

    def counts_on_device(self, mlp: MLP, slots: Sequence[int]) -> bool:
        experts, (tokens, choices) = len(mlp.down.weight), slots
        for weight, *_ in mlp.projections:
            most = matmul.MAX_GROUPS if isinstance(weight, Tensor) else matmul.MAX_LISTED_WEIGHTS
            if experts > most or not matmul.takes_widths(*matrix_shape(weight)):
                _WAITING.log()
                return False
        # The operator takes neither the count of a lone expert nor the weight gradient of a lone row.
        return experts > 1 and tokens * choices > 1 and _permutable(tokens, choices)

    def groups(self, tokens_per_expert: TokensPerExpert, device: torch.device) -> Groups:
        if isinstance(tokens_per_expert, Tensor):
            return Groups(None, tokens_per_expert.long())
        return Groups(tokens_per_expert, to_device(np.array(tokens_per_expert, np.int64), device))

    def unpack(self, packed: Packed, dtype: torch.dtype, tokens_per_expert: Sequence[int] | None = None) -> Tensor:
        if packed.bits == 8 or packed.shape[1] % 8:
            return packed.unpack(dtype)
        # The operator takes only one scale for each column, so it gives the codes. It has no fp32 result.
        one, wide = filled(1, (1,), torch.float32, packed.codes.device), dtype == torch.float32
        words = packed.codes.view(torch.int32)  # which tells it that they are int4
        codes = torch.ops.npu.npu_anti_quant(words, one, dst_dtype=torch.bfloat16 if wide else dtype)
        return packed.scaled(codes.to(dtype))

    def sort_and_permute(
        self, tokens: Tensor, expert_ids: Tensor, tokens_per_expert: TokensPerExpert
    ) -> tuple[Tensor, Permutation]:
        if isinstance(tokens_per_expert, Tensor):
            rows = expert_ids.numel()
            permuted, row_of_slot = self.operators.permute(tokens, expert_ids, rows)
            # Unpermute skips a slot whose row is past the end. So the rows that no matmul writes need no mask.
            return permuted, Permutation(rows, row_of_slot.masked_fill(expert_ids >= len(tokens_per_expert), rows))
        rows = sum(tokens_per_expert)
        if rows == 0:  # the operator would read 0 rows as "all"
            row_of_slot = numbers(expert_ids.numel(), expert_ids.device).view(expert_ids.shape)
            return tokens.new_empty(0, tokens.shape[1]), Permutation(0, row_of_slot.clone())
        if tokens.numel() == 0 or not _permutable(*expert_ids.shape):
            return self._plain.sort_and_permute(tokens, expert_ids, tokens_per_expert)
        permuted, row_of_slot = self.operators.permute(tokens, expert_ids, rows)
        return permuted, Permutation(rows, row_of_slot)

    def permute(self, tokens: Tensor, permutation: Permutation) -> Tensor:
        rows, row_of_slot, _ = permutation
        if rows == 0 or tokens.numel() == 0:
            return tokens.new_empty(rows, tokens.shape[1])
        if not _permutable(*row_of_slot.shape):
            return self._plain.permute(tokens, permutation)
        # This sorts again, but reads each token once where `index_select` would read it for each of its rows.
        return self.operators.permute(tokens, row_of_slot, rows)[0]

    def unpermute(self, rows: Tensor, permutation: Permutation, weights: Tensor | None = None) -> Tensor:
        row_of_slot = permutation.row_of_slot
        if rows.numel() == 0:
            return rows.new_zeros(len(row_of_slot), rows.shape[1])
        if not _permutable(*row_of_slot.shape):
            return self._plain.unpermute(rows, permutation, weights)
        if weights is None:  # without weights, the operator of this name would gather but not sum
            return self.operators.permute_grad(rows, row_of_slot)
        return self.operators.unpermute(rows, row_of_slot, weights)

    def unpermute_backward(
        self, grad: Tensor, rows: Tensor, permutation: Permutation, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        if rows.numel() == 0:
            return rows.new_empty(rows.shape), weights.new_zeros(weights.shape)
        if not _permutable(*permutation.row_of_slot.shape):
            return self._plain.unpermute_backward(grad, rows, permutation, weights)
        return self.operators.unpermute_grad(rows, grad, permutation.row_of_slot, weights)

    def activate(self, pre: Tensor, activation: Activation) -> Tensor:
        if activation != _SWIGLU or pre.numel() == 0:
            return super().activate(pre, activation)
        return torch.ops.npu.npu_swiglu(pre.contiguous())

    def differentiate(self, pre: Tensor, activation: Activation) -> tuple[Callable[[], Tensor], Callable]:
        if activation != _SWIGLU or pre.numel() == 0:
            return super().differentiate(pre, activation)
        pre, operators = pre.contiguous(), torch.ops.npu
        activate = functools.partial(operators.npu_swiglu, pre)
        return activate, lambda grad: operators.npu_swiglu_backward(grad.contiguous(), pre)


def _permutable(tokens: int, choices: int) -> bool:
    fits = choices <= MAX_CHOICES and tokens * choices <= MAX_SLOTS
    if not fits:
        warn_once(
            f"Ascend's permute operators take at most {MAX_CHOICES} choices per token and {MAX_SLOTS} in all. "
            "Larger calls run in plain PyTorch, which is slower."
        )
    return fits
