"""Token dispatch and combine.

1. A token travels once to each rank that has experts for it. The tokens go in chunks, with one all-to-all for each.
2. Its K expert ids and K weights travel ahead of it, in one all-to-all for all chunks. They are fp32, which holds ids
   exactly.
3. The receiver adds up what its experts make of the token, and one row comes back.
4. The sender adds up the rows of each token.

Backward sends the output's gradient as in 1, and returns the gradients of the tokens and of the weights as in 3.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.counts import RowCounts, offsets_by_part
from ds_moe_npu.dispatch.deferred import raise_if_any, when_on_host
from ds_moe_npu.dispatch.group import ExpertGroup, Transfer
from ds_moe_npu.dispatch.recomputation import routing_changed
from ds_moe_npu.kernels.indices import Permutation, interleave


class TokenExchange:
    """One pass's token dispatch. Call `send_routes`, then `dispatch`, then `routes_of` for each chunk.

    Args:
        dtype: that the tokens travel in.
        to_self: whether the tokens for this rank's experts take the all-to-all too. If not, they are `own_chunks`.
    """

    permutation: Permutation  # of the rows that leave, by chunk and then by rank. `send_routes` makes it
    rerouted: Tensor | None = None  # [1] bool: whether a recomputation's ids differ from those that were sent

    def __init__(
        self, batch: Batch, ep_group: ExpertGroup, counts: RowCounts, chunks: int, dtype: torch.dtype, *, to_self: bool
    ) -> None:
        self.backend, self.ep_group, self.dtype = batch.backend, ep_group, dtype
        self._counts, self._to_self = counts, to_self
        by_chunk = []
        for by_part in (counts.tokens_sent, counts.tokens_received, counts.slots_received):
            by_chunk.append(by_part.reshape(chunks, -1, *by_part.shape[1:]).sum(axis=1))
            if not to_self:
                by_chunk[-1][:, ep_group.rank] = 0
        sent, received, slots = by_chunk
        self.sent: list[list[int]] = sent.tolist()  # [chunks, W] tokens
        self.received: list[list[int]] = received.tolist()
        self._all_sent, self._all_received = sent.sum(axis=0).tolist(), received.sum(axis=0).tolist()  # [W]
        self.rows_sent, self._rows_received = sent.sum(axis=1).tolist(), received.sum(axis=1).tolist()  # [chunks]
        self._tokens_per_expert = slots.sum(axis=1).tolist()  # [chunks, e]
        self._arriving_routes: Transfer | None = None
        self._routes: list[tuple[Tensor, Tensor]] = []

    def send_routes(self, weights: Tensor) -> None:
        """Start sending the ids and `weights`. A recomputation has those of its first pass, and sends none."""
        if self._routes:
            return
        chunks, ranks, destinations = len(self.sent), self.ep_group.size, self._counts.destinations
        if not self._to_self:
            destinations = destinations.masked_fill(destinations == self.ep_group.rank, chunks * ranks)
        if chunks > 1:
            destinations = destinations + offsets_by_part(len(weights), chunks, (ranks,), (0,), weights.device)[0]
        routes, counts = torch.cat([self._counts.ids, weights], dim=1), list(chain(*self.sent))
        routes, self.permutation = self.backend.sort_and_permute(routes, destinations.int(), counts)
        routes = interleave(routes.split(self.rows_sent), self.sent)
        self._arriving_routes = self.ep_group.exchange(routes, self._all_sent, self._all_received)

    def dispatch(self, tokens: Tensor) -> list[Transfer]:
        """Start sending `tokens` [T, width] to their ranks: one transfer for each chunk."""
        leaving = self.backend.permute(tokens, self.permutation).split(self.rows_sent)
        # The chunks arrive side by side, so that a back end can treat them as one matrix without a copy.
        arriving = tokens.new_empty(sum(self._all_received), tokens.shape[1]).split(self._rows_received)
        return list(map(self.ep_group.exchange, leaving, self.sent, self.received, arriving))

    def routes_of(self, chunk: int) -> tuple[Tensor, Tensor, list[int]]:
        """The local expert ids and the weights of the tokens that arrive in a chunk, and each expert's rows."""
        if self._arriving_routes is not None:
            ids, weights = _by_chunk(self._arriving_routes.wait(), self.received).chunk(2, dim=1)
            lengths, self._arriving_routes = self._rows_received, None
            expert_ids = self._counts.local_ids(ids, self.ep_group.rank)
            self._routes = list(zip(expert_ids.split(lengths), weights.contiguous().split(lengths), strict=True))
        return *self._routes[chunk], self._tokens_per_expert[chunk]

    def return_routing_grads(self, grads: Sequence[Tensor]) -> Callable[[], Tensor]:
        """Start returning the routing weights' gradients. Returns a function that waits for this rank's [T, K].

        After a recomputation, one more row to each rank says whether this rank's router has chosen other experts.
        """
        ep_group, ranks, leaving, arriving = self.ep_group, self.ep_group.size, self.received, self.sent
        if self._counts.agreement.least.reuse:
            rerouted, self.rerouted = grads[0].new_zeros(1) if self.rerouted is None else self.rerouted.float(), None
            grads = [*grads, rerouted.expand(ranks, grads[0].shape[1])]
            leaving, arriving = [*leaving, [1] * ranks], [*arriving, [1] * ranks]
        sent, received = [list(map(sum, zip(*each, strict=True))) for each in (leaving, arriving)]
        transfer = ep_group.exchange(interleave(grads, leaving), sent, received)

        def rerouting_error(flags: np.ndarray) -> RuntimeError:
            return routing_changed(f"{ep_group.label}, {ep_group.first_rank(flags)}")

        def receive() -> Tensor:
            rows = _by_chunk(transfer.wait(), arriving)
            if len(flags := rows[self.permutation.rows :, 0]):
                when_on_host(flags.clone(), functools.partial(raise_if_any, rerouting_error))
            return self.backend.unpermute(rows[: self.permutation.rows], self.permutation)

        return receive

    def bytes_sent(self, batch: Batch) -> int:
        """What a forward pass sends to other ranks: tokens with their routes, and the results for theirs."""
        me, hidden, k = self.ep_group.rank, batch.tokens.shape[1], batch.ids.shape[1]
        sent, received = sum(self._all_sent) - self._all_sent[me], sum(self._all_received) - self._all_received[me]
        return sent * (hidden * self.dtype.itemsize + 8 * k) + received * hidden * batch.dtype.itemsize


