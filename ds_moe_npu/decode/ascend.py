"""The decode exchange on Ascend: torch_npu's dispatch and combine v2, on a communicator of their own.

First come their limits: what they accept on each chip, under each algorithm and CANN release.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.decode import arithmetic
from ds_moe_npu.decode.call import Call, Dispatched, Results, Tokens
from ds_moe_npu.decode.exchange import Exchange, Kind, Unavailable, digest, notice
from ds_moe_npu.decode.hccl_buffer import MIB, required_mib
from ds_moe_npu.dispatch.group import ExpertGroup, inherit_timeout
from ds_moe_npu.kernels.ascend import hardware
from ds_moe_npu.kernels.ascend.fused import communicator_name
from ds_moe_npu.kernels.ascend.hardware import RELEASES, Release
from ds_moe_npu.utils.private import TORCH

_DEFAULT_BUFFER_MIB = 200
_A3_HIDDEN, _A3_RANKS = range(1024, 8193), range(2, 769)
_A3_MAX_TARGETS = 2048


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
    if (needed := required_mib(call._replace(algorithm=limits.algorithm), chip)) > buffer_mib:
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


class _Communicator(NamedTuple):
    name: str
    members: list[int]
    buffer_mib: int  # the least among the members


# A communicator holds twice HCCL_BUFFSIZE of device memory, so it serves one exchange after another. Destroying it
# would make torch give its name, and so its stale keys in the store, to a later group.
_idle: "weakref.WeakKeyDictionary[dist.ProcessGroup | None, list[_Communicator]]" = weakref.WeakKeyDictionary()


def _reserve_communicator(exchange: Exchange) -> _Communicator:
    """Reserve a communicator of these ranks until `exchange` is freed. Only the group's members call this."""
    group = exchange.ep_group.process_group
    members, idle = dist.get_process_group_ranks(group), _idle.setdefault(dist.group.WORLD, [])
    if members != sorted(members):
        raise ValueError(f"The decode buffer needs a group whose ranks ascend, not {members}.")
    _, buffers, joined, *_ = zip(*exchange.share(notice(Kind.STEP, _buffer_mib(), _groups_joined())), strict=True)
    found = next((each for each in reversed(idle) if each[1:] == (members, min(buffers))), None)
    # An exchange may live longer on one rank than on another.
    offers = {each[1] for each in exchange.share(notice(Kind.STEP, digest(found)))}
    if found is not None and len(offers) == 1:
        idle.remove(found)
    else:
        backend = dist.get_backend(group)
        # torch names such a group after its ranks and the number of groups joined, and the names must be equal.
        while _groups_joined() < max(joined):
            dist.new_group([dist.get_rank()], backend=backend, use_local_synchronization=True)
        own = dist.new_group(members, backend=backend, use_local_synchronization=True)
        inherit_timeout(own, group)
        found = _Communicator(communicator_name(own), members, min(buffers))
    weakref.finalize(exchange, idle.append, found)
    return found


def _buffer_mib() -> int:
    """What HCCL gives a communicator that is created now."""
    setting = os.environ.get("HCCL_BUFFSIZE", "").strip() or str(_DEFAULT_BUFFER_MIB)
    return min(int(setting), 2**31 - 1) if setting.isdecimal() else 0


def _groups_joined() -> int:
    return len(TORCH.get("_world").pg_names)


