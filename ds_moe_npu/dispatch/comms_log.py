"""Listing our exchanges in DeepSpeed's `comms_logger`."""

import contextlib
import time
from collections.abc import Iterator

import deepspeed.comm
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from ds_moe_npu.log import Fallback

_NAME = "all_to_all_single"
_WAITING = Fallback("each all-to-all is waited for", "comms_logger is timing it", "Disable it to get the overlap back")


def is_on() -> bool:
    logger = deepspeed.comm.comms_logger
    return logger.enabled and (logger.prof_all or _NAME in logger.prof_ops)


@contextlib.contextmanager
def recorded(rows: Tensor, group: dist.ProcessGroup) -> Iterator[None]:
    """A collective, around the whole of an exchange of `rows`.

    The size is the group's mean: to find stragglers, the logger pairs the ranks' entries by their sizes.
    """
    _WAITING.log()
    get_accelerator().synchronize()
    start = time.perf_counter()
    yield
    get_accelerator().synchronize()
    milliseconds = 1000 * (time.perf_counter() - start)
    dist.all_reduce(total := torch.tensor([rows.nbytes], device=rows.device), group=group)
    deepspeed.comm.comms_logger.append(_NAME, _NAME, milliseconds, int(total) // dist.get_world_size(group))
