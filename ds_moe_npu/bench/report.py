"""From times to ratios: the document that `bench --json` prints."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ds_moe_npu.bench.cases import BLOCKING, OURS, Case, pipelined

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
        f"on {row['name']}, {name} differs from the reference by {figures['difference']:.2g}"
        for row in rows
        for name, figures in row["warm"].get("contenders", {}).items()
        if not figures.get("agrees", True)
    ]
    failures += [
        f"on {row['name']}, {OURS} did not run: {reason}"
        for row in rows
        if (reason := row["warm"].get("contenders", {}).get(OURS, {}).get("not_run"))
    ]
    if all("not_run" in row["warm"] for row in rows):
        failures.append("no case could run")
    return {"machine": machine, "cases": rows, "overlap": _overlap(cases, warm), "failures": failures}


def _with_ratios(case: Case, measured: Figures) -> Figures:
    if "not_run" in measured:
        return measured
    if case.tuning:
        return {**measured, **_winner(case, measured["contenders"])}
    contenders = {name: dict(figures) for name, figures in measured["contenders"].items()}
    ours, peers = contenders[OURS], {name: contenders[name] for name in case.peers if contenders[name].get("agrees")}
    for name, figures in contenders.items():
        if "ms" in figures and not case.step:
            figures["share_of_dense"] = case.operations / measured["dense_gflops"] / 1e6 / figures["ms"]
        if name in peers:
            figures["time_over_ours"] = figures["ms"] / ours["ms"]
    fastest = min(peers, key=lambda name: peers[name]["ms"], default=None)
    leanest_mib = min((figures.get("saved_mib", 0) for figures in peers.values()), default=0)
    return {
        **measured,
        "contenders": contenders,
        "fastest_peer": fastest,
        "speedup": peers[fastest]["time_over_ours"] if fastest else None,
        "saved_over_leanest": ours["saved_mib"] / leanest_mib if leanest_mib else None,
    }


def _winner(case: Case, contenders: Figures) -> Figures:
    """The fastest of the settings that ran and gave right values, the default among them, as a part of a ds_config."""
    right = [name for name in case.settings if case.ranks > 1 and contenders[name].get("agrees")]
    winner = min(right, key=lambda name: contenders[name]["ms"], default=None)
    return {"winner": winner, "settings": {"moe_npu": case.settings[winner]} if winner else None}


def _overlap(cases: Sequence[Case], measured: Figures) -> Figures:
    """What overlap costs where the exchange is CPU work, and how much of the slow link's delay it hides."""
    own = {case.name: case for case in cases if not case.tuning}
    loopback, slow = (measured[name].get("contenders") if name in own else None for name in ("loopback", "slow-link"))
    chunks = own["slow-link"].chunks if slow else ()
    overlapping = (OURS, *map(pipelined, chunks))
    shares = {name: _hidden_share(slow[name], slow[BLOCKING]) for name in overlapping if slow and "ms" in slow[name]}
    return {
        "loopback_cost": loopback[OURS]["ms"] / loopback[BLOCKING]["ms"] - 1 if loopback else None,
        "hidden_share": shares.get(OURS),
        "hidden_share_by_chunks": {str(count): shares.get(pipelined(count)) for count in chunks},
        "within_noise": [name for name, share in shares.items() if share is None],
    }


def _hidden_share(overlapped: Figures, blocking: Figures) -> float | None:
    """None if a time behind the slow link is below the baseline, which only noise can cause."""
    # The faster of the two is the baseline that credits overlap with less.
    baseline = min(overlapped["loopback_ms"], blocking["loopback_ms"])
    if overlapped["ms"] < baseline or blocking["ms"] <= baseline:
        return None
    return 1 - (overlapped["ms"] - baseline) / (blocking["ms"] - baseline)
