"""Profiler ranges, and the times that DeepSpeed's `wall_clock_breakdown` prints."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from deepspeed.accelerator import get_accelerator
from deepspeed.utils.timer import SynchronizedWallClockTimer
from torch.profiler import record_function

from ds_moe_npu.private import TORCH

_ON_CPU = get_accelerator().device_name() == "cpu"


class Clock:
    """Marks the phases of one call for the profiler and, while `timed`, adds up their milliseconds."""

    def __init__(self, timed: bool = False) -> None:
        self.timed = timed
        self.totals: defaultdict[str, float] = defaultdict(float)

    def phase(self, name: str) -> contextlib.AbstractContextManager[object]:
        if self.timed:
            return self._timed(name)
        # A range costs more than a small operator. Only on a CPU is it certain that no vendor's profiler is listening.
        if _ON_CPU and not TORCH.get("_profiler_enabled")():
            return contextlib.nullcontext()
        return record_function(f"ds_moe_npu::{name}")

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        timer = SynchronizedWallClockTimer.Timer(name)
        timer.start()
        with Clock().phase(name):
            yield
        timer.stop()
        self.totals[name] += timer.elapsed()
