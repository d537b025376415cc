"""Sparing the optimizer step of ZeRO 1 and 2 a dozen small operators for each of the experts' many Parameters."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ds_moe_npu.intercept import replaced
from ds_moe_npu.private import DEEPSPEED

_REPOINT = "_update_model_bit16_weights"


@contextlib.contextmanager
def sparing(engine: Any) -> Iterator[None]:
    """Around an optimizer step, which drops the lists of gradients that this changes."""
    optimizer = engine.optimizer
    if not (hasattr(optimizer, _REPOINT) and optimizer.has_moe_layers):
        yield
        return
    # ZeRO checks for overflow, takes the norm and flattens gradient by gradient. But a layer's lie side by side.
    # With model parallelism, the norm needs each gradient's Parameter to learn whether it counts.
    if engine.mpu is None and not optimizer.cpu_offload:
        for index, gradients in optimizer.averaged_gradients.items():
            if type(gradients) is list and optimizer.is_moe_param_group[index]:
                gradients[:] = joined(gradients)
    with replaced(optimizer, _REPOINT, partial(_repoint_if_moved, optimizer, DEEPSPEED.get(_REPOINT, optimizer))):
        yield


def _repoint_if_moved(optimizer: Any, repoint: Callable[[int], None], index: int) -> None:
    """ZeRO makes each Parameter a view of its flat buffer again, in case something has made it anything else."""

    def addresses() -> list[int]:
        return list(map(Tensor.data_ptr, [optimizer.bit16_groups_flat[index], *optimizer.bit16_groups[index]]))

    known = vars(optimizer).setdefault("_moe_npu_addresses", {})
    if known.get(index) != addresses():
        repoint(index)
        known[index] = addresses()


def most_joined(like: Tensor) -> int:
    """In elements. The norm makes a wider copy of what it is given, which on a CPU should stay in the cache."""
    return 2**18 if like.is_cpu else 2**24


def joined(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same values in the same order, with neighbours in one storage as one flat view."""
    result: list[Tensor] = []
    start = 0
    while start < len(tensors):
        first, stop = tensors[start], start + 1
        address, size, count = first.data_ptr(), first.element_size(), first.numel()
        room = first.untyped_storage().nbytes() // size - first.storage_offset() if first.is_contiguous() else 0
        most = min(room, most_joined(first))
        while stop < len(tensors) and (tensor := tensors[stop]).data_ptr() == address + count * size:
            if count + tensor.numel() > most or tensor.dtype != first.dtype or not tensor.is_contiguous():
                break
            count, stop = count + tensor.numel(), stop + 1
        result.append(first if stop == start + 1 else first.detach().as_strided((count,), (1,)))
        start = stop
    return result
