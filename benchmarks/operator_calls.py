"""Operator calls and host synchronisations in one forward and backward, for our layer and stock MoE, on one rank.

A call is a torch operator that is no mere view, or an entry into our extension (whatever it does inside).
A synchronisation is a call whose result the host must wait for when the tensors are on an accelerator.
"""

import argparse
import dataclasses
import sys
from collections import Counter
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import common
from ds_moe_npu.cli.bench import add_shape_argument, baselines
from ds_moe_npu.cli.bench.cases import OURS, STOCK, Case
from ds_moe_npu.cli.bench.measure import step
from ds_moe_npu.cli.bench.workload import Workload
from ds_moe_npu.utils.log import columns


class Census(TorchDispatchMode):
    """Counts by name. A dispatch mode sees neither `tolist` nor pybind11 functions, so a profile hook counts those."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.views: Counter[str] = Counter()
        self.synchronisations: Counter[str] = Counter()
        self.in_extension = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.in_extension and func.namespace != "profiler":
            (self.views if func.is_view else self.calls)[str(func)] += 1
            if waits(func, args, kwargs or {}):
                self.synchronisations[str(func)] += 1
        return func(*args, **(kwargs or {}))

    def profile(self, frame: FrameType, event: str, function: Any) -> None:
        if not event.startswith("c_"):
            return
        if (function.__module__ or "").startswith("ds_moe_npu"):
            self.in_extension = event == "c_call"
            self.calls[f"extension.{function.__name__}"] += self.in_extension
        elif event == "c_call" and function.__name__ in ("tolist", "numpy") and torch.is_tensor(function.__self__):
            self.synchronisations[function.__name__] += 1


def waits(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operator's result, or its size, depends on values that the host must read."""
    if operator.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def count(name: str, workload: Workload) -> Census:
    layer = baselines.build(name, workload)
    step(layer, workload)
    # The profile hook belongs to this thread, so the backward must run on it too.
    with torch.autograd.set_multithreading_enabled(False), Census() as census:
        sys.setprofile(census.profile)
        try:
            step(layer, workload)
        finally:
            sys.setprofile(None)
    return census


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shape_argument(parser)
    parser.add_argument("--list", action="store_true", help="also name our layer's calls and synchronisations")
    args = parser.parse_args()
    fewer = dataclasses.replace(args.shape, experts=max(args.shape.experts // 4, args.shape.k))
    rows, details = [["", "experts", "calls", "views", "synchronisations"]], []
    with common.single_rank() as device:
        for shape in (fewer, args.shape):
            workload = Workload.make(Case("calls", shape), device)
            for name in (OURS, STOCK):
                census = count(name, workload)
                totals = (census.calls.total(), census.views.total(), census.synchronisations.total())
                rows.append([name, *map(str, (shape.experts, *totals))])
                if args.list and name == OURS:
                    details += [f"\n{shape.experts} experts", f"calls: {dict(census.calls)}"]
                    details += [f"views: {dict(census.views)}", f"synchronisations: {dict(census.synchronisations)}"]
    print(*columns(rows), *details, sep="\n")


if __name__ == "__main__":
    main()
