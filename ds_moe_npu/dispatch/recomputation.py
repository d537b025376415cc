"""Activation checkpointing, under which a forward pass runs again inside the backward pass.

The reentrant kind builds a new graph, so it may route as it likes. The other kind puts the recomputed tensors into the
first pass's graph, whose row counts they must fit.

Its selective form saves some operators' results, and hands them back by their order. So a recomputation runs the same
operators as the first pass, even those whose results it drops. And a forward pass writes in place only into new memory,
from `empty` or `zeros`.
"""

import functools
import inspect
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from ds_moe_npu.private import TORCH

T = TypeVar("T")
_REMEMBERED = 4096  # passes of one layer, far more than ever wait for their backward pass


def is_recomputation() -> bool:
    """Whether this forward pass runs inside a backward pass, as under every kind of activation checkpointing."""
    return TORCH.get("_current_graph_task_id")() != -1


def cached_unseen(size: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """A cache whose misses no dispatch mode sees. Selective checkpointing wants the same operators in both passes."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @functools.lru_cache(size)
        @functools.wraps(function)
        def unseen(*args: Any) -> T:
            with TORCH.get("_disable_current_modes")():
                return function(*args)

        return unseen

    return decorate


class RowCounts:
    """The counts of one layer's latest passes that needed gradients. All ranks of its group have the same."""

    def __init__(self) -> None:
        self._digests: deque[int] = deque(maxlen=_REMEMBERED)

    def add(self, counts: bytes, label: str) -> None:
        """Raise if this pass is to stand in for an earlier one, and none had these counts."""
        if not (is_recomputation() and _is_unpacking()):
            self._digests.appendleft(hash(counts))
        elif self._digests and hash(counts) not in self._digests:
            raise RuntimeError(
                f"{label}: the routing has changed between the forward pass and its recomputation under activation "
                "checkpointing. Something before the router is not repeatable, such as random numbers that are not "
                "restored, or a kernel whose rounding varies. Make it repeatable, or pass use_reentrant=True."
            )


def _is_unpacking() -> bool:
    """Whether torch's or DeepSpeed's hook for saved tensors has started this pass."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        if frame.f_code.co_name in ("unpack_hook", "checkpoint_unpack"):
            return True
    return False
