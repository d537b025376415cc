"""The wire format: a token travels once to each rank that has experts for it, and one summed row comes back."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.backends.interface import Backend
from ds_moe_npu.backends.values import Layout
from ds_moe_npu.clock import Clock
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.link import Link, Transfer
from ds_moe_npu.dispatch.plan import ExchangePlan, part_of_token


class Wire(NamedTuple):
    """One step's routes between the ranks. Backward uses the same ones, for gradients."""

    backend: Backend
    link: Link
    clock: Clock
    layout: Layout  # the rows that leave, by chunk and then by rank
    sent: np.ndarray  # [chunks, W] tokens
    received: np.ndarray  # [chunks, W] tokens
    sizes: np.ndarray  # [chunks, e] rows for each expert here

    @classmethod
    def lay(cls, batch: Batch, link: Link, plan: ExchangePlan, chunks: int, *, to_self: bool) -> "Wire":
        """Cut the plan into `chunks`. Unless `to_self`, the tokens for this rank's own experts are left out."""

        def joined(counts: np.ndarray) -> np.ndarray:
            counts = counts.reshape(chunks, -1, *counts.shape[1:]).sum(axis=1)
            if not to_self:
                counts[:, link.rank] = 0
            return counts

        ranks, sent = plan.destinations, joined(plan.tokens_sent)
        stays = ranks < 0 if to_self else (ranks < 0) | (ranks == link.rank)
        keys = (ranks + part_of_token(ranks.shape[0], chunks, ranks.device) * link.size).masked_fill(stays, -1)
        layout = batch.backend.sort_slots(keys, sent.ravel().tolist())
        sizes = joined(plan.slots_received).sum(axis=1)
        return cls(batch.backend, link, batch.clock, layout, sent, joined(plan.tokens_received), sizes)

    def send(self, tokens: Tensor) -> list[Transfer]:
        """Start sending each of `tokens` [T, width] to its ranks: one transfer per chunk."""
        chunks = self.backend.gather_rows(tokens, self.layout).split(self.sent.sum(axis=1).tolist())
        splits = zip(chunks, self.sent.tolist(), self.received.tolist(), strict=True)
        return [self.link.exchange(rows, sent, received) for rows, sent, received in splits]

    def send_routes(self, ids: Tensor, weights: Tensor) -> list[Transfer]:
        """The same for each token's K ids and K weights. They travel as one fp32 row, in which ids are exact."""
        return self.send(torch.cat([ids.float(), weights], dim=1))

    def receive_routes(self, transfer: Transfer) -> tuple[Tensor, Tensor]:
        """Local ids and weights of the tokens that arrive."""
        ids, weights = transfer.wait().chunk(2, dim=1)
        return self.local_ids(ids.long()), weights.contiguous()

    def local_ids(self, ids: Tensor) -> Tensor:
        """Global ids as this rank's own, and -1 for the experts of other ranks."""
        experts = self.sizes.shape[1]
        ids = ids - self.link.rank * experts
        return ids.masked_fill((ids < 0) | (ids >= experts), -1)

    def bytes_sent(self, batch: Batch) -> int:
        """What a forward pass sends to other ranks: tokens with their routes, and the answers to theirs."""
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
