"""The CANN releases in use, and every limit in which they differ.

Limits have only ever loosened. So ranks with different releases go by the oldest among them, a release that is not
listed goes by the last one before it, and one that is older or does not say which it is goes by the first.
"""

import math
import re
from typing import NamedTuple

import torch_npu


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
