"""The indices that kernels take, and counting ids without a wait for the device.

Letters: T tokens, K choices per token, H hidden size, F expert width, G groups (local experts), N rows.
A *slot* is one choice of one token, numbered `t * K + k`. A *row* is a slot's copy of its token. Rows are sorted by
expert.

A dropped slot has the global id -1. Kernels take local ids, where it has any id of G or more. It has no row, so
`Permutation` gives it a row number of N or more.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.utils.private import TORCH

T = TypeVar("T")
# How many rows each expert has: G numbers on the host, or [G] int32 on the device if the host has not waited for them.
TokensPerExpert = Sequence[int] | Tensor

# Each core of an Ascend reads all indices of a 1-D scatter. With a row for each core, it reads only its own.
_COUNTING_ROWS = 64
_MIN_IDS_FOR_ROWS, _MAX_BINS_FOR_ROWS = 1024, 1 << 16


class Groups(NamedTuple):
    """How many consecutive rows each expert has. `Backend.groups` makes it."""

    tokens_per_expert: Sequence[int] | None  # None if only the device knows
    on_device: Tensor | None  # [G], in the form that the back end's grouped matmul takes


class Permutation(NamedTuple):
    """The slots, sorted stably by expert. Both directions are gathers, so neither needs atomics."""

    rows: int  # N
    row_of_slot: Tensor  # [T, K] int32; N or more marks a dropped slot
    slot_of_row: Tensor | None = None  # [N] int32. A back end that can do without it leaves it out

    def slot_by_slot(self) -> "Permutation":
        """The same for values that have one row for each slot, such as the routing weights as [T * K, 1]."""
        return Permutation(self.rows, self.row_of_slot.view(-1, 1), self.slot_of_row)

    def find_slot_of_row(self) -> Tensor:
        """[N] int32, for a permutation in which no two slots have the same row."""
        if self.slot_of_row is not None:
            return self.slot_of_row
        slots = numbers(self.row_of_slot.numel(), self.row_of_slot.device)
        return torch.empty_like(slots).scatter_(0, self.row_of_slot.flatten().long(), slots)[: self.rows]


def constant_cache(size: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Cache a function that makes constant tensors, which any later pass may read, save or recompute.

    Dispatch modes do not see the misses, since selective checkpointing needs the same operators in both passes.
    The tensors are copied to the device on the stream that is current at the miss.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.lru_cache(size)
        @functools.wraps(function)
        def cached(*args: Any) -> T:
            with TORCH.get("_disable_current_modes")(), torch.inference_mode(False):
                return function(*args)

        return cached

    return decorate


@constant_cache(16)
def filled(value: float, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    values = torch.full(shape, value, dtype=dtype, device="cpu")
    return values.to(device) if device.type == "meta" else to_device(values, device)


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory. A copy from ordinary memory would wait for the device."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def shape_of(weight: Tensor) -> torch.Size:
    """A weight's shape, also while ZeRO-3 has partitioned it and left it empty."""
    return getattr(weight, "ds_shape", weight.shape)


def numbers(count: int, device: torch.device) -> Tensor:
    """0 to `count` - 1 as int32, without a launch. Never write to it."""
    return _constants(1 << count.bit_length(), device)[0][:count]


def count_bins(bins: Tensor, size: int) -> Tensor:
    """How often each of 0 to `size` - 1 occurs in the int64 `bins`, as int32. Unlike `bincount`, it never waits."""
    flat = bins.reshape(-1)
    rows = _COUNTING_ROWS if len(flat) >= _MIN_IDS_FOR_ROWS and size <= _MAX_BINS_FOR_ROWS else 1
    if missing := -len(flat) % rows:
        flat = functional.pad(flat, (0, missing), value=size)
    ones = _constants(1 << len(flat).bit_length(), flat.device)[1][: len(flat)]
    # Ascend adds int32 on its vector cores, but int64 on a slow auxiliary CPU.
    table = flat.new_zeros(rows, size + 1, dtype=torch.int32)
    table.scatter_add_(1, flat.view(rows, len(flat) // rows), ones.view(rows, len(flat) // rows))
    return (table.sum(dim=0, dtype=torch.int32) if rows > 1 else table[0])[:size]


def count_ids(ids: Tensor, size: int) -> Tensor:
    """`count_bins` for expert ids, as int64. An id of -1 is not counted."""
    return count_bins(ids.long() + 1, size + 1)[1:].long()


def interleave(matrices: Sequence[Tensor], counts: Sequence[Sequence[int]]) -> Tensor:
    """Join matrices that each consist of runs of rows: all first runs, then all second ones, and so on, in one copy."""
    if len(matrices) == 1:
        return matrices[0]
    runs = itertools.chain(*zip(*map(Tensor.split_with_sizes, matrices, counts), strict=True))
    return torch.cat(list(filter(Tensor.numel, runs)) or [matrices[0]])


def expert_of_row(tokens_per_expert: Sequence[int], device: torch.device) -> Tensor:
    """[N] int64."""
    # Older torch_npu has no kernel for the form with counts alone, and takes an output size of 0 for "unknown".
    ids, rows = torch.arange(len(tokens_per_expert), device=device), sum(tokens_per_expert)
    counts = to_device(np.array(tokens_per_expert, np.int64), device)
    return ids.repeat_interleave(counts, output_size=rows) if rows else ids[:0]


@constant_cache(32)
def _constants(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return to_device(np.arange(count, dtype=np.int32), device), to_device(np.ones(count, np.int32), device)
