"""Choosing and running a schedule. Each owns dispatch, compute and combine together, or it could not overlap them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.backends.values import Piece, keys_of
from ds_moe_npu.config import MoEConfig
from ds_moe_npu.dispatch import fused
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.blocking import run_blocking
from ds_moe_npu.dispatch.lending import Lending, lend
from ds_moe_npu.dispatch.link import Link
from ds_moe_npu.dispatch.pipeline import run_pipelined
from ds_moe_npu.dispatch.plan import ExchangePlan, count_locally, make_plan
from ds_moe_npu.dispatch.recomputation import RowCounts
from ds_moe_npu.dispatch.wire import Wire
from ds_moe_npu.log import Fallback

# Each chunk reads all the weights again and costs its own collectives, so it must be worth both.
MIN_CHUNK_ROWS_PER_EXPERT = 96
MIN_CHUNK_BYTES = 1 << 20
_BLOCKING, _PIPELINED, _FUSED = "blocking all-to-all", "pipelined all-to-all", "fused all-to-all and grouped matmul"


class Outcome(NamedTuple):
    """Which schedule ran, why no faster one did, and how much of this rank's there was to move."""

    schedule: str
    reason: str = ""
    bytes_sent: int = 0  # to other ranks, in the forward pass
    load: np.ndarray = np.zeros(0, np.int64)  # [E]: this rank's slots that were not dropped
    rank_loads: np.ndarray | None = None  # [2, W]: all the group's slots by rank, before and after lending


def predict(settings: MoEConfig, ranks: int, grouped: bool) -> Outcome:
    """The schedule as far as this rank can tell by itself. The other ranks and the volumes have a say too."""
    if ranks == 1:
        return Outcome("local", "all experts are on this rank")
    if not grouped:
        return Outcome(_BLOCKING, "experts on the slow path are called once, with all their rows")
    if not settings.may_overlap:
        return Outcome(_BLOCKING, "moe_npu.schedule is 'blocking'" if settings.overlap else "moe_npu.overlap is false")
    return Outcome(_PIPELINED)


def run(
    batch: Batch, link: Link | None, meanwhile: Callable[[], None] = lambda: None, earlier: RowCounts | None = None
) -> tuple[Tensor, Outcome]:
    """Each token's weighted sum of its experts' outputs, [T, H]. `meanwhile` is called once, as tokens travel."""
    outcome = predict(batch.settings, link.size if link else 1, batch.experts.grouped is not None)
    if link is None:
        return _run_locally(batch, outcome, meanwhile, earlier)

    with batch.clock.phase("plan"):
        not_fused = fused.refusal(batch, link)
        plan = first = make_plan(batch, link, fusable=not_fused == "")
        lending = None
        if batch.settings.spare_experts and plan.agreement.least.grouped and plan.agreement.least.overlap:
            plan, lending = lend(batch, link, plan)
    if earlier and plan.agreement.needs_grad:
        earlier.add(first.digest + plan.digest, link.label)

    def once_all_is_sent() -> None:
        link.owes = False
        meanwhile()

    with link.committed():
        output, outcome = _run_planned(batch, link, plan, lending, outcome, not_fused, once_all_is_sent)
    rank_loads = np.array([first.slots_between, plan.slots_between]).sum(axis=1)
    return output, outcome._replace(load=first.slots_sent.sum(axis=0).ravel(), rank_loads=rank_loads)


def _run_locally(
    batch: Batch, outcome: Outcome, meanwhile: Callable[[], None], earlier: RowCounts | None
) -> tuple[Tensor, Outcome]:
    load = count_locally(batch)
    if earlier and batch.needs_grad():
        earlier.add(load.tobytes(), "MoE layer")
    rows = sum(sizes := load.tolist())
    keys = batch.ids.to(torch.int32, copy=True)  # the caller may reuse its own
    keys = keys if rows == keys.numel() else keys_of(keys, len(sizes))
    output = batch.compute(Piece(batch.tokens, keys, batch.weights, sizes))
    meanwhile()
    return output, outcome._replace(load=load, rank_loads=np.array([[rows], [rows]]))


def _run_planned(
    batch: Batch,
    link: Link,
    plan: ExchangePlan,
    lending: Lending | None,
    outcome: Outcome,
    not_fused: str | None,
    meanwhile: Callable[[], None],
) -> tuple[Tensor, Outcome]:
    least = plan.agreement.least
    if least.grouped:
        batch = batch._replace(tokens=batch.tokens.to(batch.experts.dtype))
    if not (least.grouped and least.overlap):
        if outcome.schedule != _BLOCKING:
            cause = "another rank has turned it off" if least.grouped else "another rank's experts are on the slow path"
            outcome = Outcome(_BLOCKING, cause)
            Fallback("the exchange is not overlapped", cause, "Give all ranks the same settings and hooks").log()
        if batch.settings.spare_experts:
            Fallback("no experts are lent", outcome.reason, "Only the pipelined schedule lends").log()
        wire, routes = Wire.open(batch, link, plan, 1, to_self=True)
        output = run_blocking(batch, plan, wire, routes)
        meanwhile()
        return output, outcome._replace(bytes_sent=wire.bytes_sent(batch))
    if lending:
        not_fused = None  # the fused operators would have to wait for the borrowed weights
    if not_fused == "" and not (not_fused := fused.step_refusal(batch, link, plan)):
        output, bytes_sent = fused.run_fused(batch, link, plan)
        meanwhile()
        return output, Outcome(_FUSED, "", bytes_sent)
    if not_fused and fused.is_expected(batch):
        Fallback("the pipeline runs in place of the fused schedule", not_fused, fused.CURE).log()
    chunks = batch.settings.chunks or _chunks(batch, plan)
    own_first = lending is not None or batch.backend.cut(link.size).own_first  # there is work while weights travel
    wire, routes = Wire.open(batch, link, plan, chunks, to_self=not own_first)
    output = run_pipelined(batch, plan, wire, lending, routes, meanwhile)
    if lending is None:
        return output, Outcome(_PIPELINED, not_fused or "", wire.bytes_sent(batch))
    note = f"this rank has lent {len(lending.lent)} and borrowed {lending.borrowed} of the experts"
    return output, Outcome(_PIPELINED, note, wire.bytes_sent(batch) + lending.bytes_sent(batch))


def _chunks(batch: Batch, plan: ExchangePlan) -> int:
    """As many chunks as stay efficient, from figures that all ranks share."""
    rows_per_rank = (plan.slots_between.sum() - plan.slots_between.trace()) / plan.placement.ranks
    row_bytes = batch.tokens.shape[1] * batch.tokens.element_size()
    affordable = min(
        rows_per_rank / batch.experts.number / MIN_CHUNK_ROWS_PER_EXPERT, rows_per_rank * row_bytes / MIN_CHUNK_BYTES
    )
    chunks = plan.agreement.least.most_chunks
    while chunks > max(affordable, 1):
        chunks //= 2
    return chunks
