"""Draw one rank's profiler trace of a `fine` step on 2 ranks, blocking and pipelined, over the slow link."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from ds_moe_npu.cli.bench import baselines, launch, machine
from ds_moe_npu.cli.bench.cases import BLOCKING, CASES, OURS
from ds_moe_npu.cli.bench.launch import WARM_ALLOCATOR
from ds_moe_npu.cli.bench.measure import step
from ds_moe_npu.cli.bench.workload import Workload

Span = tuple[str, float, float]  # a name, and its start and length in ms
COLOURS = {
    "route": "tab:gray",
    "plan": "black",
    "dispatch": "tab:orange",
    "experts": "tab:blue",
    "experts.weight_gradients": "tab:cyan",
    "combine": "tab:red",
    "all-to-all in flight": "tab:green",
}
STEPS = 5


def record(layer: torch.nn.Module, workload: Workload) -> list[Span]:
    """The ranges of one step."""
    torch.distributed.barrier()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        step(layer, workload)
    events: Any = profiler.events()
    first = min(event.time_range.start for event in events)
    spans = []
    for event in events:
        name = event.name.removeprefix("ds_moe_npu::").removesuffix(".backward")
        name = "all-to-all in flight" if name == "gloo:all_to_all" else name
        if name in COLOURS:
            spans.append((name, (event.time_range.start - first) / 1000, event.time_range.elapsed_us() / 1000))
    return spans


def end(spans: list[Span]) -> float:
    return max(start + length for _, start, length in spans)


def draw(traces: dict[str, list[Span]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (title, spans) in zip(figure.subplots(len(traces), sharex=True), traces.items(), strict=True):
        for name, start, length in spans:
            lane = "link" if name == "all-to-all in flight" else "rank 0"
            axes.barh(lane, length, left=start, color=COLOURS[name], edgecolor="white", linewidth=0.5)
        axes.invert_yaxis()
        axes.set_title(f"{title}: forward and backward in {end(spans):.0f} ms", loc="left", fontsize=10)
    axes.set_xlabel("ms")
    handles = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def run_rank(meeting: Path, rank: int, picture: Path) -> None:
    workload = Workload.make(CASES["slow-link"], machine.join(meeting, rank, 2), rank)
    torch.set_num_threads(1)
    traces = {}
    for title, name in (("blocking", BLOCKING), ("pipelined", OURS)):
        layer = baselines.build(name, workload)
        traces[title] = sorted((record(layer, workload) for _ in range(STEPS)), key=end)[STEPS // 2]
    if rank == 0:
        draw(traces, picture)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="the PNG to write")
    parser.add_argument("--meeting", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.meeting is not None:
        run_rank(args.meeting, int(os.environ["RANK"]), args.picture)
        return
    environment = {**os.environ, **WARM_ALLOCATOR, "WORLD_SIZE": "2", "LOCAL_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    with launch.slow_link() as prefix, tempfile.TemporaryDirectory() as folder:
        command = [*prefix, "timeout", "300", sys.executable, __file__, args.picture, "--meeting", f"{folder}/meeting"]
        ranks = [subprocess.Popen(command, env={**environment, "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
        sys.exit(max(abs(rank.wait()) for rank in ranks))


if __name__ == "__main__":
    main()
