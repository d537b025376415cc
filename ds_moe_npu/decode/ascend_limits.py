"""What dispatch and combine v2 accept on each chip, under each algorithm and CANN release."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ds_moe_npu.decode.call import Call
from ds_moe_npu.decode.hccl_buffer import Volume, required_mib
from ds_moe_npu.kernels.ascend.hardware import RELEASES, Release


class Limits(NamedTuple):
    chip: str
    algorithm: str
    ranks: Sequence[int]
    tokens: int
    hidden: range
    k: int = 16
    experts: int = 1024
    per_rank: int = 1024
    mask_dims: int = 0  # the most that a mask may have
    shared: bool = False
    copy: bool = False  # and zero
    const: bool = False
    unequal_batches: bool = True
    release: str = ""  # if another would have other limits

    def __str__(self) -> str:
        where = f" with CANN {self.release}" if self.release else ""
        return f"the {self.algorithm!r} algorithm on an Ascend {self.chip}{where}"


_A3_HIDDEN, _A3_RANKS = range(1024, 8193), range(2, 769)
_A3_MAX_TARGETS = 2048


def _offered(chip: str, cann: Release) -> list[Limits]:
    """The chip's algorithms, its default first."""
    if chip == "A2":
        sizes = 256, range(32, 7169, 32), 16, cann.a2_experts, cann.a2_experts_per_rank, cann.a2_mask_dims
        return [
            Limits(chip, "fullmesh", cann.a2_ranks, *sizes, copy=True, release=cann.name),
            Limits(chip, "hierarchy", (16, 32, 64), 512, range(32, 10241, 32), experts=512),
        ]
    meshes = [
        Limits(chip, "fullmesh_v1", _A3_RANKS, 512, _A3_HIDDEN, mask_dims=2, shared=True, copy=True, const=True),
        Limits(chip, "fullmesh_v2", _A3_RANKS, 256, _A3_HIDDEN, k=12, shared=True, unequal_batches=False),
    ]
    ranks = range(16, 257, 16)
    hierarchy = Limits(chip, "hierarchy", ranks, 256, _A3_HIDDEN, experts=512, mask_dims=1, unequal_batches=False)
    return [*meshes, hierarchy] if chip == "A3" else meshes


def refusal(chip: str, release: int, call: Call, buffer_mib: int) -> str:
    """Why a layer, which has a mask per slot, cannot make this call, or "". Names a later CANN that could."""
    reason = ""
    for later in range(release, len(RELEASES)):
        try:
            checked_limits(chip, later, call, 2, buffer_mib)
        except ValueError as error:
            reason = reason or str(error).rstrip(".")
        else:
            return reason and f"{reason}; CANN {RELEASES[later].name} or later on all ranks would serve it"
    return reason


@functools.lru_cache(maxsize=1024)
def checked_limits(chip: str, release: int, call: Call, mask_dims: int, buffer_mib: int) -> Limits:
    """The limits that apply to this call. Raises `ValueError`, naming the limit, if it is beyond one."""
    limits, roles = _find(_offered(chip, RELEASES[release]), call.algorithm), call.roles
    if call.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"Ascend's dispatch and combine take bfloat16 or float16, not {call.dtype}.")
    for what, value, allowed in [
        ("number of ranks", roles.ranks, limits.ranks),
        ("largest batch", call.max_tokens, range(1, limits.tokens + 1)),
        ("hidden size", call.hidden, limits.hidden),
        ("number of choices per token", call.k, range(1, limits.k + 1)),
        ("number of experts", roles.experts, range(1, limits.experts + 1)),
        ("number of experts per rank", roles.per_rank, range(1, limits.per_rank + 1)),
    ]:
        if value not in allowed:
            raise ValueError(f"The {what} is {value}, but {limits} takes {_in_words(allowed)}.")
    if chip != "A2" and roles.targets.experts > _A3_MAX_TARGETS:
        raise ValueError(f"Experts per rank times ranks is above {_A3_MAX_TARGETS}, the limit of {limits}.")
    for what, refused in [
        ("shared-expert ranks", roles.shared and not limits.shared),
        (f"{mask_dims}-D x_active_mask", mask_dims > limits.mask_dims),
        ("zero or copy experts", (call.zero or call.copy) and not limits.copy),
        ("constant experts", call.const and not limits.const),
    ]:
        if refused:
            raise ValueError(f"There is no support for {what} in {limits}.")
    volume = Volume(roles, call.max_tokens, call.hidden, call.k, roles.shared, limits.algorithm)
    if (needed := required_mib(volume, chip)) > buffer_mib:
        raise ValueError(
            f"The HCCL buffer has {buffer_mib} MiB, too little for {call.max_tokens} tokens per rank. Set "
            f"HCCL_BUFFSIZE={needed} or more on all ranks, before the job starts."
        )
    return limits


def _find(offered: list[Limits], algorithm: str) -> Limits:
    if algorithm in ("", "fullmesh", "fullmesh_v1"):
        return offered[0]
    for limits in offered:
        if limits.algorithm == algorithm:
            return limits
    names = " and ".join(repr(limits.algorithm) for limits in offered)
    raise ValueError(f"comm_alg is {algorithm!r}, but an Ascend {offered[0].chip} has only {names}.")


def _in_words(allowed: Sequence[int]) -> str:
    if not isinstance(allowed, range):
        return ", ".join(map(str, allowed))
    return f"{allowed[0]} to {allowed[-1]}" + (f" in steps of {allowed.step}" if allowed.step > 1 else "")
