"""The expert-parallel group: its collectives, its timeout, and noticing a rank that is out of step.

Backward passes exchange rows unannounced, as comparing notes first would make the host wait. So each rank keeps a
checksum of the exchanges that it has started, and the next count message carries that.
"""

import contextlib
import datetime
import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable

from ds_moe_npu.dispatch.recomputation import REMEMBERED, graph_task
from ds_moe_npu.utils import timers
from ds_moe_npu.utils.patching import replaced
from ds_moe_npu.utils.private import TORCH

# torch renamed this collective and warns about the old name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_NO_CONTEXT = contextlib.nullcontext()
# How long a rank that has left a pass half way waits to hear that all the others have too.
GRACE = datetime.timedelta(seconds=5)
_PRIME = 2**31 - 1


class ExpertGroup:
    """A process group, as one pass of one layer uses it."""

    def __init__(self, process_group: dist.ProcessGroup, label: str) -> None:
        self.process_group = process_group
        self.label = label
        self.size, self.rank = process_group.size(), process_group.rank()
        self.lockstep = lockstep_of(process_group)
        self.message = 0  # the count message on which this pass's exchanges rest
        self.has_exchange_to_start = (
            False  # whether the other ranks are waiting for one that this rank has yet to start
        )
        self.is_blocking = False  # whether each all-to-all is waited for as it starts
        self.is_logged = timers.is_on()

    def global_rank(self, rank: int) -> int:
        return dist.get_global_rank(self.process_group, int(rank))

    def first(self, flags: np.ndarray) -> str:
        """The first rank whose entry of `flags` [W] is set, as the user knows it."""
        return f"rank {self.global_rank(np.flatnonzero(flags)[0])}"

    def next_message(self) -> int:
        """Called just before a count message is sent. Gives the checksum that goes into it."""
        checksum = self.lockstep.next_message(self.process_group, self.label)
        self.message = self.lockstep.messages
        return checksum

    def gather(self, message: Tensor) -> Tensor:
        """Every rank's `message` [n], as [W, n]."""
        table = message.new_empty(self.size * message.shape[0])
        try:
            _all_gather(table, message, group=self.process_group)
        except RuntimeError as error:
            raise self.failure(error) from error
        return table.view(self.size, -1)

    def exchange(
        self, rows: Tensor, sent: Sequence[int], received: Sequence[int], into: Tensor | None = None
    ) -> "Transfer":
        """Start an all-to-all: `sent[r]` consecutive rows go to rank r, and `received[r]` come from it."""
        rows, into = rows.contiguous(), rows.new_empty(sum(received), rows.shape[1]) if into is None else into
        arguments = into, rows, list(received), list(sent), self.process_group
        self.lockstep.note(self.lockstep.messages - self.message)
        with timers.recorded() if self.is_logged else _NO_CONTEXT:
            try:
                transfer = Transfer(self, dist.all_to_all_single(*arguments, async_op=True), rows, into)
            except RuntimeError as error:
                raise self.failure(error) from error
            if self.is_blocking or self.is_logged:
                transfer.wait()
        return transfer

    def run_fused(self, operator: Callable[..., Any], *arguments: Any) -> Any:
        """Call an operator that has an all-to-all inside, and takes the process group first."""
        self.lockstep.note(self.lockstep.messages - self.message)
        try:
            return operator(self.process_group, *arguments)
        except RuntimeError as error:
            raise self.failure(error) from error

    def committed(self) -> "_Commitment":
        """Around what follows a count message. The other ranks now rely on this one to make all its exchanges."""
        return _Commitment(self)

    def failure(self, error: RuntimeError) -> RuntimeError:
        return RuntimeError(
            f"{self.label}: the exchange with the other ranks failed. One of them has died, or has not run the "
            f"same forward and backward passes as this one. {error}"
        )


class _Commitment:
    def __init__(self, ep_group: ExpertGroup) -> None:
        self._group = ep_group

    def __enter__(self) -> None:
        self._group.has_exchange_to_start = True

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # All ranks get that error of torch's at the same point. It is how a recomputation ends.
        if error and self._group.has_exchange_to_start and not isinstance(error, TORCH.get("_StopRecomputationError")):
            self._group.lockstep.leave(f"the exchange of {self._group.label}")
        self._group.has_exchange_to_start = False


class Transfer:
    """Rows on their way.

    It keeps the rows that leave until the wait. HCCL's work holds them only weakly, and if they are gone by then, their
    memory is not reused until the device has caught up with the host.
    """

    def __init__(self, ep_group: ExpertGroup, work: Any, leaving: Tensor, arriving: Tensor) -> None:
        self._group, self._arriving = ep_group, arriving
        self._in_flight: tuple[Any, Tensor] | None = work, leaving

    def wait(self) -> Tensor:
        """On an accelerator this orders the stream after the transfer, and the host goes on."""
        if self._in_flight is not None:
            try:
                self._in_flight[0].wait()
            except RuntimeError as error:
                raise self._group.failure(error) from error
            self._in_flight = None
        return self._arriving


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


def timeout_of(group: dist.ProcessGroup) -> datetime.timedelta:
    options = (backend.options for backend in _backends(group))
    return min((TORCH.get("_timeout", each) for each in options), default=dist.default_pg_timeout)


def inherit_timeout(group: dist.ProcessGroup, parent: dist.ProcessGroup | None = None) -> None:
    """Give `group` the timeout of `parent`, by default the job's."""
    parent = parent or dist.group.WORLD
    assert parent is not None
    timeout = timeout_of(parent)
    if timeout == timeout_of(group):
        return
    for backend in _backends(group):
        if isinstance(backend, dist.ProcessGroupGloo):
            TORCH.get("_set_default_timeout", backend)(timeout)
        else:  # NCCL and HCCL read it for each collective
            TORCH.set("_timeout", backend.options, timeout)


def for_new_groups() -> contextlib.AbstractContextManager[None]:
    """Groups that are made inside start with the job's timeout. On older torch, gloo's cannot be changed afterwards."""
    assert dist.group.WORLD is not None
    return replaced(dist, "new_group", functools.partial(dist.new_group, timeout=timeout_of(dist.group.WORLD)))


def _backends(group: dist.ProcessGroup) -> list[Any]:
    """Those that have a timeout, as MPI does not."""
    backends = []
    for device in TORCH.get("_device_types", group):
        backend = TORCH.get("_get_backend", group)(device)
        with contextlib.suppress(AttributeError, RuntimeError):
            if backend.options is not None:
                backends.append(backend)
    return backends
