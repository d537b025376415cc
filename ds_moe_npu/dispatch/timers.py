"""The phases of a pass: ranges for the profiler, and the times that DeepSpeed's `wall_clock_breakdown` prints."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from deepspeed.accelerator import get_accelerator
from deepspeed.utils.timer import SynchronizedWallClockTimer
from torch.profiler import record_function

from ds_moe_npu.private import TORCH

# Given the name of a phase, the context to run it in.
Phase = Callable[[str], contextlib.AbstractContextManager[object]]

# On any other device, a vendor's profiler may be listening without torch knowing.
_TORCH_KNOWS_PROFILERS = get_accelerator().device_name() in ("cpu", "cuda")
_is_profiling = TORCH.get("_profiler_enabled")


def profiler_phases() -> Phase:
    """A range costs more than a small operator, so there are none unless a profiler may be listening."""
    return contextlib.nullcontext if _TORCH_KNOWS_PROFILERS and not _is_profiling() else _range


def timed_phases(report: Callable[[Mapping[str, float]], None]) -> Phase:
    """Add up each phase's milliseconds, and `report` them when the outermost phase, "moe", ends."""
    totals: defaultdict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        timer = SynchronizedWallClockTimer.Timer(name)
        timer.start()
        with profiler_phases()(name):
            yield
        timer.stop()
        totals[name] += timer.elapsed()
        if name == "moe":
            report(totals)

    return phase


def _range(name: str) -> record_function:
    return record_function(f"ds_moe_npu::{name}")