class AscendExchange(Exchange):
    """Rows travel by torch_npu's operators, and notices over torch.distributed."""

    name = "Ascend's dispatch and combine v2"
    counts_on_device = True

    def __init__(self, ep_group: ExpertGroup, device: torch.device, obstacle: str) -> None:
        """`obstacle` says why this rank cannot use the operators, if it cannot."""
        super().__init__(ep_group, device)
        self._chip = "" if obstacle else hardware.family() or ""
        mine = notice(Kind.STEP, digest(self._chip), hardware.release_index())
        _, chips, releases, *_ = zip(*self.share(mine), strict=True)
        if not self._chip:
            raise Unavailable(obstacle or f"the limits of {self.name} on an {hardware.soc_name()} are not known")
        if len(set(chips)) > 1:
            raise Unavailable("another rank has another chip, or cannot use dispatch and combine v2")
        self._release = min(releases)
        self.group_name, _, self._buffer_mib = _reserve_communicator(self)
        self.window_bytes = 2 * self._buffer_mib * MIB

    def errors_shared(self) -> contextlib.AbstractContextManager[None]:
        """The operators exchange no notices. A rank whose input is bad raises, and its peers time out."""
        return contextlib.nullcontext()

    def refusal(self, call: Call) -> str:
        return refusal(self._chip, self._release, call, self._buffer_mib)

    def prepare(self, call: Call, x: Tensor, ids: Tensor, weights: Tensor) -> Tokens:
        self.ep_group.lockstep.note(call.layer)  # the next step's entry shows whether all ranks were in this layer
        rows = call.max_tokens
        ids = _padded(ids.int(), rows, -1)
        return Tokens(_padded(x, rows, 1), ids.clamp(min=0), ids != -1, _padded(weights, rows), prepared=True)

    def dispatch(self, call: Call, tokens: Tokens) -> Dispatched:
        limits = self._limits(call, tokens)
        weighted = _weighs_in_dispatch(limits)
        if weighted and tokens.weights is None:
            raise ValueError(f"expert_scales is missing, and {limits} needs it in dispatch.")
        if not tokens.prepared:
            arithmetic.targets_of(call, self.ep_group.rank, tokens.ids, tokens.mask)
            if tokens.mask is not None and tokens.mask.dim() == 1 and (tokens.mask[1:] & ~tokens.mask[:-1]).any():
                raise ValueError("On Ascend a 1-D x_active_mask has every True before any False. Pass it as [B, K].")
        ids, keywords = _common_arguments(call, limits, tokens)
        rows, scales, assist, counts, runs, _, expand_scales = torch.ops.npu.npu_moe_distribute_dispatch_v2(
            _padded(tokens.x, len(ids), 1),  # quantising a row of zeros divides by zero
            ids,
            *self._identity(call),
            scales=tokens.smoothing,
            expert_scales=_padded(tokens.weights, len(ids)) if weighted and tokens.weights is not None else None,
            quant_mode=2 if call.int8 else 0,
            expert_token_nums_type=0 if tokens.running_totals else 1,
            comm_alg="" if limits.algorithm == "fullmesh_v1" else limits.algorithm,
            **keywords,
        )
        return Dispatched(rows, scales, assist, counts, runs, expand_scales)

    def combine(self, call: Call, results: Results) -> Tensor:
        limits, local = self._limits(call, results), results.local
        weighted = _weighs_in_dispatch(limits)
        if weighted and results.expand_scales is None:
            raise ValueError(f"expand_scales is missing, and {limits} needs it. It is dispatch's last result.")
        if call.int8 and limits.algorithm == "fullmesh":
            raise ValueError(f"There is no support for comm_quant_mode=2 in {limits}. It needs 'hierarchy'.")
        ids, keywords = _common_arguments(call, limits, results)

        # The operator adds the terms that are computed on this rank, as far as it can.
        # See `_common_arguments` for constant experts.
        inside = {} if call.const else {"ori_x": local.x if call.copy else None}
        if limits.shared and not call.const:
            inside["shared_expert_x"], local = local.shared_x, local._replace(shared_x=None)
        addend = arithmetic.local_sum(call if call.const else call._replace(copy=0), results._replace(local=local))
        output = torch.ops.npu.npu_moe_distribute_combine_v2(
            results.rows.contiguous(),
            ids,
            results.assist,
            results.counts,
            _padded(results.weights, len(ids)),
            *self._identity(call),
            expand_scales=results.expand_scales if weighted else None,
            comm_quant_mode=2 if call.int8 else 0,
            comm_alg="" if limits.algorithm in ("fullmesh_v1", "fullmesh_v2") else limits.algorithm,
            **{name: _padded(term.to(call.dtype), len(ids)) for name, term in inside.items() if term is not None},
            **keywords,
        )[: len(results.ids)]
        if results.mask is not None:  # the operator leaves inactive tokens' rows unwritten
            output = output.masked_fill_(~arithmetic.active_tokens(results.mask), 0)
        return output if addend is None else (output + addend).to(call.dtype)

    def _identity(self, call: Call) -> tuple[str, int, int, int]:
        return self.group_name, self.ep_group.size, self.ep_group.rank, call.roles.experts

    def _limits(self, call: Call, given: Tokens | Results) -> Limits:
        mask, waits = given.mask, given.waits
        limits = checked_limits(self._chip, self._release, call, 0 if mask is None else mask.dim(), self._buffer_mib)
        if mask is None and not limits.unequal_batches and len(given.ids) != call.max_tokens:
            way_out = ", or an x_active_mask" if limits.mask_dims else ""
            raise ValueError(f"For {limits}, all ranks need the same number of tokens{way_out}.")
        if waits is not None and self._chip != "A2":
            raise ValueError(f"There is no support for performance_info on an Ascend {self._chip}, only on an A2.")
        if waits is not None and not waits.is_contiguous():
            raise ValueError("performance_info should be contiguous, as the operator adds to it in place.")
        return limits


def _weighs_in_dispatch(limits: Limits) -> bool:
    return limits.chip == "A2" or limits.algorithm == "hierarchy"


def _common_arguments(call: Call, limits: Limits, given: Tokens | Results) -> tuple[Tensor, dict[str, Any]]:
    """The ids and the keywords that both operators take.

    With a mask the operators need equal batches, so a rank's is padded with inactive tokens. Without one they need at
    least one token, so an empty batch gets a dummy, which the first K experts then count among their rows.
    """
    ids, mask, waits = given.ids.int(), given.mask, given.waits
    if mask is not None and not given.prepared:
        mask = _padded(mask, call.max_tokens)
        filler = torch.arange(call.k, dtype=torch.int32, device=ids.device)
        ids = torch.where(mask.view(len(mask), -1), _padded(ids, len(mask)), filler)
    elif len(ids) == 0:
        ids = torch.arange(call.k, dtype=torch.int32, device=ids.device)[None]
    equal = mask is not None or not limits.unequal_batches
    # CANN's releases disagree on the shape of the constant experts' alphas. So if there are any, the operators treat
    # all special experts as zero experts, and `combine` adds their terms afterwards.
    zero, copy = (call.zero + call.copy + call.const, 0) if call.const else (call.zero, call.copy)
    return ids.contiguous(), {
        "x_active_mask": mask,
        "shared_expert_num": call.roles.shared,
        "shared_expert_rank_num": call.roles.shared_ranks,
        "global_bs": 0 if equal else call.max_tokens * call.roles.ranks,
        # These need newer entry points of CANN, so they are passed only when they are used.
        **({"zero_expert_num": zero, "copy_expert_num": copy} if zero or copy else {}),
        **({} if waits is None else {"performance_info": waits}),
    }


def _padded(tensor: Tensor, rows: int, value: int = 0) -> Tensor:
    if len(tensor) == 0:
        return tensor.new_full((rows, *tensor.shape[1:]), value)
    padding = (0, 0) * (tensor.dim() - 1) + (0, rows - len(tensor))
    return (functional.pad(tensor, padding, value=value) if padding[-1] else tensor).contiguous()
