"""Which rows of the busiest ranks' experts other ranks take over.

The choice follows from one step's counts and nothing else. So all ranks make the same, and so does a recomputation.
"""

from typing import NamedTuple

import numpy as np

from ds_moe_npu.dispatch.placement import ExpertPlacement

# A step with loans needs a second count message, and a borrower one more chunk. Less to gain would not repay them.
TOLERATED_EXCESS = 0.05


class Loan(NamedTuple):
    """The borrower gets a copy of the expert, and computes it for some runs of some ranks' tokens."""

    borrower: int
    expert: int  # its global id
    runs: np.ndarray  # [W, parts] bool: by the rank that has the tokens, and the part of them
    rows: int


def choose_loans(slots: np.ndarray, spare: int, least_rows: int) -> list[Loan]:
    """Again and again, the busiest rank lends its busiest expert to the idlest rank that has room for one.

    Args:
        slots: [W, parts, E]: how many slots each run of each rank's tokens has for each expert.
        spare: how many experts a rank may borrow.
        least_rows: for fewer, the expert's journey would take longer than its work.

    Returns:
        The loans by borrower, and then by expert. There are none unless they take enough off the busiest rank.
    """
    ranks, _, experts = slots.shape
    placement, at_home = ExpertPlacement(experts, ranks), slots.sum(axis=(0, 1), dtype=np.int64)
    load, room = at_home.reshape(ranks, -1).sum(axis=1), np.full(ranks, spare)
    mean, most, loans = load.mean(), load.max(), []
    tolerated = max(least_rows, TOLERATED_EXCESS * mean)
    unlent: dict[int, np.ndarray] = {}
    while room.any():
        lender, borrower = int(load.argmax()), int(np.where(room > 0, load, np.inf).argmin())
        if (excess := load[lender] - mean) < tolerated:
            break
        held = placement.held_by(lender)
        expert = held[int(at_home[held.start : held.stop].argmax())]
        left = unlent.setdefault(expert, slots[:, :, expert].astype(np.int64))
        runs = _runs(left, lender, borrower, min(excess, mean - load[borrower]), least_rows)
        rows = int(left[runs].sum())
        if rows < least_rows or load[borrower] + rows >= load[lender]:
            break
        loans.append(Loan(borrower, expert, runs, rows))
        left[runs] = 0
        at_home[expert] -= rows
        load[[lender, borrower]] += -rows, rows
        room[borrower] -= 1
    return sorted(loans, key=lambda loan: loan[:2]) if most - load.max() >= tolerated / 2 else []


def _runs(left: np.ndarray, lender: int, borrower: int, wanted: float, least_rows: int) -> np.ndarray:
    """Those of an expert's runs [W, parts] that come nearest to `wanted` rows.

    The borrower's own go first, since they then need not travel, and the lender's last, since they then have to.
    """
    sources = np.arange(len(left))
    order = np.argsort((sources == lender).astype(int) - (sources == borrower), kind="stable")
    totals = left[order].cumsum()
    last = np.where(totals >= least_rows, abs(totals - wanted), np.inf).argmin()
    runs = np.empty(left.shape, bool)
    runs[order] = np.arange(left.size).reshape(left.shape) <= last
    return runs & (left > 0)
