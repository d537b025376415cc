"""The plan of one pass: all that is decided before any token travels. A recomputation reuses it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.dispatch.agreement import EarlyStop
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.counts import RowCounts
from ds_moe_npu.dispatch.exchange import TokenExchange
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.dispatch.lending import Lending
from ds_moe_npu.dispatch.recomputation import Recall
from ds_moe_npu.kernels.autograd import check_backward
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
    ids_are_valid: Tensor | None = None  # [1] bool, if only the device knows
    digest: bytes | None = None  # of the counts that the host has, for a recomputation that plans anew
    recall: Recall = Recall.NOTHING  # on all ranks
    early_stop: EarlyStop | None = None  # if the recomputation will reuse this plan
    skips_output: bool = False  # whether this is that recomputation, and nothing needs its output
    layer: tuple[str, bool] = "", False  # its label and whether its experts are grouped, for a recomputation to check
    # On one rank, the rest is None.
    ep_group: ExpertGroup | None = None
    counts: RowCounts | None = None
    exchange: TokenExchange | None = None
    lending: Lending | None = None


def save_marker(ctx: Any) -> None:
    """For a schedule's last node. Saving an empty tensor keeps a recomputation from ending while rows travel."""
    ctx.save_for_backward(torch.empty(0))


def load_marker(ctx: Any, plan: Plan) -> None:
    """For that node's backward. Loading the marker starts the recomputation, on all ranks before any gradient travels.

    If no rank has saved anything after the layer, it can wait. The gradient then travels while the layer is recomputed.
    """
    check_backward()
    if not (plan.early_stop and plan.early_stop.applies()):
        _ = ctx.saved_tensors
