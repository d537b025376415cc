"""Listing our exchanges in DeepSpeed's `comms_logger`.

To find stragglers, it pairs the ranks' entries by their sizes and expects equally many of each. Our sizes follow the
routing, so all are entered under 0, and the plan does not let the volume decide on the number of chunks.
"""

import contextlib
import time
from collections.abc import Iterator

import deepspeed.comm
from deepspeed.accelerator import get_accelerator

from ds_moe_npu.log import Fallback

_NAME = "all_to_all_single"
_WAITING = Fallback("each all-to-all is waited for", "comms_logger is timing it", "Disable it to get the overlap back")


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
