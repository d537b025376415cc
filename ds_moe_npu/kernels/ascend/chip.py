"""Which chip this machine has, and which device is this rank's.

torch_npu's own query initialises the current device, which is device 0 on every rank until the job has set its own.
"""

import ctypes
import functools
import multiprocessing
import os
import re
from collections.abc import Callable

import torch_npu

_FAMILIES = {"A2": r"Ascend910B\d", "A3": r"Ascend910_93", "950": r"Ascend(950|910_95)"}
# A bare "Ascend910B" is a grade of the first 910, not an A2.
_WITHOUT_MOE_OPERATORS = r"Ascend310|Ascend910(Pro|Premium)?[AB]?$"


def bind_device() -> None:
    """Make device `LOCAL_RANK` the current one, unless the program has moved off device 0 itself.

    HCCL's barriers and object collectives use the current device, and it refuses two ranks on one. DeepSpeed sets the
    device only as it builds an engine.
    """
    if multiprocessing.current_process().name != "MainProcess":  # A data loader's worker inherits LOCAL_RANK.
        return
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    # `current_device` would start device 0 on every rank.
    if 0 < local_rank < torch_npu.npu.device_count() and torch_npu._C._npu_getDeviceWithoutSet() <= 0:
        torch_npu.npu.set_device(local_rank)


def soc_name() -> str:
    """The runtime's name for the chip, such as "Ascend910B3". Empty if it finds none."""
    return (_query()() or b"").decode()


@functools.cache
def _query() -> Callable[[], bytes | None]:
    query = ctypes.CDLL("libascendcl.so").aclrtGetSocName
    query.restype = ctypes.c_char_p
    return query


def family() -> str | None:
    """The chip as "A2", "A3" or "950"; None for any other."""
    return _family_of(soc_name())


@functools.cache
def _family_of(name: str) -> str | None:
    return next((key for key, pattern in _FAMILIES.items() if re.match(pattern, name)), None)


def require_moe_operators() -> None:
    name = soc_name()
    if re.match(_WITHOUT_MOE_OPERATORS, name):
        raise RuntimeError(f"the chip is an {name}, and CANN's MoE operators need an Atlas A2 or later.")
