"""From times to ratios: the document that `bench --json` prints."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ds_moe_npu.bench.cases import BLOCKING, OURS, PEERS, Case

Figures = dict[str, Any]


def assemble(machine: Figures, cases: Sequence[Case], warm: Figures, default: Figures | None) -> Figures:
    """The results of a run. `warm` and `default` hold each case's measurements with that allocator."""
    rows = [
        {
            **dataclasses.asdict(case),
            "warm": _with_ratios(case, warm[case.name]),
            "default": _with_ratios(case, default[case.name]) if default else None,
        }
        for case in cases
    ]
    failures = [
        f"on {row['name']}, {name} differs from {OURS} by {figures['difference']:.2g}"
        for row in rows
        for name, figures in row["warm"].get("contenders", {}).items()
        if not figures.get("agrees", True)
    ]
    if all("not_run" in row["warm"] for row in rows):
        failures.append("no case could run")
    return {"machine": machine, "cases": rows, "overlap": _overlap(warm), "failures": failures}


def _with_ratios(case: Case, measured: Figures) -> Figures:
    if "not_run" in measured:
        return measured
    dense_ms = case.operations / measured["dense_gflops"] / 1e6
    contenders = {
        name: {**figures, "share_of_dense": dense_ms / figures["ms"]} if "ms" in figures else figures
        for name, figures in measured["contenders"].items()
    }
    ours, peers = contenders[OURS], {name: contenders[name] for name in PEERS if "ms" in contenders[name]}
    fastest = min(peers, key=lambda name: peers[name]["ms"], default=None)
    leanest_mib = min((figures["saved_mib"] for figures in peers.values()), default=0)
    return {
        **measured,
        "contenders": contenders,
        "fastest_peer": fastest,
        "speedup": peers[fastest]["ms"] / ours["ms"] if fastest else None,
        "saved_over_leanest": ours["saved_mib"] / leanest_mib if leanest_mib else None,
    }


def _overlap(measured: Figures) -> Figures:
    """What overlap costs where the exchange is CPU work, and how much of the slow link's delay it hides."""
    loopback, slow = (measured.get(name, {}).get("contenders") for name in ("loopback", "slow-link"))
    cost = hidden = None
    if loopback:
        cost = loopback[OURS]["ms"] / loopback[BLOCKING]["ms"] - 1
    if slow:
        # The faster of the two is the baseline that credits overlap with less.
        baseline = min(slow[OURS]["loopback_ms"], slow[BLOCKING]["loopback_ms"])
        if slow[BLOCKING]["ms"] > baseline:
            hidden = 1 - (slow[OURS]["ms"] - baseline) / (slow[BLOCKING]["ms"] - baseline)
    return {"loopback_cost": cost, "hidden_share": hidden}
