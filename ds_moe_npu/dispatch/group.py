"""The collectives of one expert-parallel group. A failure among them names the layer."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from ds_moe_npu.dispatch import comms_log
from ds_moe_npu.dispatch.lockstep import lockstep_of
from ds_moe_npu.private import TORCH

# torch renamed this collective and warns about the old name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_NO_CONTEXT = contextlib.nullcontext()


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
        self.is_logged = comms_log.is_on()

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
        with comms_log.recorded() if self.is_logged else _NO_CONTEXT:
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
