"""Choosing a pass's plan: its schedule, its chunks and any loans.

Whatever changes the collectives is decided from the counts and headers, which are the same on all ranks.
"""

import functools
import itertools

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.config import MoEConfig
from ds_moe_npu.dispatch import fused
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.counts import RowCounts, bad_ids, exchange_counts
from ds_moe_npu.dispatch.deferred import raise_if_any, when_on_host
from ds_moe_npu.dispatch.exchange import TokenExchange
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.dispatch.lending import lend
from ds_moe_npu.dispatch.one_by_one import run_one_by_one
from ds_moe_npu.dispatch.pipeline import run_pipeline
from ds_moe_npu.dispatch.plan import DispatchInfo, Plan
from ds_moe_npu.dispatch.recomputation import Reuse
from ds_moe_npu.kernels.indices import TokensPerExpert, count_bins
from ds_moe_npu.utils.log import Fallback

# Each chunk reads all the weights again and costs its own collectives, so it must be worth both.
MIN_CHUNK_ROWS_PER_EXPERT = 96
MIN_CHUNK_BYTES = 1 << 20
_FEW_SLOTS = 512
_LOCAL = "local", "all experts are on this rank"
_BLOCKING, _PIPELINED, _FUSED = "blocking all-to-all", "pipelined all-to-all", "fused all-to-all and grouped matmul"


def predict(settings: MoEConfig, ranks: int, grouped: bool) -> DispatchInfo:
    """Name the schedule that this rank's settings ask for. The other ranks and the volumes may yet change it."""
    if ranks == 1:
        return DispatchInfo(*_LOCAL)
    if not grouped:
        return DispatchInfo(_BLOCKING, "experts on the slow path are called once, with all their rows")
    if not settings.may_overlap:
        cause = "moe_npu.schedule is 'blocking'" if settings.overlap else "moe_npu.overlap is false"
        return DispatchInfo(_BLOCKING, cause)
    return DispatchInfo(_PIPELINED)


def choose_plan(batch: Batch, ep_group: ExpertGroup | None, reuse: Reuse = Reuse.NOTHING) -> Plan:
    """Exchange the counts if there is a group, and plan from them. `reuse` is what a recomputation here would reuse."""
    if ep_group is None:
        return _plan_locally(batch, reuse)
    with batch.phase("plan"):
        wants_fused = fused.is_wanted(batch)
        refusal = fused.refusal(batch, ep_group) if wants_fused else ""
        counts = before_loans = exchange_counts(batch, ep_group, fusable=wants_fused and not refusal, reuse=reuse)
        least, lending = counts.agreement.least, None
        if batch.settings.spare_experts and least.grouped and least.overlap:
            counts, lending = lend(batch, ep_group, before_loans)
    needs_grad, digest = before_loans.agreement.needs_grad, None
    if needs_grad and least.reuse != Reuse.PLAN:
        digest = before_loans.digest() + (counts.digest() if lending else b"")
    rank_loads = np.array([before_loans.slots_between, counts.slots_between]).sum(axis=1)
    info = DispatchInfo(_PIPELINED, load=before_loans.slots_sent.sum(axis=0).ravel().tolist(), rank_loads=rank_loads)
    plan = Plan(
        run_pipeline,
        info,
        before_loans.ids,
        needs_grad,
        digest=digest,
        reuse=Reuse(least.reuse),
        ep_group=ep_group,
        counts=counts,
        lending=lending,
    )
    # Each schedule is one branch from here on. It completes the plan with its function, its name and its exchange.
    # Only the pipeline can lend experts, so the config refuses `spare_experts` beside any other schedule.
    if not (least.grouped and least.overlap):
        return _plan_blocking(batch, plan, ep_group, counts)
    if lending or not wants_fused:  # the fused operators would have to wait for the borrowed weights
        return _plan_pipelined(batch, plan, ep_group, counts, "")
    if not refusal and (operators := batch.backend.fused_exchange) and (experts := batch.experts.grouped):
        widths = fused.matrix_widths(experts.mlp)
        refusal = fused.step_refusal(operators, counts.agreement, counts.slots_between, widths, batch.dtype)
    if not refusal:
        info = info._replace(schedule=_FUSED, bytes_sent=fused.bytes_sent(batch, ep_group, counts))
        return plan._replace(schedule=fused.run_fused, info=info)
    if fused.is_expected(batch):
        Fallback("the pipeline runs in place of the fused schedule", refusal, fused.CURE).log()
    return _plan_pipelined(batch, plan, ep_group, counts, refusal)


