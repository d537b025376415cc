"""Timing a pass, for the profiler and for DeepSpeed's `wall_clock_breakdown` and `comms_logger`.

To find stragglers, it pairs the ranks' entries by their sizes and expects equally many of each. Our sizes follow the
routing, so all are entered under 0, and the plan does not let the volume decide on the number of chunks.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import deepspeed.comm
from deepspeed.accelerator import get_accelerator
from deepspeed.utils.timer import SynchronizedWallClockTimer
from torch.profiler import record_function

from ds_moe_npu.utils.log import Fallback
from ds_moe_npu.utils.private import TORCH

# Given the name of a phase, the context to run it in.
Phase = Callable[[str], contextlib.AbstractContextManager[object]]

# On any other device, a vendor's profiler may be listening without torch knowing.
_TORCH_KNOWS_PROFILERS = get_accelerator().device_name() in ("cpu", "cuda")
_is_profiling = TORCH.get("_profiler_enabled")
_NAME = "all_to_all_single"
_WAITING = Fallback("each all-to-all is waited for", "comms_logger is timing it", "Disable it to get the overlap back")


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


def is_on() -> bool:
    logger = deepspeed.comm.comms_logger
    return logger.enabled and (logger.prof_all or _NAME in logger.prof_ops)


@contextlib.contextmanager
def recorded() -> Iterator[None]:
    """Around the whole of an exchange."""
    _WAITING.log()
    get_accelerator().synchronize()
    start = time.perf_counter()
    yield
    get_accelerator().synchronize()
    deepspeed.comm.comms_logger.append(_NAME, _NAME, 1000 * (time.perf_counter() - start), 0)
