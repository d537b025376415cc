"""Draw the results of `ds_moe_npu bench --json`: each contender's speed over the fastest peer's, warm allocator.

ds_moe_npu bench --json > bench.json
python benchmarks/chart.py bench.json bench.png
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ds_moe_npu.cli.bench.cases import AUTOEP, OURS, STOCK, TRANSFORMERS, TRANSFORMERS_EP, ZENTORCH

COLOURS = {
    STOCK: "#c8c8c8",
    AUTOEP: "#94a3b8",
    TRANSFORMERS: "#556070",
    TRANSFORMERS_EP: "#1e293b",
    ZENTORCH: "#5f9ea0",
    OURS: "#d9480f",
}
GROUP = 0.84  # the width of one case's bars together


def draw(results: dict[str, Any]) -> Figure:
    cases, machine = results["cases"], results["machine"]
    figure = Figure(figsize=(max(1.15 * len(cases), 8), 4.4), layout="constrained")
    axes = figure.subplots()
    # A case that did not run at all has no contenders.
    entered = [[name for name in COLOURS if name in case["warm"].get("contenders", [OURS])] for case in cases]
    width = GROUP / max(map(len, entered))
    for name, colour in COLOURS.items():
        own = {index: names for index, names in enumerate(entered) if name in names}
        if not own:
            continue
        speeds = [relative_speed(cases[index]["warm"], name) for index in own]
        positions = [index + (names.index(name) - (len(names) - 1) / 2) * width for index, names in own.items()]
        bars = axes.bar(positions, [speed or 0 for speed in speeds], width, color=colour, label=name)
        axes.bar_label(bars, ["not run" if speed is None else "" for speed in speeds], rotation=90, size=7, padding=3)
        if name == OURS:
            axes.bar_label(bars, [f"{speed:.2f}" if speed else "" for speed in speeds], weight="bold", padding=2)
    axes.axhline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_xticks(range(len(cases)), [label(case) for case in cases], parse_math=False)
    axes.set_ylabel("speed over the fastest peer's")
    axes.margins(x=0.01, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    versions = ", ".join(f"{name} {machine['versions'][name]}" for name in ("torch", "deepspeed", "transformers"))
    device = machine["processor"] if machine["device"] == "cpu" else machine["device"]
    work = "MoE" if any(case.get("step") for case in cases) else "One MoE layer"
    axes.set_title(f"{work} on {device}; {versions}", size=10, parse_math=False)
    figure.legend(loc="outside lower center", ncols=len(COLOURS), frameon=False, columnspacing=1)
    return figure


def relative_speed(measured: dict[str, Any], name: str) -> float | None:
    if not measured.get("fastest_peer") or "ms" not in measured["contenders"][name]:
        return None
    return measured["contenders"][measured["fastest_peer"]]["ms"] / measured["contenders"][name]["ms"]


def label(case: dict[str, Any]) -> str:
    return f"{case['name']}\n{case['ranks']} ranks" if case["ranks"] > 1 else case["name"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="the output of ds_moe_npu bench --json")
    parser.add_argument("picture", type=Path, help="the file to write: .png, .svg or .pdf")
    args = parser.parse_args()
    try:
        results = json.loads(args.results.read_bytes())
        if results["failures"]:
            parser.error(f"that run failed: {results['failures'][0]}")
        if any(case.get("tuning") for case in results["cases"]):
            parser.error("that run compared settings under a launcher. The chart is for a run without one.")
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read {args.results} as the output of ds_moe_npu bench --json: {error}")
    draw(results).savefig(args.picture, dpi=130)


if __name__ == "__main__":
    main()
