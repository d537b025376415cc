"""The `cuda` back end: Triton kernels, and torch's grouped matmul where it has a kernel. See `docs/gpu.md`."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.kernels.cuda import activation as activations
from ds_moe_npu.kernels.cuda import launch, matmul
from ds_moe_npu.kernels.cuda import permute as permutes
from ds_moe_npu.kernels.indices import Groups, Permutation, TokensPerExpert, to_device
from ds_moe_npu.kernels.interface import Backend, ChunkPolicy
from ds_moe_npu.kernels.mlp import MLP, Activation, ClampedSwiGLU, Projection, Stack, matrix_shape
from ds_moe_npu.kernels.packed import Packed
from ds_moe_npu.utils.log import Fallback

_COPIED = Fallback(
    "the experts' weights are copied in every pass",
    "they are separate tensors that do not lie at even distances in one buffer",
    "Keep each projection of all experts in one tensor, or in views of one buffer",
)


class CudaBackend(Backend):
    """An activation that has no kernel runs in PyTorch."""

    name = "cuda"
    permute = staticmethod(permutes.permute)
    unpermute = staticmethod(permutes.unpermute)
    unpermute_backward = staticmethod(permutes.unpermute_backward)
    grouped_weight_grad = staticmethod(matmul.grouped_weight_grad)

    def __init__(self) -> None:
        launch.require_gpu()

    def counts_on_device(self, mlp: MLP, slots: Sequence[int]) -> bool:
        return True

    def groups(self, tokens_per_expert: TokensPerExpert, device: torch.device) -> Groups:
        if isinstance(tokens_per_expert, Tensor):
            return Groups(None, tokens_per_expert.cumsum(0, dtype=torch.int32))
        return Groups(tokens_per_expert, to_device(np.cumsum(tokens_per_expert, dtype=np.int32), device))

    def unpack(self, packed: Packed, dtype: torch.dtype, tokens_per_expert: Sequence[int] | None = None) -> Tensor:
        return matmul.unpack(packed, dtype)

    def arrange(self, mlp: MLP, dtype: torch.dtype) -> MLP:
        ups = mlp.ups
        if len(ups) == 2 and ups[0].bias is ups[1].bias is None and not (ups[0].loras or ups[1].loras):
            mlp = mlp._replace(ups=tuple(map(Projection, _joined(ups[0].weight, ups[1].weight, dtype))))
        return mlp.with_stacks(map(_as_tensor, mlp.stacks())).to(dtype)

    def sort_and_permute(
        self, tokens: Tensor, expert_ids: Tensor, tokens_per_expert: TokensPerExpert
    ) -> tuple[Tensor, Permutation]:
        permutation = permutes.sort_slots(expert_ids, tokens_per_expert)
        return permutes.permute(tokens, permutation), permutation

    def grouped_matmul(
        self, rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None = None, *, backward: bool = False
    ) -> Tensor:
        weight, bias = _as_tensor(weight), None if bias is None else _as_tensor(bias)
        return matmul.grouped_matmul(rows, groups, weight if backward else weight.mT, bias)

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


def _as_tensor(stack: Stack) -> Tensor:
    """The stack as one tensor: a view if the memory allows, and otherwise a copy."""
    view = _view(stack)
    return _copy(stack) if view is None else view


def _joined(first: Stack, second: Stack, dtype: torch.dtype) -> Sequence[Stack]:
    """Two stacks [G, F, H] as one [G, 2F, H], unless that would take a copy that is not made anyway."""
    if (shape := matrix_shape(first)) != matrix_shape(second):
        return first, second
    joined, upper, lower = (len(first), 2 * shape[0], shape[1]), _view(first), _view(second)
    if upper is None or lower is None:
        return [_copy([*itertools.chain.from_iterable(zip(first, second, strict=True))]).view(joined)]
    if _distance([upper, lower]) == shape[0] * upper.stride(1):
        return [upper.as_strided(joined, upper.stride())]
    if upper.dtype == lower.dtype == dtype:
        return upper, lower
    cast = upper.new_empty(joined, dtype=dtype)
    cast[:, : shape[0]], cast[:, shape[0] :] = upper, lower
    return [cast]


def _view(stack: Stack) -> Tensor | None:
    """The stack as one tensor over the same memory, if there is such a tensor."""
    if isinstance(stack, Tensor):
        return stack
    first = stack[0]
    if len(stack) == 1:
        return first[None]
    distance = _distance(stack)
    return None if distance is None else first.as_strided((len(stack), *first.shape), (distance, *first.stride()))


def _distance(tensors: Sequence[Tensor]) -> int | None:
    """How many values lie from each tensor's start to the next one's, if they ascend evenly through one buffer."""
    first, addresses = tensors[0], list(map(Tensor.data_ptr, tensors))
    step = addresses[1] - addresses[0]
    if step <= 0 or addresses != list(range(addresses[0], addresses[-1] + 1, step)):
        return None
    in_one_buffer = first.untyped_storage() is tensors[-1].untyped_storage()
    return step // first.itemsize if in_one_buffer and len(set(map(Tensor.stride, tensors))) == 1 else None


def _copy(stack: Stack) -> Tensor:
    _COPIED.log()
    return torch.stack(list(stack))
