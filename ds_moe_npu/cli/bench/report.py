"""The benchmark's results, as JSON and as text."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ds_moe_npu.cli.bench.cases import BLOCKING, OURS, PHASES, Case, pipelined
from ds_moe_npu.utils.log import columns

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
    implementations = {name: dict(figures) for name, figures in measured["contenders"].items()}
    ours = implementations[OURS]
    baselines = {name: implementations[name] for name in case.baselines if implementations[name].get("agrees")}
    for name, figures in implementations.items():
        if "ms" in figures and not case.step:
            figures["share_of_dense"] = case.operations / measured["dense_gflops"] / 1e6 / figures["ms"]
        if name in baselines:
            figures["time_over_ours"] = figures["ms"] / ours["ms"]
    fastest = min(baselines, key=lambda name: baselines[name]["ms"], default=None)
    leanest_mib = min((figures.get("saved_mib", 0) for figures in baselines.values()), default=0)
    return {
        **measured,
        "contenders": implementations,
        "fastest_peer": fastest,
        "speedup": baselines[fastest]["time_over_ours"] if fastest else None,
        "saved_over_leanest": ours["saved_mib"] / leanest_mib if leanest_mib else None,
    }


def _winner(case: Case, implementations: Figures) -> Figures:
    """The fastest of the settings that ran and gave right values, the default among them, as a part of a ds_config."""
    right = [name for name in case.settings if case.ranks > 1 and implementations[name].get("agrees")]
    winner = min(right, key=lambda name: implementations[name]["ms"], default=None)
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


def render(results: Figures) -> str:
    cases = results["cases"]
    sections: list[Iterable[str]] = [_header(results["machine"])]
    if cases[0]["tuning"]:
        sections += [part(case) for case in cases for part in (_details, _verdict)]
    else:
        sections += [*map(_details, cases), _summary(cases), _overlap_text(results["overlap"])]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _header(machine: Figures) -> Iterator[str]:
    if machine:
        yield f"device {machine['device']}; processor {machine['processor']} ({machine['instructions']})"
        yield ", ".join(f"{package} {version}" for package, version in machine["versions"].items())


def _details(case: Figures) -> Iterator[str]:
    warm, default = case["warm"], case["default"] or {}
    if "not_run" in warm:
        yield f"{case['name']}: not run: {warm['not_run']}"
        return
    sizes = ", ".join(f"{name} {size}" for name, size in case["shape"].items())
    dense, imbalance = warm["dense_gflops"], warm["imbalance"]
    yield f"{case['name']}: {sizes}; {case['dtype']}; {_work(Case.from_json(case))}"
    yield (
        f"  {case['ranks']} x {warm['threads']} ranks x threads; median of {warm['repeats']}"
        + (f"; busiest expert {imbalance:.1f} times the mean" if imbalance else "")
        + (f"; dense {dense:.0f} GFLOP/s per rank at size {warm['dense_size']}" if dense else "")
    )
    ran = {name: figures for name, figures in warm["contenders"].items() if "not_run" not in figures}
    cold = default.get("contenders", {})
    table = [
        ["", *ran],
        ["ms", *(f"{figures['ms']:.2f}" for figures in ran.values())],
        *([phase, *(_cell(figures.get(f"{phase}_ms"), ".2f") for figures in ran.values())] for phase in PHASES),
        ["time / ours", *(_cell(figures.get("time_over_ours"), ".2f") for figures in ran.values())],
        ["ms, limit lifted", *(_cell(figures.get("loopback_ms"), ".2f") for figures in ran.values())],
        ["ms, default allocator", *(_cell(cold.get(name, {}).get("ms"), ".2f") for name in ran)],
        ["share of dense", *(_cell(figures.get("share_of_dense"), ".0%") for figures in ran.values())],
        ["saved MiB", *(_cell(figures.get("saved_mib"), ".1f") for figures in ran.values())],
        ["last loss", *(_cell(figures.get("loss"), ".4f") for figures in ran.values())],
        ["difference", *map(_difference, ran.values())],
    ]
    rows = list(zip(*(column for column in table if set(column[1:]) != {"-"}), strict=True))
    notes = [f"{name}: not run: {each['not_run']}" for name, each in warm["contenders"].items() if name not in ran]
    yield from (f"  {line}" for line in [*columns(rows), *notes])
    if warm["explain"]:
        yield f"  {OURS} with its default settings:"
        yield from (f"    {line}" for line in warm["explain"].splitlines())


def _work(case: Case) -> str:
    if case.step:
        lora = ", with LoRA on the experts" if case.step.lora else ""
        layers = "recomputed layers" if case.step.recomputed else "layers"
        return f"whole steps of {case.step.layers} {layers} under ZeRO-{case.step.zero_stage}{lora}"
    return "forward and backward" if case.training else "forward"


def _difference(figures: Figures) -> str:
    return _cell(figures.get("difference"), ".1e") + ("" if figures.get("agrees", True) else " TOO LARGE")


def _verdict(case: Figures) -> Iterator[str]:
    warm = case["warm"]
    if warm["winner"] is None:
        alone = "One rank exchanges nothing, so there is no schedule to choose."
        yield alone if case["ranks"] == 1 else "No schedule ran and gave right values."
        return
    times = {name: figures["ms"] for name, figures in warm["contenders"].items() if "ms" in figures}
    ratios = [
        f"{times[name] / times[warm['winner']]:.2f} times as fast as {'the default' if name == OURS else name}"
        for name in (OURS, *Case.from_json(case).baselines)
        if name in times and name != warm["winner"]
    ]
    best = "the default" if warm["winner"] == OURS else warm["winner"]
    yield f"Best setting: {'; '.join([best, *ratios])}."
    yield "For your ds_config:"
    yield json.dumps(warm["settings"])


def _summary(cases: Sequence[Figures]) -> list[str]:
    rows = [[OURS, "baselines run", "fastest", "speed-up", "default allocator", "share of dense", "saved / leanest"]]
    for case in cases:
        warm = case["warm"]
        implementations, baselines = warm.get("contenders", {}), Case.from_json(case).baselines
        rows.append(
            [
                case["name"],
                f"{sum('ms' in implementations.get(baseline, {}) for baseline in baselines)} of {len(baselines)}",
                warm.get("fastest_peer") or "-",
                _cell(warm.get("speedup"), ".2f"),
                _cell((case["default"] or {}).get("speedup"), ".2f"),
                _cell(implementations.get(OURS, {}).get("share_of_dense"), ".0%"),
                _cell(warm.get("saved_over_leanest"), ".2f"),
            ]
        )
    return columns(rows)


def _overlap_text(overlap: Figures) -> Iterator[str]:
    if overlap["loopback_cost"] is not None:
        yield f"On loopback, overlap changes the time by {overlap['loopback_cost']:+.1%}."
    if overlap["hidden_share"] is not None:
        yield f"On the slow link, overlap hides {overlap['hidden_share']:.0%} of the exchange."
    for chunks, share in overlap["hidden_share_by_chunks"].items():
        if share is not None:
            yield f"On the slow link, the pipeline with chunks = {chunks} hides {share:.0%} of the exchange."
    for name in overlap["within_noise"]:
        yield f"On the slow link, the share that {name} hides is lost in the noise. Raise --repeats or --tokens."


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
