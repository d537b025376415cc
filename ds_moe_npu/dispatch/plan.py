"""The plan of one pass, which is all that is decided before any token travels, and what a schedule must do with it.

A recomputation reuses the plan. torch ends a recomputation as soon as it has all the tensors that the first pass saved.
So if nothing was saved after the layer, the down projection and the combine can be left out: an *early stop*.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.dispatch.agreement import OPERATORS, Header, agree, gather_counts
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.counts import RowCounts
from ds_moe_npu.dispatch.exchange import TokenExchange
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.dispatch.lending import Lending
from ds_moe_npu.dispatch.recomputation import Reuse
from ds_moe_npu.kernels.autograd import check_backward
from ds_moe_npu.kernels.indices import TokensPerExpert, to_device

# Called once in a pass, while tokens travel. It is where a shared expert runs.
OverlapFn = Callable[[], None]
# Dispatch, experts and combine. A schedule returns each token's weighted sum of its experts' outputs, [T, H], and:
# - calls `overlap_fn` once, after it has started its last all-to-all;
# - starts the same collectives in the same order on all ranks, in backward too;
# - gives its first autograd node an `anchor`;
# - saves a tensor in its last node, if need be with `save_marker` and `load_marker`;
# - hands the experts their gradients in the same order on all ranks, as `Batch.run_experts` does.
# It may leave out the down projection and the combine if the plan `skips_output`.
Schedule = Callable[[Batch, "Plan", OverlapFn], Tensor]


class DispatchInfo(NamedTuple):
    """What `explain()` and the statistics report of a pass: its schedule, why no faster one ran, and its volumes."""

    schedule: str
    reason: str = ""
    bytes_sent: int = 0  # to other ranks, in the forward pass
    load: TokensPerExpert | None = None  # [E]: this rank's slots that are not dropped
    rank_loads: np.ndarray | None = None  # [2, W]: all the group's slots by rank, before and after lending


class Plan(NamedTuple):
    schedule: Schedule
    info: DispatchInfo
    ids: Tensor  # [T, K]: the batch's, to compare a recomputation's with
    needs_grad: bool = False  # whether any rank needs a gradient
    # The chunks that need no all-to-all: their local expert ids [T, K], and how many rows each expert gets.
    own_chunks: Sequence[tuple[Tensor, TokensPerExpert]] = ()
    ids_are_valid: Tensor | None = None  # [1] bool, if only the device knows
    digest: bytes | None = None  # of the counts that the host has, for a recomputation that plans anew
    reuse: Reuse = Reuse.NOTHING  # the least among the ranks
    early_stop: "EarlyStop | None" = None  # if the recomputation will reuse this plan
    skips_output: bool = False  # whether this is that recomputation, and nothing needs its output
    layer: tuple[str, bool] = "", False  # its label and whether its experts are grouped, for a recomputation to check
    # On one rank, the rest is None.
    ep_group: ExpertGroup | None = None
    counts: RowCounts | None = None
    exchange: TokenExchange | None = None  # `choice.py` makes it, for a schedule that wants one
    lending: Lending | None = None


class EarlyStop:
    """Whether one pass's recomputation can stop early. `state` is that of its checkpoint. Only torch's can stop.

    The answer can differ between the ranks: dropout, for one, saves nothing on a rank without tokens. So the ranks
    compare their answers for all passes in one message, as backward begins.
    """

    def __init__(self, state: Any, ep_group: ExpertGroup | None, device: torch.device) -> None:
        self._state, self._group, self._device = weakref.ref(state), ep_group, device
        self._saved = -1  # how many tensors the checkpoint had when the pass ended
        self._on_all_ranks: bool | None = None
        if ep_group:
            ep_group.lockstep.early_stops.append(self)

    def end_pass(self) -> None:
        self._saved = len(getattr(self._state(), "weak_holders", ()))

    def applies(self) -> bool:
        """Whether the recomputation ends with this pass, on all ranks. The first call may be a collective."""
        if self._group is None:
            return self._applies_here()
        if self._on_all_ranks is None:
            self._compare(ExpertGroup(self._group.process_group, self._group.label))
        return bool(self._on_all_ranks)

    def _applies_here(self) -> bool:
        state = self._state()
        can_stop = getattr(state, "early_stop", False) and getattr(state, "forward_completed", False)
        return bool(can_stop) and len(getattr(state, "weak_holders", ())) == self._saved

    def _compare(self, ep_group: ExpertGroup) -> None:
        undecided, self._on_all_ranks = list(ep_group.lockstep.early_stops), False
        ep_group.lockstep.early_stops.clear()
        mine = to_device(np.array([each._applies_here() for each in undecided], np.int32), self._device)
        header = Header(operator=OPERATORS.index("the backward pass of a checkpoint"), layer=len(undecided))
        headers, table = gather_counts(ep_group, header, mine)
        agree(ep_group, headers)
        for each, applies in zip(undecided, table.min(axis=0), strict=True):
            each._on_all_ranks = bool(applies)


def save_marker(ctx: Any) -> None:
    """Save an empty tensor in a schedule's last node, so that a recomputation does not end while rows travel."""
    ctx.save_for_backward(torch.empty(0))


def load_marker(ctx: Any, plan: Plan) -> None:
    """Load that tensor in the node's backward. This starts the recomputation on all ranks, before any gradient travels.

    With an early stop it is not loaded, and the gradient travels while the layer is recomputed.
    """
    check_backward()
    if not (plan.early_stop and plan.early_stop.applies()):
        _ = ctx.saved_tensors
