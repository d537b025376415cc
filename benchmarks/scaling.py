"""Our layer's time and peak memory for one forward and backward, as given, with ten times the tokens, and skewed."""

import argparse
import ctypes
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from deepspeed.accelerator import get_accelerator

import common
from ds_moe_npu.cli.bench import add_shape_argument, baselines
from ds_moe_npu.cli.bench.cases import OURS, Case
from ds_moe_npu.cli.bench.measure import median_seconds, step
from ds_moe_npu.cli.bench.workload import Workload
from ds_moe_npu.utils.log import columns

FACTOR = 10
REPEATS = 11


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """How far memory rises during a call, its results included. On a CPU that is resident memory, so C++'s counts."""
    if device.type != "cpu":
        accelerator = get_accelerator()
        accelerator.reset_peak_memory_stats()
        before = accelerator.memory_allocated()
        call()
        return accelerator.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # sets the high-water mark to the present size
    before = high_water_mark()
    call()
    return high_water_mark() - before


def high_water_mark() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shape_argument(parser)
    shape = parser.parse_args().shape
    common.use_warm_allocator()
    with common.single_rank() as device:
        shapes = (shape, dataclasses.replace(shape, tokens=FACTOR * shape.tokens))
        workloads = [Workload.make(Case(f"{each.tokens} tokens", each), device) for each in shapes]
        workloads.append(Workload.make(Case("skewed", shape, skewed=True), device))
        layer = baselines.build(OURS, workloads[0])
        calls = {workload.case.name: functools.partial(step, layer, workload) for workload in workloads}
        step(layer, workloads[0])
        peaks = [peak_bytes(call, device) / 2**20 for call in calls.values()]
        times = [1000 * seconds for seconds in median_seconds(calls, REPEATS).values()]
    rows = [["", *calls, "more tokens, ratio", "skewed, ratio"]]
    for title, values in (("ms", times), ("peak MiB", peaks)):
        ratios = [f"{value / values[0]:.2f}" if values[0] else "-" for value in values[1:]]
        rows.append([title, *(f"{value:.1f}" for value in values), *ratios])
    print(shape, *columns(rows), sep="\n")


if __name__ == "__main__":
    main()