def _plan_locally(batch: Batch, reuse: Reuse) -> Plan:
    """Plan for a rank that holds all the experts. It waits for the device only if the back end needs the counts."""
    ids, experts, grouped, needs_grad = batch.ids, batch.experts.number, batch.experts.grouped, batch.needs_grad()
    schedule = run_one_by_one if grouped is None else run_pipeline
    stays_on_device = grouped is not None and batch.backend.counts_on_device(grouped.mlp, ids.shape)
    if not (stays_on_device or torch.is_grad_enabled()) and (few := _count_few(ids, experts)):
        return Plan(schedule, DispatchInfo(*_LOCAL, load=few), ids, own_chunks=[(ids, few)])

    ids = ids.clamp(-2, experts).long()
    expert_ids = ids.remainder(experts + 2)  # E now stands for any id that is out of range, and E + 1 for -1
    bins, ids_are_valid, digest = count_bins(expert_ids, experts + 2), None, None
    counts: TokensPerExpert
    if stays_on_device:
        counts, bad = bins[:experts], bins[experts : experts + 1]
        when_on_host(bad, functools.partial(raise_if_any, lambda _: ValueError(bad_ids(experts))))
        ids_are_valid = bad.logical_not()
    else:
        on_host = bins.cpu().numpy()
        if on_host[experts]:
            raise ValueError(bad_ids(experts))
        counts, digest = on_host[:experts].tolist(), on_host.tobytes() if needs_grad and reuse != Reuse.PLAN else None
    info, own_chunks = DispatchInfo(*_LOCAL, load=counts), [(expert_ids, counts)]
    return Plan(schedule, info, ids, needs_grad, own_chunks, ids_are_valid, digest, reuse)


def _count_few(ids: Tensor, experts: int) -> list[int] | None:
    """Count a small CPU batch in a loop, which beats operators there. None for any other, or if a slot is dropped."""
    if not ids.is_cpu or ids.numel() > _FEW_SLOTS:
        return None
    counts = [0] * experts
    for expert in itertools.chain(*ids.tolist()):
        if not 0 <= expert < experts:
            return None
        counts[expert] += 1
    return counts


def _plan_blocking(batch: Batch, plan: Plan, ep_group: ExpertGroup, counts: RowCounts) -> Plan:
    all_grouped, is_grouped = counts.agreement.least.grouped, batch.experts.grouped is not None
    schedule, reason, *_ = predict(batch.settings, ep_group.size, is_grouped)
    if schedule != _BLOCKING:
        reason = "another rank has turned it off" if all_grouped else "another rank's experts are on the slow path"
        Fallback("the exchange is not overlapped", reason, "Give all ranks the same settings and hooks").log()
    if batch.settings.spare_experts:
        Fallback("no experts are lent", reason, "Only the pipelined schedule lends").log()
    # Experts that run one by one get the tokens in their own dtype, which under autocast is not `batch.dtype`.
    dtype = batch.dtype if all_grouped else batch.tokens.dtype
    exchange, ep_group.is_blocking = TokenExchange(batch, ep_group, counts, 1, dtype, to_self=True), True
    info = plan.info._replace(schedule=_BLOCKING, reason=reason, bytes_sent=exchange.bytes_sent(batch))
    return plan._replace(schedule=run_pipeline if is_grouped else run_one_by_one, info=info, exchange=exchange)


def _plan_pipelined(batch: Batch, plan: Plan, ep_group: ExpertGroup, counts: RowCounts, reason: str) -> Plan:
    (least, most), lending = counts.agreement, plan.lending
    one_host = least.host == most.host
    max_chunks = least.chunks_on_one_host if one_host else least.chunks_between_hosts
    chunks = batch.settings.chunks or _affordable_chunks(batch, counts, max_chunks)
    # With loans, the own tokens are the work that hides the weights' exchange.
    own_first = lending is not None or batch.backend.chunk_policy(ep_group.size, one_host).own_first
    exchange = TokenExchange(batch, ep_group, counts, chunks, batch.dtype, to_self=not own_first)
    bytes_sent = exchange.bytes_sent(batch)
    if lending:
        reason = f"this rank has lent {len(lending.lent)} and borrowed {lending.borrowed} of the experts"
        bytes_sent += lending.bytes_sent(batch)
    own_chunks = _own_chunks(batch, counts, ep_group.rank) if own_first else []
    info = plan.info._replace(reason=reason, bytes_sent=bytes_sent)
    return plan._replace(info=info, own_chunks=own_chunks, exchange=exchange)


def _own_chunks(batch: Batch, counts: RowCounts, rank: int) -> list[tuple[Tensor, list[int]]]:
    """Make the chunks that need no all-to-all: one for this rank's experts, then one for any borrowed ones."""
    rows, held = counts.slots_received[:, rank].sum(axis=0).tolist(), batch.experts.number
    ids, borrowed = counts.local_ids(counts.ids, rank), rows[held:]
    if not any(borrowed):
        return [(ids, rows)]
    return [
        (ids.masked_fill(ids >= held, len(rows)), rows[:held] + [0] * len(borrowed)),
        (ids.masked_fill(ids < held, len(rows)), [0] * held + borrowed),
    ]


def _affordable_chunks(batch: Batch, counts: RowCounts, chunks: int) -> int:
    """Halve the number of `chunks` until each is large enough to be efficient."""
    rows_per_rank = (counts.slots_between.sum() - counts.slots_between.trace()) / counts.placement.ranks
    row_bytes = batch.tokens.shape[1] * batch.dtype.itemsize
    affordable = min(
        rows_per_rank / batch.experts.number / MIN_CHUNK_ROWS_PER_EXPERT, rows_per_rank * row_bytes / MIN_CHUNK_BYTES
    )
    while chunks > max(affordable, 1):
        chunks //= 2
    return chunks
