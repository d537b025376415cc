"""The plan of one pass: all that is decided before any token travels. A recomputation reuses it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.counts import RowCounts
from ds_moe_npu.dispatch.exchange import TokenExchange
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.dispatch.lending import Lending
from ds_moe_npu.kernels.indices import TokensPerExpert

# Called once in a pass, while tokens travel. It is where a shared expert runs.
OverlapFn = Callable[[], None]
# Dispatch, experts and combine. The result is each token's weighted sum of its experts' outputs, [T, H].
Schedule = Callable[[Batch, "Plan", OverlapFn], Tensor]


class DispatchInfo(NamedTuple):
    """Which schedule runs, why no faster one does, and how much of this rank's there is to move."""

    schedule: str
    reason: str = ""
    bytes_sent: int = 0  # to other ranks, in the forward pass
    load: TokensPerExpert | None = None  # [E]: this rank's slots that are not dropped
    rank_loads: np.ndarray | None = None  # [2, W]: all the group's slots by rank, before and after lending


class Plan(NamedTuple):
    schedule: Schedule
    info: DispatchInfo
    ids: Tensor  # [T, K]: the batch's, to compare a recomputation's with
    needs_grad: bool = False  # on any rank
    # The chunks that stay on this rank: their local expert ids [T, K], and how many rows each expert gets.
    own_chunks: Sequence[tuple[Tensor, TokensPerExpert]] = ()
    digest: bytes | None = None  # of the counts that the host has, unless the plan is `reusable`
    reusable: bool = False  # whether this pass's recomputation will use it, on all ranks
    reused: bool = False  # whether this is that recomputation
    # On one rank, the rest is None.
    ep_group: ExpertGroup | None = None
    counts: RowCounts | None = None
    exchange: TokenExchange | None = None
    lending: Lending | None = None
