"""The collectives of one expert-parallel group. A failure among them names the layer."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from ds_moe_npu.dispatch import comms_log
from ds_moe_npu.dispatch.lockstep import lockstep_of
from ds_moe_npu.private import TORCH


class Link:
    def __init__(self, group: dist.ProcessGroup, label: str) -> None:
        self.group = group
        self.label = label
        self.size = dist.get_world_size(group)
        self.rank = dist.get_rank(group)
        self.lockstep = lockstep_of(group)
        self.message = 0  # the count message on which this link's exchanges rest
        self.owes = False  # whether the other ranks are waiting for exchanges that this one has yet to start

    def global_rank(self, rank: int) -> int:
        return dist.get_global_rank(self.group, int(rank))

    def first(self, flags: np.ndarray) -> str:
        """The first rank whose entry of `flags` [W] is set, as the user knows it."""
        return f"rank {self.global_rank(np.flatnonzero(flags)[0])}"

    def next_message(self) -> int:
        """Called just before a count message is sent. Gives the checksum that goes into it."""
        checksum = self.lockstep.next_message(self.group, self.label)
        self.message = self.lockstep.messages
        return checksum

    def gather(self, message: Tensor) -> Tensor:
        """Every rank's `message` [n], as [W, n]."""
        table = message.new_empty(self.size * message.shape[0])
        with self.naming_failures():
            _all_gather(table, message, group=self.group)
        return table.view(self.size, -1)

    def exchange(
        self, rows: Tensor, sent: Sequence[int], received: Sequence[int], into: Tensor | None = None
    ) -> "Transfer":
        """Start an all-to-all: `sent[r]` consecutive rows go to rank r, and `received[r]` come from it."""
        if into is None:
            into = rows.new_empty(sum(received), rows.shape[1])
        arguments = into, rows.contiguous(), list(received), list(sent), self.group
        with self.starting():
            if comms_log.is_on():
                with comms_log.recorded():
                    (work := dist.all_to_all_single(*arguments, async_op=True)).wait()
            else:
                work = dist.all_to_all_single(*arguments, async_op=True)
        return Transfer(self, work, into)

    def starting(self) -> contextlib.AbstractContextManager[None]:
        """Around the start of each collective that carries rows."""
        self.lockstep.note(self.lockstep.messages - self.message)
        return self.naming_failures()

    @contextlib.contextmanager
    def committed(self) -> Iterator[None]:
        """Around what follows a count message. The other ranks now rely on this one to make all its exchanges."""
        self.owes = True
        try:
            yield
        except BaseException as error:
            # That is how torch ends a recomputation, after the last exchange.
            if self.owes and not isinstance(error, TORCH.get("_StopRecomputationError")):
                self.lockstep.leave(f"the exchange of {self.label}")
            raise
        finally:
            self.owes = False

    @contextlib.contextmanager
    def naming_failures(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"{self.label}: the exchange with the other ranks failed. One of them has died, or has not run the "
                f"same forward and backward passes as this one. {error}"
            ) from error


class Transfer:
    """Rows on their way."""

    def __init__(self, link: Link, work: Any, rows: Tensor) -> None:
        self._link, self._work, self._rows = link, work, rows

    def wait(self) -> Tensor:
        """On an accelerator this orders the stream after the transfer, and the host goes on."""
        with self._link.naming_failures():
            self._work.wait()
        return self._rows


# torch renamed this collective and warns about the old name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
