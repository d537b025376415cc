"""Lending experts for one step, to the ranks that would otherwise wait for the busiest.

The choice follows from one step's counts and nothing else. So all ranks make the same, and so does a recomputation.

A borrower has its own experts followed by the borrowed ones. The slots are renumbered to match, and counted anew.
The weights' gradients go home inside the pipeline's backward pass, so no hook, optimizer or checkpoint sees a loan.
"""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.counts import Renumbering, RowCounts, exchange_counts
from ds_moe_npu.dispatch.group import ExpertGroup, ExpertPlacement
from ds_moe_npu.kernels.mlp import MLP, Stack, stacked
from ds_moe_npu.utils.log import Fallback

# How far above the mean a rank's load may be. Loans cost a second count message, and the borrower one more chunk.
TOLERATED_EXCESS = 0.05
_UNLIKE = Fallback(
    "no experts are lent",
    "the ranks' experts differ in their sizes, their activation, their adapters or in which weights are frozen",
    "Make them alike, or remove moe_npu.spare_experts",
)


class Loan(NamedTuple):
    """The borrower gets a copy of the expert, and computes it for some runs of some ranks' tokens."""

    borrower: int
    expert: int  # its global id
    runs: np.ndarray  # [W, parts] bool: by the rank that has the tokens, and the part of them
    rows: int


def choose_loans(slots: np.ndarray, spare: int, min_rows: int) -> list[Loan]:
    """Choose loans greedily: the busiest rank lends its busiest expert to the idlest rank that has room for one.

    Args:
        slots: [W, parts, E]: how many slots each run of each rank's tokens has for each expert.
        spare: how many experts a rank may borrow.
        min_rows: the smallest loan. For fewer rows, sending the weights would take longer than computing.

    Returns:
        The loans by borrower, and then by expert. There are none unless they take enough off the busiest rank.
    """
    ranks, _, experts = slots.shape
    placement, at_home = ExpertPlacement(experts, ranks), slots.sum(axis=(0, 1), dtype=np.int64)
    load, room = at_home.reshape(ranks, -1).sum(axis=1), np.full(ranks, spare)
    mean, most, loans = load.mean(), load.max(), []
    tolerated = max(min_rows, TOLERATED_EXCESS * mean)
    unlent: dict[int, np.ndarray] = {}
    while room.any():
        lender, borrower = int(load.argmax()), int(np.where(room > 0, load, np.inf).argmin())
        if (excess := load[lender] - mean) < tolerated:
            break
        held = placement.held_by(lender)
        expert = held[int(at_home[held.start : held.stop].argmax())]
        left = unlent.setdefault(expert, slots[:, :, expert].astype(np.int64))
        runs = _runs(left, lender, borrower, min(excess, mean - load[borrower]), min_rows)
        rows = int(left[runs].sum())
        if rows < min_rows or load[borrower] + rows >= load[lender]:
            break
        loans.append(Loan(borrower, expert, runs, rows))
        left[runs] = 0
        at_home[expert] -= rows
        load[[lender, borrower]] += -rows, rows
        room[borrower] -= 1
    return sorted(loans, key=lambda loan: loan[:2]) if most - load.max() >= tolerated / 2 else []


def _runs(left: np.ndarray, lender: int, borrower: int, wanted: float, min_rows: int) -> np.ndarray:
    """Choose those of an expert's runs [W, parts] whose sum comes nearest to `wanted` rows.

    The borrower's own go first, since they then need not travel, and the lender's last, since they then have to.
    """
    sources = np.arange(len(left))
    order = np.argsort((sources == lender).astype(int) - (sources == borrower), kind="stable")
    totals = left[order].cumsum()
    last = np.where(totals >= min_rows, abs(totals - wanted), np.inf).argmin()
    runs = np.empty(left.shape, bool)
    runs[order] = np.arange(left.size).reshape(left.shape) <= last
    return runs & (left > 0)


