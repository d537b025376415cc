"""Adding up a layer's routing statistics without waiting for the device."""

import functools

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from ds_moe_npu.dispatch.deferred import when_on_host
from ds_moe_npu.dispatch.plan import DispatchInfo
from ds_moe_npu.dispatch.recomputation import is_recomputation
from ds_moe_npu.utils.log import warn_once

# At the default capacity, an untrained gate drops about a fifth of the tokens. That is no cause for a warning.
_HEAVY_SHARE = 0.25
_PASSES_PER_CHECK = 50


def warn_if_heavy(share_dropped: float) -> None:
    if share_dropped > _HEAVY_SHARE:
        warn_once(
            f"an MoE layer drops more than {_HEAVY_SHARE:.0%} of its tokens' choices; routing_stats(model) shows "
            "which. Raise capacity_factor, or set drop_tokens to false, which pads nothing here."
        )


class RoutingCounters:
    """Totals over all forward passes in training. `marks` has the totals that each reader last saw.

    Call `read_pending` before reading. The methods run their operators in a recomputation too, and drop the results,
    since selective checkpointing needs the same operators in both passes.
    """

    def __init__(self) -> None:
        self.chosen: Tensor | None = None  # [E] int64: the choices before dropping, if the caller counts them
        self.kept: np.ndarray | int = 0  # [E]: those that reached an expert
        self.dropped: Tensor | int = 0
        self.bytes_sent = 0
        self.rank_loads: np.ndarray | int = 0  # [2, W], as in `DispatchInfo`
        self.marks: dict[str, Tensor] = {}
        self.rank_marks: dict[str, np.ndarray | int] = {}
        self._recent: list[tuple[int, int]] = []

    def add(self, info: DispatchInfo, chosen: Tensor | None, droppable: int) -> None:
        """Count one forward pass. `droppable` is how many slots it had, if heavy dropping is to be warned of."""
        if chosen is not None:
            chosen = chosen.long() + (0 if self.chosen is None else self.chosen.to(chosen.device))
        if is_recomputation() or info.load is None:
            return
        self.chosen = chosen
        self.bytes_sent += info.bytes_sent
        if isinstance(info.load, Tensor):
            when_on_host(info.load, functools.partial(self._add_kept, info.rank_loads, droppable))
        else:
            self._add_kept(info.rank_loads, droppable, info.load)

    def add_dropped(self, chosen: Tensor, ids: Tensor) -> None:
        """Count the choices of `chosen` [E] that `ids` [T, K] no longer has."""
        total = self.dropped + (chosen.sum() - (ids >= 0).sum())
        if not is_recomputation():
            self.dropped = total

    def read_rank_loads(self, ranks: int, reader: str, reset: bool) -> list[list[int]]:
        loads = np.zeros((2, ranks), np.int64) + self.rank_loads - self.rank_marks.get(reader, 0)
        if reset:
            self.rank_marks[reader] = self.rank_loads
        return loads.tolist()

    def _add_kept(self, rank_loads: np.ndarray | None, droppable: int, counts: ArrayLike) -> None:
        load = np.asarray(counts, np.int64)
        self.kept = self.kept + load
        self.rank_loads = self.rank_loads + (load.sum() if rank_loads is None else rank_loads)
        if droppable:
            self._recent.append((droppable, int(load.sum())))
        if len(self._recent) == _PASSES_PER_CHECK:
            chosen, kept = map(sum, zip(*self._recent, strict=True))
            self._recent.clear()
            warn_if_heavy((chosen - kept) / chosen)
