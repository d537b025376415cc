"""The expert-parallel group: which rank holds which expert, its collectives and its timeout.

A backward pass starts its all-to-alls without a count message, which would make the host wait. To notice ranks that
are out of step all the same, each keeps a checksum of its all-to-alls, and the next count message carries that.
"""

import contextlib
import datetime
import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable

from ds_moe_npu.dispatch.recomputation import MAX_REMEMBERED, graph_task
from ds_moe_npu.utils import timers
from ds_moe_npu.utils.patching import replaced
from ds_moe_npu.utils.private import TORCH

# torch renamed this collective and warns about the old name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_NO_CONTEXT = contextlib.nullcontext()
# How long a rank that has left a pass half way waits to hear that all the others have too.
GRACE = datetime.timedelta(seconds=5)
_PRIME = 2**31 - 1
Ids = TypeVar("Ids", int, np.ndarray, Tensor)


class ExpertPlacement(NamedTuple):
    """The experts lie on the ranks of their group in equal, consecutive runs, as DeepSpeed's checkpoints require."""

    experts: int
    ranks: int

    @property
    def per_rank(self) -> int:
        return self.experts // self.ranks

    def held_by(self, rank: int) -> range:
        """The global ids of a rank's experts, in the order of their local ids."""
        return range(rank * self.per_rank, (rank + 1) * self.per_rank)

    def rank_of(self, ids: Ids) -> Ids:
        return ids // self.per_rank

    def local_id(self, ids: Ids) -> Ids:
        """Where on its rank each expert is."""
        return ids % self.per_rank


class ExpertGroup:
    """A process group, as one pass of one layer uses it."""

    def __init__(self, process_group: dist.ProcessGroup, label: str) -> None:
        self.process_group = process_group
        self.label = label
        self.size, self.rank = process_group.size(), process_group.rank()
        self.lockstep = _locksteps.get(process_group) or _locksteps.setdefault(
            process_group, Lockstep(process_group.group_name)
        )
        self.message = 0  # the number of this pass's count message
        self.has_exchange_to_start = False  # whether the other ranks wait for an all-to-all from this one
        self.is_blocking = False  # whether each all-to-all is waited for as it starts
        self.is_logged = timers.is_on()  # whether DeepSpeed's `comms_logger` times each all-to-all

    def global_rank(self, rank: int) -> int:
        return dist.get_global_rank(self.process_group, int(rank))

    def first_rank(self, flags: np.ndarray) -> str:
        """Name the first rank whose entry of `flags` [W] is set, for an error: "rank 5", with its global rank."""
        return f"rank {self.global_rank(np.flatnonzero(flags)[0])}"

    def next_message(self) -> int:
        """Note that a count message is about to be sent, and return the checksum that goes into it."""
        checksum = self.lockstep.next_message(self.process_group, self.label)
        self.message = self.lockstep.messages
        return checksum

    def gather(self, message: Tensor) -> Tensor:
        """All-gather a `message` [n] into [W, n]."""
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
        rows = rows.contiguous()
        into = rows.new_empty(sum(received), rows.shape[1]) if into is None else into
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

    def committed(self) -> "ExpertGroup":
        """A context for the all-to-alls that follow a count message, on which the other ranks now rely.

        If an error ends it before the last one has started, the `Lockstep` records where this rank has stopped.
        """
        return self

    def __enter__(self) -> None:
        self.has_exchange_to_start = True

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # torch ends a recomputation with this error, at the same point on all ranks.
        if error and self.has_exchange_to_start and not isinstance(error, TORCH.get("_StopRecomputationError")):
            self.lockstep.leave(f"the exchange of {self.label}")
        self.has_exchange_to_start = False

    def failure(self, error: RuntimeError) -> RuntimeError:
        return RuntimeError(
            f"{self.label}: the exchange with the other ranks failed. One of them has died, or has not run the "
            f"same forward and backward passes as this one. {error}"
        )


class Transfer:
    """An all-to-all that has been started.

    It keeps the rows that leave until the wait. HCCL holds them only weakly, and if they are freed earlier, their
    memory is not reused until the device has caught up with the host.
    """

    def __init__(self, ep_group: ExpertGroup, work: Any, leaving: Tensor, arriving: Tensor) -> None:
        self._group, self._arriving = ep_group, arriving
        self._in_flight: tuple[Any, Tensor] | None = work, leaving

    def wait(self) -> Tensor:
        """Return the rows that arrive. On an accelerator only the stream waits for them, and the host goes on."""
        if self._in_flight is not None:
            try:
                self._in_flight[0].wait()
            except RuntimeError as error:
                raise self._group.failure(error) from error
            self._in_flight = None
        return self._arriving


class Lockstep:
    """What this rank has done in one group, kept to notice when the ranks fall out of step."""

    def __init__(self, name: str) -> None:
        """`name` is the group's, and the same on all its ranks."""
        self.messages = 0  # count messages so far. A pass is known by the number of its own
        self.early_stops: deque[Any] = deque(maxlen=MAX_REMEMBERED)  # not yet compared between ranks
        self._name = name
        self._left = ""  # what this rank has left half way
        self._checksum = 0  # since the last message
        self._backward_passes: set[int] = set()  # that have used the group and not finished

    def note(self, value: int) -> None:
        """Add a step that all ranks must take in the same order to the checksum."""
        self._checksum = (self._checksum * 1_000_003 + value + 1) % _PRIME
        task = graph_task()
        if task != -1 and task not in self._backward_passes:
            self._backward_passes.add(task)
            TORCH.get("_execution_engine", Variable).queue_callback(self._end_callback(task))

    def leave(self, what: str) -> None:
        """Record that this rank has left `what` half way. That goes to the job's store, as the group may be busy."""
        self._left = self._left or what
        with contextlib.suppress(RuntimeError, ValueError):  # the store or the job has gone, so no rank will ask
            TORCH.get("_get_default_store")().set(self._stop_key(dist.get_rank()), "")

    def next_message(self, group: dist.ProcessGroup, label: str) -> int:
        """Return the checksum to send. Raise if other ranks may still be waiting in an earlier all-to-all."""
        if self._backward_passes and graph_task() == -1:
            self.leave("a backward pass")
        if self._left:
            stops = [self._stop_key(rank) for rank in dist.get_process_group_ranks(group)]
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

    def _end_callback(self, task: int) -> Callable[[], None]:
        """Make the callback for a backward pass's end. If the pass raises, autograd frees it without calling it."""

        def finish() -> None:
            self._backward_passes.discard(task)

        def dropped() -> None:
            if task in self._backward_passes:
                self.leave("a backward pass")

        weakref.finalize(finish, dropped).atexit = False
        return finish

    def _stop_key(self, rank: int) -> str:
        return f"ds_moe_npu/left/{self._name}/{self.messages}/{self._checksum}/{rank}"


_locksteps: "weakref.WeakKeyDictionary[dist.ProcessGroup, Lockstep]" = weakref.WeakKeyDictionary()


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
    """Give groups that are made inside the job's timeout. On older torch, gloo's cannot be changed afterwards."""
    assert dist.group.WORLD is not None
    return replaced(dist, "new_group", functools.partial(dist.new_group, timeout=timeout_of(dist.group.WORLD)))


def _backends(group: dist.ProcessGroup) -> list[Any]:
    """The group's back ends that have a timeout. MPI has none."""
    backends = []
    for device in TORCH.get("_device_types", group):
        backend = TORCH.get("_get_backend", group)(device)
        with contextlib.suppress(AttributeError, RuntimeError):
            if backend.options is not None:
                backends.append(backend)
    return backends
