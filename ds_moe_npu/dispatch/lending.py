"""Lending experts for one step, to the ranks that would otherwise wait for the busiest.

A borrower has its own experts followed by the borrowed ones. The slots are renumbered to match, and planned anew.
The weights' gradients go home inside the pipeline's backward pass, so no hook, optimizer or checkpoint sees a loan.
"""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.autograd.mlp import wanted_stacks
from ds_moe_npu.backends.values import MLP, Stack, stacked
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.link import Link
from ds_moe_npu.dispatch.loans import Loan, choose_loans
from ds_moe_npu.dispatch.plan import ExchangePlan, Renumbering, make_plan
from ds_moe_npu.log import Fallback

_UNLIKE = Fallback(
    "no experts are lent",
    "the ranks' experts differ in their sizes, their activation, their adapters or in which weights are frozen",
    "Make them alike, or remove moe_npu.spare_experts",
)


@dataclass(frozen=True)
class Lending:
    """One rank's part in a step's loans. An expert travels as one row, which has its matrix of each stack."""

    link: Link
    lent: Sequence[int]  # the local id of the expert in each row that leaves
    sent: Sequence[int]  # [W] rows
    received: Sequence[int]  # [W] rows

    @property
    def borrowed(self) -> int:
        return sum(self.received)

    def send(self, mlp: MLP) -> Callable[[], MLP]:
        """Start the weights on their way. The function waits, and gives `mlp` followed by the borrowed experts."""
        stacks = mlp.stacks()
        firsts = [stack[0] for stack in stacks]
        turned = [_is_turned(first) for first in firsts]
        matrices = [s[i].mT if turn else s[i] for i in self.lent for s, turn in zip(stacks, turned, strict=True)]
        widths = [first.numel() for first in firsts]
        rows = torch.cat([matrix.flatten() for matrix in matrices] or [firsts[0].new_empty(0)])
        transfer = self.link.exchange(rows.view(-1, sum(widths)), self.sent, self.received)

        def arrived() -> MLP:
            columns = zip(transfer.wait().split(widths, dim=1), firsts, turned, strict=True)
            return _extended(
                mlp, [c.unflatten(1, f.mT.shape).mT if turn else c.unflatten(1, f.shape) for c, f, turn in columns]
            )

        return arrived

    def before_arrival(self, mlp: MLP) -> MLP:
        """For rows that need no borrowed expert: one of this rank's holds their places."""
        return _extended(mlp, [stack[0].expand(self.borrowed, *stack[0].shape) for stack in mlp.stacks()])

    def take_home(self, grads: Sequence[Stack | None]) -> Callable[[], list[Stack | None]]:
        """Start returning the borrowed experts' gradients. The function waits, and gives those of this rank's own."""
        wanted = [stacked(grad) for grad in grads if grad is not None]
        if not wanted:
            return lambda: list(grads)
        held = len(wanted[0]) - self.borrowed
        rows = torch.cat([grad[held:].flatten(1) for grad in wanted], dim=1)
        transfer = self.link.exchange(rows, self.received, self.sent)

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
        return len(self.lent) * values * batch.experts.dtype.itemsize


def lend(batch: Batch, link: Link, plan: ExchangePlan) -> tuple[ExchangePlan, Lending | None]:
    """The plan that has the loans in it, and this rank's part in them; or `plan` and None, on all ranks alike."""
    loans = choose_loans(plan.all_slots, batch.settings.spare_experts, plan.agreement.most.least_loan)
    if not loans:
        return plan, None
    placement, me = plan.placement, link.rank
    places = placement.per_rank + max(Counter(loan.borrower for loan in loans).values())
    renumbering = Renumbering(places, _renumbered(plan, loans, places, me), _form(batch))
    new = make_plan(batch._replace(ids=plan.ids), link, loans=renumbering)
    if new.agreement.least.form != new.agreement.most.form:
        _UNLIKE.log()
        return plan, None
    lent = [loan for loan in loans if placement.rank_of(loan.expert) == me]
    sent = np.bincount([loan.borrower for loan in lent], minlength=link.size)
    lenders = [placement.rank_of(loan.expert) for loan in loans if loan.borrower == me]
    received = np.bincount(lenders, minlength=link.size)
    lending = Lending(link, [placement.local_id(loan.expert) for loan in lent], sent.tolist(), received.tolist())
    return new._replace(slots_received=new.slots_received[:, :, : placement.per_rank + len(lenders)]), lending


def _renumbered(plan: ExchangePlan, loans: Sequence[Loan], places: int, me: int) -> np.ndarray:
    placement, parts, ids = plan.placement, plan.all_slots.shape[1], np.arange(plan.placement.experts)
    table = np.tile(placement.rank_of(ids) * places + placement.local_id(ids), (parts, 1))
    taken: Counter[int] = Counter()
    for loan in loans:
        table[loan.runs[me], loan.expert] = loan.borrower * places + placement.per_rank + taken[loan.borrower]
        taken[loan.borrower] += 1
    return table


def _form(batch: Batch) -> int:
    """A checksum of all that a borrower takes for granted about an expert."""
    experts = batch.experts.grouped
    assert experts is not None
    mlp = experts.mlp
    facts = (
        [(stack[0].shape, _is_turned(stack[0])) for stack in mlp.stacks()],
        [(each.bias is None, [update.scale for update in each.updates]) for each in mlp.projections],
        mlp.activation,
        wanted_stacks(experts.positions, [leaf.requires_grad for leaf in experts.leaves]),
    )
    return zlib.crc32(re.sub("0x[0-9a-f]+", "", repr(facts)).encode()) >> 1


def _is_turned(matrix: Tensor) -> bool:
    """A transposed view stays one, since Ascend reads a list of weights in place only if all lie alike."""
    return matrix.dim() == 2 and not matrix.is_contiguous() and matrix.mT.is_contiguous()


def _extended(mlp: MLP, borrowed: Sequence[Tensor]) -> MLP:
    if not len(borrowed[0]):
        return mlp
    pairs = zip(mlp.stacks(), borrowed, strict=True)
    return mlp.with_stacks(torch.cat([own, more]) if isinstance(own, Tensor) else [*own, *more] for own, more in pairs)
