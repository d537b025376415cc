"""Who sends how many rows of which expert to whom. Finding out is the layer's one host synchronisation."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.backends.values import count_ids
from ds_moe_npu.checks import FLOATS
from ds_moe_npu.dispatch.agreement import Agreement, Header, agree, gather_counts, to_host
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.link import Link

# Counts are kept for this many equal runs of a rank's tokens. A schedule joins them into its chunks.
PARTS = 4


class ExchangePlan(NamedTuple):
    """The host's view of one step. The arrays are indexed by part, then by peer; the rest is equal on all ranks."""

    destinations: Tensor  # [T, K] on the device: each token's distinct destination ranks, else -1
    tokens_sent: np.ndarray  # [PARTS, W]
    tokens_received: np.ndarray  # [PARTS, W]
    slots_sent: np.ndarray  # [PARTS, W, e]
    slots_received: np.ndarray  # [PARTS, W, e]
    expert_rows: Tensor  # [e] on the device: `slots_received`, summed over parts and peers
    fewest_slots: int  # that any rank has for any rank
    most_slots: int
    remote_slots: int  # that leave their rank, over the whole group
    agreement: Agreement


def part_of_token(tokens: int, parts: int, device: torch.device) -> Tensor:
    """[T, 1]: which of `parts` consecutive runs each token is in. Runs nest when `parts` doubles."""
    return (torch.arange(tokens, device=device) * parts // max(tokens, 1))[:, None]


def count_locally(batch: Batch) -> list[int]:
    """The plan of a rank that holds all the experts: just each expert's rows."""
    experts = batch.experts.number
    # The first and last bins take the ids that are out of range, and the second takes -1.
    below, _, *sizes, above = count_ids(batch.ids.clamp(-2, experts) + 2, experts + 3).tolist()
    if below or above:
        raise ValueError(_bad_ids(experts))
    return sizes


def make_plan(batch: Batch, link: Link, *, fusable: bool = False) -> ExchangePlan:
    world, local, me = link.size, batch.experts.number, link.rank
    experts = world * local
    header = Header(
        layer=batch.layer,
        experts=experts,
        hidden=batch.tokens.shape[1],
        k=batch.ids.shape[1],
        input_dtype=FLOATS.index(batch.tokens.dtype),
        output_dtype=FLOATS.index(batch.experts.dtype),
        grad_enabled=torch.is_grad_enabled(),
        needs_grad=batch.needs_grad(),
        grouped=batch.experts.grouped is not None,
        overlap=batch.overlap,
        fusable=fusable,
        release=batch.backend.fused_exchange.release() if batch.backend.fused_exchange else 0,
    )
    ids = batch.ids.clamp(-1, experts - 1)
    destinations = _destinations(ids, local)
    # One histogram per part: a bin for each expert, then one for each rank.
    bins = torch.cat([ids, torch.where(destinations < 0, -1, destinations + experts)], dim=1)
    offsets = part_of_token(ids.shape[0], PARTS, ids.device) * (experts + world)
    counts = count_ids(torch.where(bins < 0, -1, bins + offsets), PARTS * (experts + world))
    headers, table = gather_counts(link, header, torch.cat([(ids != batch.ids).sum()[None], counts]))

    # Only what concerns this rank goes to the host, with a summary of the rest.
    histograms = table[:, 1:].unflatten(1, (PARTS, experts + world))
    slots, tokens = histograms[:, :, :experts].unflatten(2, (world, local)), histograms[:, :, experts:]
    pairs = slots.sum(dim=1, dtype=torch.int32).sum(dim=2, dtype=torch.int32)
    summary = torch.stack([pairs.min(), pairs.max()]), pairs.sum() - pairs.diagonal().sum()
    mine = tokens[me], tokens[:, :, me].t(), slots[me], slots[:, :, me].transpose(0, 1)
    heads, bad_ids, (fewest, most), remote, *counted = to_host([headers, table[:, 0], *summary, *mine])
    agreement = agree(link, heads)
    if bad_ids.any():
        raise ValueError(f"{link.label}, {link.first(bad_ids)}: {_bad_ids(experts)}")
    sent, received, slots_sent, slots_received = counted
    totals = mine[-1].sum(dim=(0, 1)), int(fewest), int(most), int(remote)
    return ExchangePlan(destinations, sent, received, slots_sent, slots_received, *totals, agreement)


def _destinations(ids: Tensor, local: int) -> Tensor:
    # Ascend sorts floats on its vector cores, but integers on a slow auxiliary CPU.
    ranks = (ids // local).float().sort(dim=1).values.long()
    repeated = torch.cat([torch.zeros_like(ranks[:, :1], dtype=torch.bool), ranks[:, 1:] == ranks[:, :-1]], dim=1)
    return ranks.masked_fill(repeated, -1)


def _bad_ids(experts: int) -> str:
    return f"An expert id is out of range. Ids run from 0 to {experts - 1}, and -1 marks a dropped slot."
