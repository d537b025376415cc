"""Token dispatch and combine.

1. A token travels once to each rank that has experts for it. The tokens go in chunks, with one all-to-all for each.
2. Its K expert ids and K weights travel ahead of it, in one all-to-all for all chunks. They are fp32, which holds ids
   exactly.
3. The receiver adds up what its experts make of the token, and one row comes back.
4. The sender adds up the rows of each token.

Backward sends the output's gradient as in 1, and returns the gradients of the tokens and of the weights as in 3.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.counts import RowCounts, offsets_by_part
from ds_moe_npu.dispatch.group import ExpertGroup, Transfer
from ds_moe_npu.kernels.indices import Permutation


class TokenExchange:
    """Where one pass's tokens go.

    Args:
        dtype: that the tokens travel in.
        to_self: whether the tokens for this rank's experts take the all-to-all too.
        blocking: whether each all-to-all is waited for as it starts.
    """

    _permutation: Permutation  # of the rows that leave, by chunk and then by rank. `send_routes` makes it

    def __init__(
        self,
        batch: Batch,
        ep_group: ExpertGroup,
        counts: RowCounts,
        chunks: int,
        dtype: torch.dtype,
        *,
        to_self: bool,
        blocking: bool,
    ) -> None:
        self._backend, self.ep_group, self._counts = batch.backend, ep_group, counts
        self.dtype, self._to_self, self._blocking = dtype, to_self, blocking
        by_chunk = []
        for by_part in (counts.tokens_sent, counts.tokens_received, counts.slots_received):
            by_chunk.append(by_part.reshape(chunks, -1, *by_part.shape[1:]).sum(axis=1))
            if not to_self:
                by_chunk[-1][:, ep_group.rank] = 0
        self.sent, self.received, slots = by_chunk  # the first two are [chunks, W]
        self._tokens_per_expert = slots.sum(axis=1).tolist()
        self._arriving_routes: Transfer | None = None
        self._routes: list[tuple[Tensor, Tensor]] = []

    def send_routes(self, weights: Tensor) -> None:
        """Start sending the ids and `weights`. A recomputation has those of its first pass, and sends none."""
        if self._routes:
            return
        (chunks, ranks), destinations = self.sent.shape, self._counts.destinations
        if not self._to_self:
            destinations = destinations.masked_fill(destinations == self.ep_group.rank, self.sent.size)
        if chunks > 1:
            destinations = destinations + offsets_by_part(len(weights), chunks, (ranks,), (0,), weights.device)[0]
        routes = torch.cat([self._counts.ids, weights], dim=1)
        routes, self._permutation = self._backend.sort_and_permute(
            routes, destinations.int(), self.sent.ravel().tolist()
        )
        self._arriving_routes = self.start(
            _transposed(routes, self.sent), self.sent.sum(axis=0), self.received.sum(axis=0)
        )

    def dispatch(self, tokens: Tensor) -> list[Transfer]:
        """Start sending `tokens` [T, width] to their ranks: one transfer for each chunk."""
        rows, lengths = self._backend.permute(tokens, self._permutation), self.received.sum(axis=1).tolist()
        # The chunks arrive side by side, so that a back end can treat them as one matrix without a copy.
        arrivals = rows.new_empty(sum(lengths), rows.shape[1]).split(lengths)
        return list(map(self.start, rows.split(self.sent.sum(axis=1).tolist()), self.sent, self.received, arrivals))

    def routes_of(self, chunk: int) -> tuple[Tensor, Tensor, list[int]]:
        """The local expert ids and the weights of the tokens that arrive in a chunk, and each expert's rows."""
        if self._arriving_routes is not None:
            ids, weights = _transposed(self._arriving_routes.wait(), self.received.T).chunk(2, dim=1)
            lengths, self._arriving_routes = self.received.sum(axis=1).tolist(), None
            expert_ids = self._counts.local_ids(ids, self.ep_group.rank)
            self._routes = list(zip(expert_ids.split(lengths), weights.contiguous().split(lengths), strict=True))
        return *self._routes[chunk], self._tokens_per_expert[chunk]

    def return_weight_grads(self, grads: Sequence[Tensor]) -> Callable[[], Tensor]:
        """Start returning each chunk's gradient of the weights. The function waits, and gives this rank's [T, K]."""
        if len(grads) > 1:
            by_rank = zip(*map(torch.split_with_sizes, grads, self.received.tolist()), strict=True)
            grads = [torch.cat([run for runs in by_rank for run in runs])]
        transfer = self.start(grads[0], self.received.sum(axis=0), self.sent.sum(axis=0))
        return lambda: self.unpermute(_transposed(transfer.wait(), self.sent.T))

    def start(self, rows: Tensor, sent: np.ndarray, received: np.ndarray, into: Tensor | None = None) -> Transfer:
        transfer = self.ep_group.exchange(rows, sent.tolist(), received.tolist(), into)
        if self._blocking:
            transfer.wait()
        return transfer

    def unpermute(self, rows: Tensor) -> Tensor:
        return self._backend.unpermute(rows, self._permutation)

    def bytes_sent(self, batch: Batch) -> int:
        """What a forward pass sends to other ranks: tokens with their routes, and the results for theirs."""
        sent, received = [int(n.sum() - n[:, self.ep_group.rank].sum()) for n in (self.sent, self.received)]
        hidden, k = batch.tokens.shape[1], batch.ids.shape[1]
        return sent * (hidden * self.dtype.itemsize + 8 * k) + received * hidden * batch.dtype.itemsize


class Combine:
    """The way back: one row for each token that arrived, chunk after chunk, summed where the token came from."""

    def __init__(self, exchange: TokenExchange) -> None:
        self._exchange = exchange
        self._transfers: list[Transfer] = []

    def send(self, rows: Tensor) -> None:
        """Start returning the next chunk."""
        exchange, chunk = self._exchange, len(self._transfers)
        if chunk == 0:
            lengths = exchange.sent.sum(axis=1).tolist()
            self._rows = rows.new_empty(sum(lengths), rows.shape[1])
            self._chunks = self._rows.split(lengths)
        self._transfers.append(
            exchange.start(rows, exchange.received[chunk], exchange.sent[chunk], self._chunks[chunk])
        )
        if len(self._transfers) == len(self._chunks):
            exchange.ep_group.owes = False

    def finish(self) -> Tensor:
        """Wait for all chunks, and add up each token's rows: [T, width]."""
        for transfer in self._transfers:
            transfer.wait()
        return self._exchange.unpermute(self._rows)


def _transposed(rows: Tensor, blocks: np.ndarray) -> Tensor:
    """From runs of rows that lie in the order of the counts `blocks` [a, b] to the order of its transpose."""
    if 1 in blocks.shape:
        return rows
    runs, width = rows.split(blocks.ravel().tolist()), blocks.shape[1]
    return torch.cat([run for column in range(width) for run in runs[column::width]])