class Combine:
    """One pass's combine: `send` a row back for each token that arrived, chunk after chunk, and then `finish`."""

    def __init__(self, exchange: TokenExchange) -> None:
        self._exchange = exchange
        self._transfers: list[Transfer] = []

    def send(self, rows: Tensor) -> None:
        """Start returning the next chunk."""
        exchange, chunk = self._exchange, len(self._transfers)
        if chunk == 0:
            self._rows = rows.new_empty(exchange.permutation.rows, rows.shape[1])
            self._chunks = self._rows.split(exchange.rows_sent)
        counts = exchange.received[chunk], exchange.sent[chunk]
        self._transfers.append(exchange.ep_group.exchange(rows, *counts, self._chunks[chunk]))
        if len(self._transfers) == len(self._chunks):
            exchange.ep_group.has_exchange_to_start = False

    def finish(self) -> Tensor:
        """Wait for all chunks, and add up each token's rows: [T, width]."""
        for transfer in self._transfers:
            transfer.wait()
        return self._exchange.backend.unpermute(self._rows, self._exchange.permutation)


def _by_chunk(rows: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
    """From rows that lie by rank and then by chunk to the opposite order. `counts` is [chunks, W]."""
    if len(counts) == 1:
        return rows
    by_rank = list(zip(*counts, strict=True))
    return interleave(rows.split(list(map(sum, by_rank))), by_rank)
