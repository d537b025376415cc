"""This machine's chip and CANN release, and the limits in which the releases differ.

Limits have only ever loosened. So ranks with different releases go by the oldest among them, a release that is not
listed goes by the last one before it, and one that is older or does not say which it is goes by the first.
"""

import ctypes
import functools
import math
import multiprocessing
import os
import re
from collections.abc import Callable
from typing import NamedTuple

import torch_npu

from ds_moe_npu.utils.private import TORCH_NPU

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
    if 0 < local_rank < torch_npu.npu.device_count() and TORCH_NPU.get("_npu_getDeviceWithoutSet")() <= 0:
        torch_npu.npu.set_device(local_rank)


def soc_name() -> str:
    """The runtime's name for the chip, such as "Ascend910B3". Empty if it finds none.

    torch_npu's own query would initialise the current device, which is device 0 until the job has set its own.
    """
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


class Release(NamedTuple):
    name: str
    torch_npu: tuple[str, ...]  # the builds that the vendor made for it
    fused_mib: tuple[float, float]  # the least and the most that the fused operators take for one peer
    # Dispatch and combine v2 under an A2's "fullmesh" algorithm:
    a2_ranks: tuple[int, ...]
    a2_experts_per_rank: int
    a2_experts: int
    a2_mask_dims: int


_SERVERS = (16, 32, 64, 128, 256)
_ANY = (*range(2, 9), *_SERVERS)
_LATEST = ("2.12.0", "2.13.0", "2.14.0")  # the vendor's table ends with the first
RELEASES = (
    Release("8.3.RC1", ("2.7.1",), (2, 100), _SERVERS, 24, 512, 1),
    Release("8.5.0", ("2.7.1.post2", "2.9.0"), (2, math.inf), _SERVERS, 24, 512, 2),
    Release("9.0.0", ("2.7.1.post4", "2.9.0.post2"), (0, math.inf), _ANY, 512, 512, 2),
    Release("9.1.0", ("2.7.1.post8", "2.9.0.post6", "2.10.0.post4", *_LATEST), (0, math.inf), _ANY, 1024, 1024, 2),
)


def version() -> str:
    """What this rank's CANN calls itself, such as "8.3.RC1". Empty if it does not say."""
    return torch_npu.npu.utils.get_cann_version()


def torch_npu_build() -> str:
    """The installed torch_npu as `RELEASES` names it, such as "2.7.1.post8"."""
    return torch_npu.__version__.partition("+")[0]


def release_index() -> int:
    """Where in `RELEASES` this rank's limits are. The ranks of a group take the least."""
    return sum(_series(release.name) <= _series(version()) for release in RELEASES[1:])


def mismatch(build: str) -> str:
    """What is wrong with this build of torch_npu beside this CANN: "" if nothing, or if either is not known."""
    built_for = next((release for release in RELEASES if build in release.torch_npu), None)
    if built_for is None or not _series(version()) or built_for is RELEASES[release_index()]:
        return ""
    return f"torch_npu {build} was built for CANN {built_for.name}, but this is CANN {version()}."


def _series(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", name)[:2]))
