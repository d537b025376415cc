"""Choosing and running a schedule. Each owns dispatch, compute and combine together, or it could not overlap them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ds_moe_npu.dispatch import fused
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.blocking import run_blocking
from ds_moe_npu.dispatch.link import Link
from ds_moe_npu.dispatch.pipeline import run_pipelined
from ds_moe_npu.dispatch.plan import PARTS, ExchangePlan, count_locally, make_plan
from ds_moe_npu.dispatch.wire import Wire

# Each chunk reads all the weights again and costs its own collectives, so it must be worth both.
MIN_CHUNK_ROWS_PER_EXPERT = 96
MIN_CHUNK_BYTES = 1 << 20


class Outcome(NamedTuple):
    """Which schedule ran, why no faster one did, and how much of this rank's there was to move."""

    schedule: str
    reason: str = ""
    bytes_sent: int = 0  # to other ranks, in the forward pass
    slots: int = 0  # that were not dropped


def predict(ranks: int, grouped: bool, overlap: bool) -> Outcome:
    """The schedule for a group whose ranks all have `grouped` experts and all ask for `overlap`."""
    if ranks == 1:
        return Outcome("local", "all experts are on this rank")
    if not grouped:
        return Outcome("blocking all-to-all", "experts that run one by one are called once, with all their rows")
    if not overlap:
        return Outcome("blocking all-to-all", "moe_npu.overlap is false")
    return Outcome("pipelined all-to-all")


def run(batch: Batch, link: Link | None, meanwhile: Callable[[], None] = lambda: None) -> tuple[Tensor, Outcome]:
    """Each token's weighted sum of its experts' outputs, [T, H]. `meanwhile` is called once, as tokens travel."""
    if link is None:
        sizes = count_locally(batch)
        output = batch.compute(batch.tokens, batch.ids, batch.weights, sizes)
        meanwhile()
        return output, predict(1, True, True)._replace(slots=sum(sizes))

    with batch.clock.phase("plan"):
        not_fused = fused.refusal(batch, link)
        plan = make_plan(batch, link, fusable=not_fused == "")
    grouped, overlap = bool(plan.agreement.least.grouped), bool(plan.agreement.least.overlap)
    report = predict(link.size, grouped, overlap)._replace(slots=int(plan.slots_sent.sum()))
    if grouped:
        batch = batch._replace(tokens=batch.tokens.to(batch.experts.dtype))
    if not (grouped and overlap):
        wire = Wire.lay(batch, link, plan, 1, to_self=True)
        output = run_blocking(batch, plan, wire)
        meanwhile()
        return output, report._replace(bytes_sent=wire.bytes_sent(batch))
    if not_fused == "" and not (not_fused := fused.step_refusal(batch, link, plan)):
        output, bytes_sent = fused.run_fused(batch, link, plan)
        meanwhile()
        return output, Outcome("fused all-to-all and grouped matmul", "", bytes_sent, report.slots)
    wire = Wire.lay(batch, link, plan, _chunks(batch, link, plan), to_self=False)
    output = run_pipelined(batch, plan, wire, meanwhile)
    return output, report._replace(reason=not_fused or "", bytes_sent=wire.bytes_sent(batch))


def _chunks(batch: Batch, link: Link, plan: ExchangePlan) -> int:
    """As many chunks as stay efficient, from figures that all ranks share."""
    rows_per_rank = plan.remote_slots / link.size
    row_bytes = batch.tokens.shape[1] * batch.tokens.element_size()
    affordable = min(
        rows_per_rank / batch.experts.number / MIN_CHUNK_ROWS_PER_EXPERT, rows_per_rank * row_bytes / MIN_CHUNK_BYTES
    )
    chunks = PARTS
    while chunks > max(affordable, 1):
        chunks //= 2
    return chunks
