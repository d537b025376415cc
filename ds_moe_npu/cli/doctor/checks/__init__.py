"""The doctor's checks: running each computation beside its reference, and judging the difference.

Every module here is run, in the order of the names. It defines `checks(site, dtype)`, which yields a `Check` for each
thing that applies to this site, and the same ones on every rank. Each is run before the next is asked for.
"""

import importlib
import pkgutil
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from ds_moe_npu.cli.doctor import Findings, Result
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.utils.collective_errors import gather_objects
from ds_moe_npu.utils.private import TORCH

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 4e-2, torch.float16: 5e-3}
REPEATS = 3


class Site(NamedTuple):
    """Where the checks run."""

    device: torch.device
    backend: Backend
    plain: Backend  # the `torch` back end, which computes the references on the CPU
    ranks: int
    rank: int

    def random(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape).to(dtype).to(self.device)

    def sizes(self) -> tuple[int, int, int]:
        """Tokens, hidden size and expert width. A CPU without half-precision instructions is very slow."""
        return (48, 64, 48) if self.device.type == "cpu" else (1024, 1024, 768)


class Check(NamedTuple):
    """Two ways to compute the same tensors, alone or in tuples and lists. Integers must agree exactly."""

    name: str
    run: Callable[[], Any]
    reference: Callable[[], Any]


def run_all(site: Site, findings: Findings) -> None:
    for entry in sorted(pkgutil.iter_modules(__path__), key=lambda entry: entry.name):
        findings.add("stage", f"loading the {entry.name} checks")
        module = importlib.import_module(f"{__name__}.{entry.name}")
        for dtype, tolerance in TOLERANCES.items():
            dtype_name = str(dtype).removeprefix("torch.")
            findings.add("stage", f"preparing the {entry.name} checks in {dtype_name}")
            torch.manual_seed(site.rank)
            for check in module.checks(site, dtype):
                findings.add("stage", f"running {check.name} in {dtype_name}")
                findings.add("result", _worst(site, _judge(site, check, Result(check.name, dtype_name, tolerance))))


def _judge(site: Site, check: Check, result: Result) -> Result:
    # Every rank runs both sides equally often, whatever the values, since they may hold collectives.
    try:
        tree_leaves = TORCH.get("tree_leaves")
        # Both results are alive at once, or a kernel that writes nothing could pass on the other's freed memory.
        actual, expected = ([t.detach().cpu() for t in tree_leaves(side)] for side in (check.run(), check.reference()))
        ms, reference_ms = _milliseconds(site, check.run), _milliseconds(site, check.reference)
    except Exception as error:
        return result._replace(failure=f"{type(error).__name__}: {' '.join(str(error).split())}")
    result = result._replace(ms=ms, reference_ms=reference_ms)
    if [(t.shape, t.dtype) for t in actual] != [(t.shape, t.dtype) for t in expected]:
        return result._replace(failure="wrong shape or dtype")
    if not all(tensor.isfinite().all() for tensor in actual + expected):
        return result._replace(failure="NaN or infinity")
    largest = max(_errors(actual, expected), default=0.0)
    return result._replace(error=largest, failure="wrong values" if largest > result.tolerance else "")


def _errors(actual: list[Tensor], expected: list[Tensor]) -> Iterator[float]:
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs.numel() > 0:
            scale = float(theirs.abs().max()) if theirs.is_floating_point() else 1
            yield float((ours.double() - theirs.double()).abs().max()) / (scale or 1)


def _milliseconds(site: Site, function: Callable[[], Any]) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        function()
        if site.device.type != "cpu":
            get_accelerator().synchronize()
        times.append((time.perf_counter() - started) * 1e3)
    return statistics.median(times)


def _worst(site: Site, result: Result) -> Result:
    """Of all ranks' results."""
    if result.failure and site.ranks > 1:
        result = result._replace(failure=f"{result.failure} on rank {site.rank}")
    return max(gather_objects(result), key=lambda other: (bool(other.failure), other.error or 0))
