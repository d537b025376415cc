"""Whether a rank is in step with the others of its group.

Backward passes exchange rows unannounced, as comparing notes first would make the host wait. So each rank keeps a
checksum of the exchanges that it has started, and the next count message carries that.
"""

import contextlib
import datetime
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.autograd import Variable

from ds_moe_npu.dispatch.recomputation import REMEMBERED, graph_task
from ds_moe_npu.private import TORCH

# How long a rank that has left a pass half way waits to hear that all the others have too.
GRACE = datetime.timedelta(seconds=5)
_PRIME = 2**31 - 1


class Lockstep:
    """One rank's record for one group."""

    def __init__(self, name: str) -> None:
        """`name` is the group's, and the same on all its ranks."""
        self.messages = 0  # count messages so far. A pass is known by the number of its own
        self.early_stops: deque[Any] = deque(maxlen=REMEMBERED)  # those that the ranks have not compared yet
        self._name = name
        self._left = ""  # what this rank has left half way
        self._checksum = 0  # since the last message
        self._backward_passes: set[int] = set()  # that have used the group and not finished

    def note(self, value: int) -> None:
        """Something that all ranks must do in the same order."""
        self._checksum = (self._checksum * 1_000_003 + value + 1) % _PRIME
        task = graph_task()
        if task != -1 and task not in self._backward_passes:
            self._backward_passes.add(task)
            TORCH.get("_execution_engine", Variable).queue_callback(self._at_the_end_of(task))

    def leave(self, what: str) -> None:
        """Say where this rank has stopped. That goes through the job's store, as the group may be busy."""
        self._left = self._left or what
        with contextlib.suppress(RuntimeError, ValueError):  # the store or the job has gone, so no rank will ask
            TORCH.get("_get_default_store")().set(self._stop_of(dist.get_rank()), "")

    def next_message(self, group: dist.ProcessGroup, label: str) -> int:
        """The checksum to send. Raises if other ranks may still be waiting in an earlier exchange."""
        if self._backward_passes and graph_task() == -1:
            self.leave("a backward pass")
        if self._left:
            stops = [self._stop_of(rank) for rank in dist.get_process_group_ranks(group)]
            try:
                TORCH.get("_get_default_store")().wait(stops, GRACE)
            except RuntimeError:
                raise RuntimeError(
                    f"{label}: an earlier error made this rank leave {self._left} half way, and the other ranks have "
                    "not left it at the same point. They would take what it sends now for the rest of that pass, so "
                    "it cannot go on. Restart the job from a checkpoint."
                ) from None
            self._left = ""
            self._backward_passes.clear()
        self.messages += 1
        checksum, self._checksum = self._checksum, 0
        return checksum

    def _at_the_end_of(self, task: int) -> Callable[[], None]:
        """If anything in the pass raises, autograd drops this callback without calling it."""

        def finish() -> None:
            self._backward_passes.discard(task)

        def dropped() -> None:
            if task in self._backward_passes:
                self.leave("a backward pass")

        weakref.finalize(finish, dropped).atexit = False
        return finish

    def _stop_of(self, rank: int) -> str:
        return f"ds_moe_npu/left/{self._name}/{self.messages}/{self._checksum}/{rank}"


_records: "weakref.WeakKeyDictionary[dist.ProcessGroup, Lockstep]" = weakref.WeakKeyDictionary()


def lockstep_of(group: dist.ProcessGroup) -> Lockstep:
    return _records.get(group) or _records.setdefault(group, Lockstep(group.group_name))
