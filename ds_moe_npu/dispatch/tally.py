"""Adding up a layer's routing statistics without waiting for the device."""

from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
from torch import Tensor

from ds_moe_npu.dispatch.recomputation import is_recomputation
from ds_moe_npu.log import warn_once

# A fresh gate drops about a fifth of the tokens at the default capacity, and soon less.
_HEAVY_SHARE = 0.25
_PASSES_PER_LOOK = 50


def warn_if_heavy(share_dropped: float) -> None:
    if share_dropped > _HEAVY_SHARE:
        warn_once(
            f"an MoE layer drops more than {_HEAVY_SHARE:.0%} of its tokens' choices; routing_stats(model) shows "
            "which. Raise capacity_factor, or set drop_tokens to false, which pads nothing here."
        )


class Tally:
    """Totals over all forward passes in training. Each reader keeps its own mark in them."""

    # [2, W], as in an `Outcome`, and the readers' marks. An earlier release's pickle has neither.
    rank_loads: np.ndarray | int = 0
    rank_marks: Mapping[str, np.ndarray | int] = MappingProxyType({})

    def __init__(self) -> None:
        self.load: Tensor | None = None  # [E] int64: choices, before dropping
        self.dropped: Tensor | int = 0
        self.bytes_sent = 0
        self.marks: dict[str, Tensor] = {}
        self._recent: list[tuple[int, int]] = []

    def add(self, load: Tensor, bytes_sent: int, rank_loads: np.ndarray | None) -> None:
        """Count one forward pass."""
        total = load.long() + (0 if self.load is None else self.load.to(load.device))
        if not is_recomputation():
            self.load = total
            self.bytes_sent += bytes_sent
            self.rank_loads = self.rank_loads + (0 if rank_loads is None else rank_loads)

    def read_rank_loads(self, ranks: int, reader: str, reset: bool) -> list[list[int]]:
        loads = np.zeros((2, ranks), np.int64) + self.rank_loads - self.rank_marks.get(reader, 0)
        if reset:
            self.rank_marks = {**self.rank_marks, reader: self.rank_loads}
        return loads.tolist()

    def add_dropped(self, load: Tensor, ids: Tensor) -> None:
        """Count the choices of `load` that `ids` [T, K] no longer has."""
        total = self.dropped + (load.sum() - (ids >= 0).sum())
        if not is_recomputation():
            self.dropped = total

    def watch_dropping(self, chosen: int, kept: int) -> None:
        """Warn of heavy dropping, from counts that the host has anyway."""
        self._recent.append((chosen, kept))
        if len(self._recent) == _PASSES_PER_LOOK:
            chosen, kept = map(sum, zip(*self._recent, strict=True))
            self._recent.clear()
            warn_if_heavy((chosen - kept) / max(chosen, 1))
