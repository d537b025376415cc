"""Who sends how many rows of which expert to whom. Finding out is the layer's one wait for the device."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.backends.values import count_bins, to_device
from ds_moe_npu.checks import FLOATS
from ds_moe_npu.dispatch import comms_log
from ds_moe_npu.dispatch.agreement import OPERATORS, Agreement, Header, agree, errors_shared, gather_counts
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.link import Link
from ds_moe_npu.dispatch.placement import ExpertPlacement
from ds_moe_npu.dispatch.recomputation import cached_unseen

# Unless `moe_npu.chunks` says otherwise, counts are kept for this many equal runs of a rank's tokens. A schedule joins
# them into its chunks once it knows the volumes.
PARTS = 4
# Ids are clamped to -2 .. E and counted in bins from 0. The first and last bins take those that are out of range.
_SHIFT, _SPARE_BINS = 2, 3
_FEW_SLOTS = 4096  # which the host counts sooner than it could launch the operators for that


class ExchangePlan(NamedTuple):
    """The host's view of one step. The arrays are indexed by part, then by peer; the rest is equal on all ranks."""

    placement: ExpertPlacement
    ids: Tensor  # [T, K] int32 on the device
    destinations: Tensor  # [T, K] int32 on the device: each token's distinct destination ranks, else -1
    tokens_sent: np.ndarray  # [parts, W]
    tokens_received: np.ndarray  # [parts, W]
    slots_sent: np.ndarray  # [parts, W, e]
    slots_received: np.ndarray  # [parts, W, e]
    all_slots: np.ndarray  # [W, parts, E]: that each rank has for each expert
    slots_between: np.ndarray  # [W, W]: that each rank has for each rank
    digest: bytes  # of all ranks' counts
    agreement: Agreement


class Renumbering(NamedTuple):
    """What loans change about a plan."""

    places: int  # for experts on each rank: those that it holds, and then those that it may have borrowed
    ids: np.ndarray  # [parts, E]: the place that each run of this rank's tokens goes to for each expert
    form: int  # a checksum of what the experts are like

    def apply(self, ids: Tensor) -> Tensor:
        table = np.pad(self.ids.astype(np.int32), ((0, 0), (1, 0)), constant_values=-1)
        entries = ids + by_part(len(ids), *table.shape, (1,), ids.device)[0]
        return to_device(table.ravel(), ids.device).index_select(0, entries.flatten()).view(ids.shape)


def count_locally(batch: Batch) -> np.ndarray:
    """The plan of a rank that holds all the experts: just each expert's rows."""
    experts = batch.experts.number
    if batch.ids.numel() <= _FEW_SLOTS:
        ids = np.minimum(np.maximum(batch.ids.cpu().numpy().ravel(), -_SHIFT), experts)  # `clip` is slow to start
        counts = np.bincount(ids + _SHIFT, None, experts + _SPARE_BINS)
    else:
        counts = count_bins(batch.ids.long().clamp(-_SHIFT, experts) + _SHIFT, experts + _SPARE_BINS).cpu().numpy()
    if counts[0] or counts[-1]:
        raise ValueError(_bad_ids(experts))
    return counts[_SHIFT:-1]


def make_plan(batch: Batch, link: Link, *, fusable: bool = False, loans: Renumbering | None = None) -> ExchangePlan:
    """A collective. With `loans`, the batch's ids are those of the step's first plan."""
    settings, backend, me = batch.settings, batch.backend, link.rank
    experts, ranks = placement = ExpertPlacement(
        link.size * (loans.places if loans else batch.experts.number), link.size
    )
    header = Header(
        operator=OPERATORS.index("an MoE layer"),
        layer=batch.layer,
        experts=experts,
        hidden=batch.tokens.shape[1],
        k=batch.ids.shape[1],
        input_dtype=FLOATS.index(batch.tokens.dtype),
        output_dtype=FLOATS.index(batch.experts.dtype),
        grad_enabled=torch.is_grad_enabled(),
        needs_grad=batch.needs_grad(),
        grouped=batch.experts.grouped is not None,
        overlap=settings.may_overlap,
        chunks=settings.chunks or 0,
        most_chunks=1 if comms_log.is_on() else backend.cut(ranks).most_chunks,
        fusable=fusable,
        release=backend.fused_exchange.release() if fusable and backend.fused_exchange else 0,
        spare_experts=settings.spare_experts,
        least_loan=backend.least_loan,
        form=loans.form if loans else 0,
    )
    # One histogram for all: each part has a bin for each expert, and then one for each rank.
    parts, expert_bins = settings.chunks or PARTS, experts + _SPARE_BINS
    part_bins = expert_bins + ranks + _SPARE_BINS
    room = parts * part_bins if loans else 0
    with errors_shared(link, batch.ids.device, room):
        ids = loans.apply(batch.ids) if loans else batch.ids.clamp(-_SHIFT, experts).int()
        destinations = _destinations(ids, placement)
        starts = by_part(len(ids), parts, part_bins, (_SHIFT, expert_bins + _SHIFT), ids.device)
        counts = count_bins((torch.stack([ids, destinations]) + starts).long(), parts * part_bins)

    headers, table = gather_counts(link, header, counts, room)
    digest = np.einsum("sn,n->s", table, _mixers(table.shape[1])).tobytes()
    agreement = agree(link, headers)
    table = table.reshape(ranks, parts, part_bins)
    if (bad := table[:, :, [0, expert_bins - 1]].sum(axis=(1, 2))).any():
        raise ValueError(f"{link.label}, {link.first(bad)}: {_bad_ids(experts)}")
    all_slots = table[:, :, _SHIFT : expert_bins - 1]
    slots = all_slots.reshape(ranks, parts, ranks, -1)
    tokens = table[:, :, expert_bins + _SHIFT : -1]
    mine = tokens[me], tokens[:, :, me].T, slots[me], slots[:, :, me].transpose(1, 0, 2)
    between = np.einsum("spre->sr", slots).astype(np.int64)
    return ExchangePlan(placement, ids, destinations, *mine, all_slots, between, digest, agreement)


@cached_unseen(32)
def by_part(tokens: int, parts: int, step: int, starts: tuple[int, ...], device: torch.device) -> Tensor:
    """[len(starts), T, 1] int32: each start, plus `step` for each of the `parts` runs that precede the token's.

    Runs nest when `parts` doubles. All layers of a step ask for the same, hence the cache.
    """
    offsets = np.add.outer(starts, np.arange(tokens) * parts // max(tokens, 1) * step)
    return to_device(offsets[:, :, None].astype(np.int32), device)


@functools.cache
def _mixers(count: int) -> np.ndarray:
    """Factors for a checksum. At hundreds of ranks, a hash of the bytes would take longer than the whole plan."""
    return np.random.default_rng(0).integers(2**31, size=count, dtype=np.int32)


def _destinations(ids: Tensor, placement: ExpertPlacement) -> Tensor:
    # Ascend sorts floats on its vector cores, but integers on a slow auxiliary CPU.
    ranks = torch.empty_like(ids).copy_(placement.rank_of(ids).float().sort(dim=1).values)
    ranks[:, 1:].masked_fill_(ranks[:, 1:] == ranks[:, :-1], -1)
    return ranks


def _bad_ids(experts: int) -> str:
    return f"An expert id is out of range. Ids run from 0 to {experts - 1}, and -1 marks a dropped slot."
