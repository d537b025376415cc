"""The kernel interface on an NVIDIA GPU."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.kernels.cuda import activation as activations
from ds_moe_npu.kernels.cuda import launch, matmul, permute
from ds_moe_npu.kernels.cuda.arrange import arrange, as_tensor
from ds_moe_npu.kernels.indices import Groups, Permutation, TokensPerExpert, to_device
from ds_moe_npu.kernels.interface import Backend, ChunkPolicy
from ds_moe_npu.kernels.mlp import MLP, Activation, ClampedSwiGLU, Stack


class CudaBackend(Backend):
    """An activation that has no kernel runs in PyTorch."""

    name = "cuda"

    def __init__(self) -> None:
        launch.require_gpu()

    def counts_on_device(self, mlp: MLP, slots: Sequence[int]) -> bool:
        return True

    def groups(self, tokens_per_expert: TokensPerExpert, device: torch.device) -> Groups:
        if isinstance(tokens_per_expert, Tensor):
            return Groups(None, tokens_per_expert.cumsum(0, dtype=torch.int32))
        return Groups(tokens_per_expert, to_device(np.cumsum(tokens_per_expert, dtype=np.int32), device))

    def arrange(self, mlp: MLP, dtype: torch.dtype) -> MLP:
        return arrange(mlp, dtype)

    def sort_and_permute(
        self, tokens: Tensor, expert_ids: Tensor, tokens_per_expert: TokensPerExpert
    ) -> tuple[Tensor, Permutation]:
        permutation = permute.sort_slots(expert_ids, tokens_per_expert)
        return permute.permute(tokens, permutation), permutation

    def permute(self, tokens: Tensor, permutation: Permutation) -> Tensor:
        return permute.permute(tokens, permutation)

    def unpermute(self, rows: Tensor, permutation: Permutation, weights: Tensor | None = None) -> Tensor:
        return permute.unpermute(rows, permutation, weights)

    def unpermute_backward(
        self, grad: Tensor, rows: Tensor, permutation: Permutation, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        return permute.unpermute_backward(grad, rows, permutation, weights)

    def grouped_matmul(
        self, rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None = None, *, backward: bool = False
    ) -> Tensor:
        weight, bias = as_tensor(weight), None if bias is None else as_tensor(bias)
        return matmul.grouped_matmul(rows, groups, weight if backward else weight.mT, bias)

    def grouped_weight_grad(self, grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
        return matmul.grouped_weight_grad(grad, rows, groups)

    def has_kernel(self, activation: Activation) -> bool:
        function = activation.function
        return isinstance(function, str) or (isinstance(function, ClampedSwiGLU) and not activation.gated)

    def activate(self, pre: Tensor, activation: Activation) -> Tensor:
        if not self.has_kernel(activation):
            return super().activate(pre, activation)
        return activations.activate(pre, activation)

    def differentiate(self, pre: Tensor, activation: Activation) -> tuple[Callable[[], Tensor], Callable]:
        if not self.has_kernel(activation):
            return super().differentiate(pre, activation)
        return partial(activations.activate, pre, activation), partial(activations.activate_backward, pre, activation)

    def weighted_activate_backward(
        self, grad: Tensor, pre: Tensor, activation: Activation, permutation: Permutation, weights: Tensor, wanted: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if not self.has_kernel(activation):
            return super().weighted_activate_backward(grad, pre, activation, permutation, weights, wanted)
        return activations.weighted_activate_backward(grad, pre, activation, permutation, weights, wanted)

    def chunk_policy(self, ranks: int, one_host: bool) -> ChunkPolicy:
        """The links inside a host are so fast that a second chunk's launches cost more than its overlap saves."""
        return ChunkPolicy(1, own_first=False) if one_host else super().chunk_policy(ranks, one_host)
