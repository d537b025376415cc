"""Counting who sends how many rows of which expert to whom. This is the one wait of a layer on several ranks.

W is the number of ranks, E of experts, and e of experts on one rank. A *slot* is one choice of one token.

The number of chunks depends on the counts, so it is not known yet. A rank's tokens are therefore counted in equal runs,
the *parts*, and `TokenExchange` joins neighbouring parts into chunks.
"""

import functools
import socket
import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.dispatch.agreement import OPERATORS, Agreement, ErrorsShared, Header, agree, gather_counts
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.group import ExpertGroup, ExpertPlacement
from ds_moe_npu.dispatch.recomputation import Reuse
from ds_moe_npu.kernels.indices import constant_cache, count_bins, to_device
from ds_moe_npu.utils.validation import FLOATS

PARTS = 4  # unless `moe_npu.chunks` gives their number
# Ids are clamped to -2 .. E and counted in bins from 0. The first and last bins take those that are out of range.
_SHIFT, _SPARE_BINS = 2, 3
_HOST = zlib.crc32(socket.gethostname().encode()) >> 1


class RowCounts(NamedTuple):
    """One pass's counts. The arrays are indexed by part, then by peer. From `all_slots` on, all ranks have the same."""

    placement: ExpertPlacement
    ids: Tensor  # [T, K] fp32 on the device
    destinations: Tensor  # [T, K] fp32 on the device: each token's distinct ranks. The other entries are parts * W
    tokens_sent: np.ndarray  # [parts, W]
    tokens_received: np.ndarray  # [parts, W]
    slots_sent: np.ndarray  # [parts, W, e]
    slots_received: np.ndarray  # [parts, W, e]
    all_slots: np.ndarray  # [W, parts, E]: that each rank has for each expert
    slots_between: np.ndarray  # [W, W]: that each rank has for each rank
    table: np.ndarray  # all ranks' counts, as they were gathered
    agreement: Agreement

    def local_ids(self, ids: Tensor, rank: int) -> Tensor:
        """From global ids to those on a rank, as int32. Other ranks' experts and dropped slots lie past its own."""
        return (ids - rank * self.placement.per_rank).remainder(self.placement.experts + 1).int()

    def digest(self) -> bytes:
        """A checksum of all ranks' counts. At hundreds of ranks, a usual hash would take longer than the plan."""
        return np.einsum("sn,n->s", self.table, _checksum_factors(self.table.shape[1])).tobytes()


class Renumbering(NamedTuple):
    """The expert ids after lending, in which each rank's borrowed experts follow its own."""

    experts_per_rank: int  # those that a rank holds, and then room for those that it may have borrowed
    ids: np.ndarray  # [parts, E]: the new id of each expert, for each part of this rank's tokens
    checksum: int  # of the experts' shapes and activation

    def apply(self, ids: Tensor) -> Tensor:
        table = np.pad(self.ids.astype(np.float32), ((0, 0), (1, 0)), constant_values=-1)
        entries = ids + offsets_by_part(len(ids), len(table), table.shape[1:], (1,), ids.device)[0]
        return to_device(table.ravel(), ids.device).index_select(0, entries.flatten().int()).view(ids.shape)


