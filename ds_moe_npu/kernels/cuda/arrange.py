"""Giving the grouped matmuls each stack of weights as one tensor, without a copy where its layout allows."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ds_moe_npu.kernels.mlp import MLP, Projection, Stack, matrix_shape
from ds_moe_npu.log import Fallback

_COPIED = Fallback(
    "the experts' weights are copied in every pass",
    "they are separate tensors that do not lie at even distances in one buffer",
    "Keep each projection of all experts in one tensor, or in views of one buffer",
)


def arrange(mlp: MLP, dtype: torch.dtype) -> MLP:
    ups = mlp.ups
    if len(ups) == 2 and ups[0].bias is ups[1].bias is None and not (ups[0].loras or ups[1].loras):
        mlp = mlp._replace(ups=tuple(map(Projection, _joined(ups[0].weight, ups[1].weight, dtype))))
    return mlp.with_stacks(map(as_tensor, mlp.stacks())).to(dtype)


def as_tensor(stack: Stack) -> Tensor:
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