@dataclass(frozen=True)
class Lending:
    """One rank's share in a step's loans. An expert travels as one row, which has all its weights flattened."""

    ep_group: ExpertGroup
    lent: Sequence[int]  # the local id of the expert in each row that leaves
    sent: Sequence[int]  # [W] rows
    received: Sequence[int]  # [W] rows

    @property
    def borrowed(self) -> int:
        return sum(self.received)

    def send(self, mlp: MLP) -> Callable[[], list[Tensor]]:
        """Start sending the lent weights. Returns a function that waits for the borrowed experts' stacks."""
        stacks = mlp.stacks()
        firsts = [stack[0] for stack in stacks]
        transposed = [_is_transposed(first) for first in firsts]
        matrices = [
            s[i].mT if transpose else s[i] for i in self.lent for s, transpose in zip(stacks, transposed, strict=True)
        ]
        widths = [first.numel() for first in firsts]
        rows = torch.cat([matrix.flatten() for matrix in matrices] or [firsts[0].new_empty(0)])
        transfer = self.ep_group.exchange(rows.view(-1, sum(widths)), self.sent, self.received)

        def arrived() -> list[Tensor]:
            columns = zip(transfer.wait().split(widths, dim=1), firsts, transposed, strict=True)
            return [
                c.unflatten(1, f.mT.shape).mT if transpose else c.unflatten(1, f.shape) for c, f, transpose in columns
            ]

        return arrived

    def extended(self, mlp: MLP, borrowed: Sequence[Tensor]) -> MLP:
        """This rank's experts, followed by the borrowed ones."""
        if not self.borrowed:
            return mlp
        # Weights are listed, since joining them to a stack would copy it. The other stacks are small.
        weights, pairs = {id(each.weight) for each in mlp.projections}, zip(mlp.stacks(), borrowed, strict=True)
        return mlp.with_stacks(
            [*own, *more] if id(own) in weights else torch.cat([stacked(own), more]) for own, more in pairs
        )

    def before_arrival(self, mlp: MLP) -> MLP:
        """Like `extended`, with the first local expert as a placeholder for each one that has not arrived yet."""
        return self.extended(mlp, [stack[0].expand(self.borrowed, *stack[0].shape) for stack in mlp.stacks()])

    def return_grads(self, grads: Sequence[Stack | None]) -> Callable[[], list[Stack | None]]:
        """Start returning the borrowed experts' gradients. Returns a function that waits for the own experts' sums."""
        wanted = [stacked(grad) for grad in grads if grad is not None]
        if not wanted:
            return lambda: list(grads)
        held = len(wanted[0]) - self.borrowed
        rows = torch.cat([grad[held:].flatten(1) for grad in wanted], dim=1)
        transfer = self.ep_group.exchange(rows, self.received, self.sent)

        def arrived() -> list[Stack | None]:
            for grad, columns in zip(wanted, transfer.wait().split([g[0].numel() for g in wanted], dim=1), strict=True):
                for local_id, share in zip(self.lent, columns, strict=True):
                    grad[local_id].add_(share.view(grad.shape[1:]))
            # A view would keep the borrowed experts' gradients in memory until the optimizer's step.
            own = (grad[:held].clone() if self.borrowed else grad for grad in wanted)
            return [None if grad is None else next(own) for grad in grads]

        return arrived

    def bytes_sent(self, batch: Batch) -> int:
        assert batch.experts.grouped is not None
        values = sum(stack[0].numel() for stack in batch.experts.grouped.mlp.stacks())
        return len(self.lent) * values * batch.dtype.itemsize


def lend(batch: Batch, ep_group: ExpertGroup, counts: RowCounts) -> tuple[RowCounts, Lending | None]:
    """Choose the loans and exchange the counts again. Without loans, all ranks return `counts` and None."""
    loans = choose_loans(counts.all_slots, batch.settings.spare_experts, counts.agreement.most.min_loan)
    if not loans:
        return counts, None
    placement, me = counts.placement, ep_group.rank
    per_rank = placement.per_rank + max(Counter(loan.borrower for loan in loans).values())
    renumbering = Renumbering(per_rank, _renumbered(counts, loans, per_rank, me), _checksum(batch))
    new = exchange_counts(batch._replace(ids=counts.ids), ep_group, loans=renumbering)
    if new.agreement.least.experts_checksum != new.agreement.most.experts_checksum:
        _UNLIKE.log()
        return counts, None
    lent = [loan for loan in loans if placement.rank_of(loan.expert) == me]
    sent = np.bincount([loan.borrower for loan in lent], minlength=ep_group.size)
    lenders = [placement.rank_of(loan.expert) for loan in loans if loan.borrower == me]
    received = np.bincount(lenders, minlength=ep_group.size)
    lending = Lending(ep_group, [placement.local_id(loan.expert) for loan in lent], sent.tolist(), received.tolist())
    return new._replace(slots_received=new.slots_received[:, :, : placement.per_rank + len(lenders)]), lending


def _renumbered(counts: RowCounts, loans: Sequence[Loan], per_rank: int, me: int) -> np.ndarray:
    placement, parts, ids = counts.placement, counts.all_slots.shape[1], np.arange(counts.placement.experts)
    table = np.tile(placement.rank_of(ids) * per_rank + placement.local_id(ids), (parts, 1))
    taken: Counter[int] = Counter()
    for loan in loans:
        table[loan.runs[me], loan.expert] = loan.borrower * per_rank + placement.per_rank + taken[loan.borrower]
        taken[loan.borrower] += 1
    return table


def _checksum(batch: Batch) -> int:
    """A checksum of all that a borrower takes for granted about an expert."""
    experts = batch.experts.grouped
    assert experts is not None
    mlp = experts.mlp
    facts = (
        [(stack[0].shape, _is_transposed(stack[0])) for stack in mlp.stacks()],
        [(each.bias is None, [lora.scale for lora in each.loras]) for each in mlp.projections],
        mlp.activation,
        experts.leaf_map().wanted([leaf.requires_grad for leaf in experts.leaves]),
    )
    return zlib.crc32(re.sub("0x[0-9a-f]+", "", repr(facts)).encode()) >> 1


def _is_transposed(matrix: Tensor) -> bool:
    """Whether this is a transposed view. It must stay one: Ascend reads listed weights in place only if all match."""
    return matrix.dim() == 2 and not matrix.is_contiguous() and matrix.mT.is_contiguous()