def exchange_counts(
    batch: Batch,
    ep_group: ExpertGroup,
    *,
    fusable: bool = False,
    reuse: Reuse = Reuse.NOTHING,
    loans: Renumbering | None = None,
) -> RowCounts:
    """Count this rank's slots and tokens, and all-gather the counts. With `loans`, renumber the ids first."""
    ranks, me, parts = ep_group.size, ep_group.rank, batch.settings.chunks or PARTS
    per_rank = loans.experts_per_rank if loans else batch.experts.number
    experts = ranks * per_rank
    header = _header(batch, experts, ep_group, fusable, reuse, loans)
    # One histogram counts the slots of each expert and the tokens of each rank. Only its first `length` bins travel:
    #     parts x [too low, -1, experts 0 .. E - 1, too high]  |  parts x [ranks 0 .. W - 1]  |  as many for `nowhere`
    expert_bins, nowhere = experts + _SPARE_BINS, parts * ranks
    length = parts * expert_bins + nowhere
    capacity = length if loans else 0
    with ErrorsShared(ep_group, batch.ids.device, capacity):
        # Ascend sorts floats on its vector cores, but integers on a slow auxiliary CPU.
        ids = loans.apply(batch.ids) if loans else batch.ids.clamp(-_SHIFT, experts).float()
        destinations = ids.div(per_rank, rounding_mode="floor").sort(dim=1).values
        # A dropped slot's rank is -1, so it comes first, and counts as a repeat.
        is_repeat = destinations == functional.pad(destinations[:, :-1], (1, 0), value=-1)
        destinations = destinations.masked_fill(is_repeat, nowhere)
        offsets = offsets_by_part(len(ids), parts, (expert_bins, ranks), (_SHIFT, length - nowhere), ids.device)
        bins = count_bins((torch.stack([ids, destinations]) + offsets).long(), length + nowhere)

    headers, table = gather_counts(ep_group, header, bins[:length], capacity)
    agreement = agree(ep_group, headers)
    by_expert = table[:, :-nowhere].reshape(ranks, parts, expert_bins)
    if (bad := by_expert[:, :, [0, -1]].sum(axis=(1, 2))).any():
        raise ValueError(f"{ep_group.label}, {ep_group.first_rank(bad)}: {bad_ids(experts)}")
    all_slots, tokens = by_expert[:, :, _SHIFT:-1], table[:, -nowhere:].reshape(ranks, parts, ranks)
    slots = all_slots.reshape(ranks, parts, ranks, per_rank)
    mine = tokens[me], tokens[:, :, me].T, slots[me], slots[:, :, me].transpose(1, 0, 2)
    between = np.einsum("spre->sr", slots).astype(np.int64)
    return RowCounts(ExpertPlacement(experts, ranks), ids, destinations, *mine, all_slots, between, table, agreement)


@constant_cache(32)
def offsets_by_part(
    tokens: int, parts: int, steps: tuple[int, ...], starts: tuple[int, ...], device: torch.device
) -> Tensor:
    """Compute `starts[i] + steps[i] * part` for each token's part, as [len(starts), T, 1] fp32.

    Parts nest when their number doubles. All layers of a model ask for the same, hence the cache.
    """
    offsets = np.outer(steps, np.arange(tokens) * parts // max(tokens, 1)) + np.array(starts)[:, None]
    return to_device(offsets[:, :, None].astype(np.float32), device)


def bad_ids(experts: int) -> str:
    return f"An expert id is out of range. Ids run from 0 to {experts - 1}, and -1 marks a dropped slot."


def _header(
    batch: Batch, experts: int, ep_group: ExpertGroup, fusable: bool, reuse: Reuse, loans: Renumbering | None
) -> Header:
    settings, backend, ranks, is_logged = batch.settings, batch.backend, ep_group.size, ep_group.is_logged
    return Header(
        operator=OPERATORS.index("an MoE layer"),
        layer=batch.layer,
        experts=experts,
        hidden=batch.tokens.shape[1],
        k=batch.ids.shape[1],
        input_dtype=FLOATS.index(batch.tokens.dtype),
        output_dtype=FLOATS.index(batch.dtype),
        grad_enabled=torch.is_grad_enabled(),
        needs_grad=batch.needs_grad(),
        reuse=reuse,
        grouped=batch.experts.grouped is not None,
        overlap=settings.may_overlap,
        host=_HOST,
        chunks=settings.chunks or 0,
        chunks_on_one_host=1 if is_logged else backend.chunk_policy(ranks, one_host=True).max_chunks,
        chunks_between_hosts=1 if is_logged else backend.chunk_policy(ranks, one_host=False).max_chunks,
        fusable=fusable,
        release=backend.fused_exchange.release() if fusable and backend.fused_exchange else 0,
        spare_experts=settings.spare_experts,
        min_loan=backend.min_loan,
        experts_checksum=loans.checksum if loans else 0,
    )


@functools.cache
def _checksum_factors(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**31, size=count, dtype=np.int32)
