"""The wire format: a token travels once to each rank that has experts for it, and one summed row comes back."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.backends.interface import Backend
from ds_moe_npu.backends.values import Layout, keys_of
from ds_moe_npu.clock import Clock
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.link import Link, Transfer
from ds_moe_npu.dispatch.plan import ExchangePlan, by_part


class Wire(NamedTuple):
    """Where one step's tokens go. Backward sends their gradients the same way."""

    backend: Backend
    link: Link
    clock: Clock
    layout: Layout  # the rows that leave, by chunk and then by rank
    sent: np.ndarray  # [chunks, W] tokens
    received: np.ndarray  # [chunks, W] tokens
    sizes: np.ndarray  # [chunks, e] rows for each expert here
    held: range  # the global ids of those experts
    to_self: bool  # whether the tokens for these experts take the wire too

    @classmethod
    def open(
        cls, batch: Batch, link: Link, plan: ExchangePlan, chunks: int, *, to_self: bool
    ) -> tuple["Wire", list[Transfer]]:
        """Cut the plan into `chunks`, and start sending each token's K ids and K weights to its ranks.

        These travel as one fp32 row, in which ids are exact. `receive_routes` takes each of the transfers.
        """

        def joined(counts: np.ndarray) -> np.ndarray:
            counts = counts.reshape(chunks, -1, *counts.shape[1:]).sum(axis=1)
            if not to_self:
                counts[:, link.rank] = 0
            return counts

        with batch.clock.phase("dispatch"):
            keys, sent, nowhere = plan.destinations, joined(plan.tokens_sent), chunks * link.size
            keys = keys_of(keys, nowhere) if to_self else keys.masked_fill((keys < 0) | (keys == link.rank), nowhere)
            if chunks > 1:
                keys = keys + by_part(len(keys), chunks, link.size, (0,), keys.device)[0]
            routes = torch.cat([plan.ids.float(), batch.weights.detach()], dim=1)
            routes, layout = batch.backend.permute(routes, keys, sent.ravel().tolist())
            received, sizes = joined(plan.tokens_received), joined(plan.slots_received).sum(axis=1)
            held = plan.placement.held_by(link.rank)[: sizes.shape[1]]
            wire = cls(batch.backend, link, batch.clock, layout, sent, received, sizes, held, to_self)
            return wire, wire._start(routes)

    def send(self, tokens: Tensor) -> list[Transfer]:
        """Start sending each of `tokens` [T, width] to its ranks: one transfer per chunk."""
        return self._start(self.backend.gather_rows(tokens, self.layout))

    def _start(self, rows: Tensor) -> list[Transfer]:
        # The chunks arrive side by side, so that a back end can treat them as one matrix without a copy.
        arrivals = rows.new_empty(int(self.received.sum()), rows.shape[1]).split(self.received.sum(axis=1).tolist())
        chunks = rows.split(self.sent.sum(axis=1).tolist()), self.sent.tolist(), self.received.tolist(), arrivals
        return [self.link.exchange(*chunk) for chunk in zip(*chunks, strict=True)]

    def receive_routes(self, transfer: Transfer) -> tuple[Tensor, Tensor]:
        """The keys and weights of a `Piece`, for the tokens of one chunk."""
        ids, weights = transfer.wait().chunk(2, dim=1)
        return self.local_keys(ids.int()), weights.contiguous()

    def local_keys(self, ids: Tensor) -> Tensor:
        return keys_of(ids - self.held.start, len(self.held))

    def bytes_sent(self, batch: Batch) -> int:
        """What a forward pass sends to other ranks: tokens with their routes, and the replies to theirs."""
        sent, received = (int(n.sum() - n[:, self.link.rank].sum()) for n in (self.sent, self.received))
        hidden, k = batch.tokens.shape[1], batch.ids.shape[1]
        return sent * (hidden * batch.tokens.dtype.itemsize + 8 * k) + received * hidden * batch.experts.dtype.itemsize


class Replies:
    """The way back: one row for each token that arrived, chunk after chunk, summed where the token came from."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._rows: Tensor | None = None
        self._transfers: list[Transfer] = []

    def send(self, rows: Tensor) -> "Replies":
        """Start returning the next chunk."""
        wire, chunk = self._wire, len(self._transfers)
        if self._rows is None:
            self._rows = rows.new_empty(int(wire.sent.sum()), rows.shape[1])
        into = self._rows.narrow(0, int(wire.sent[:chunk].sum()), int(wire.sent[chunk].sum()))
        self._transfers.append(wire.link.exchange(rows, wire.received[chunk].tolist(), wire.sent[chunk].tolist(), into))
        return self

    def collect(self) -> Tensor:
        """Wait for all chunks: [T, width]."""
        assert self._rows is not None
        for transfer in self._transfers:
            transfer.wait()
        return self._wire.backend.sum_rows(self._rows, self._wire.layout)
