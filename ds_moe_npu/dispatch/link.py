"""The collectives of one expert-parallel group. A failure among them names the layer."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor


class Link:
    def __init__(self, group: dist.ProcessGroup, label: str) -> None:
        self.group = group
        self.label = label
        self.size = dist.get_world_size(group)
        self.rank = dist.get_rank(group)

    def global_rank(self, rank: int) -> int:
        return dist.get_global_rank(self.group, int(rank))

    def first(self, flags: np.ndarray) -> str:
        """The first rank whose entry of `flags` [W] is set, as the user knows it."""
        return f"rank {self.global_rank(np.flatnonzero(flags)[0])}"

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
        with self.naming_failures():
            work = dist.all_to_all_single(
                into, rows.contiguous(), list(received), list(sent), self.group, async_op=True
            )
        return Transfer(self, work, into)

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
