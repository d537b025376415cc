"""The values that describe one dispatch or combine, and those checks of them that are the same on every device.

Letters: B tokens on this rank, K choices per token, H hidden size, W ranks, E routed experts, e experts per rank,
A rows that can arrive at this rank.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.dispatch import ExpertPlacement
from ds_moe_npu.kernels import DTYPES
from ds_moe_npu.utils.validation import check_eager, check_indices, check_shape

ALGORITHMS = ("", "fullmesh", "fullmesh_v1", "fullmesh_v2", "hierarchy")
MAX_SHARED_EXPERTS = 4
MAX_SIZE = 2**20


class RankRoles(NamedTuple):
    """The first `shared_ranks` hold one shared expert each, and the others hold the routed experts."""

    ranks: int
    experts: int
    shared: int = 0
    shared_ranks: int = 0

    @classmethod
    def checked(cls, ranks: int, experts: int, shared: int, shared_ranks: int) -> "RankRoles":
        experts = read_size("The number of experts", experts, 1)
        shared = read_size("The number of shared experts", shared, 0, MAX_SHARED_EXPERTS)
        shared_ranks = read_size("The number of shared-expert ranks", shared_ranks, 0, ranks - 1)
        if (shared, shared_ranks) == (1, 0):  # torch_npu's default, which means none
            shared = 0
        if (shared or shared_ranks) and not (shared and shared_ranks and shared_ranks % shared == 0):
            raise ValueError(
                f"{shared} shared experts cannot be spread over {shared_ranks} ranks. Give each the same number of "
                "ranks, at least one."
            )
        if experts % (ranks - shared_ranks):
            raise ValueError(f"{experts} experts cannot be spread evenly over {ranks - shared_ranks} ranks.")
        return cls(ranks, experts, shared, shared_ranks)

    @property
    def per_rank(self) -> int:
        return ExpertPlacement(self.experts, self.ranks - self.shared_ranks).per_rank

    @property
    def targets(self) -> ExpertPlacement:
        """The destinations of rows, numbered e for each rank. A shared-expert rank uses only its first."""
        return ExpertPlacement(self.per_rank * self.ranks, self.ranks)

    def experts_on(self, rank: int) -> int:
        return 1 if rank < self.shared_ranks else self.per_rank


class Call(NamedTuple):
    """The sizes and options of a dispatch or combine, which must be the same on all ranks."""

    roles: RankRoles
    max_tokens: int  # on any rank
    hidden: int
    k: int
    dtype: torch.dtype
    int8: bool = False
    algorithm: str = ""
    zero: int = 0
    copy: int = 0
    const: int = 0
    layer: int = 0  # its number in the group, if a layer makes the call

    @property
    def id_limit(self) -> int:
        return self.roles.experts + self.zero + self.copy + self.const

    def capacity(self, rank: int) -> int:
        """A: the most rows that this rank can receive."""
        roles = self.roles
        if rank < roles.shared_ranks:
            return self.max_tokens * -(-roles.ranks // (roles.shared_ranks // roles.shared))
        return self.max_tokens * roles.ranks * min(roles.per_rank, self.k)


class Tokens(NamedTuple):
    """The checked tensors of a dispatch."""

    x: Tensor  # [B, H]
    ids: Tensor  # [B, K]
    mask: Tensor | None  # [B] or [B, K] bool
    weights: Tensor | None  # [B, K] fp32
    smoothing: Tensor | None = None  # [shared + E, H] fp32
    waits: Tensor | None = None  # [W] int64
    running_totals: bool = False
    prepared: bool = False  # by `Exchange.prepare`, from a router's ids, which need no check that waits for the device


class Dispatched(NamedTuple):
    expand_x: Tensor
    dynamic_scales: Tensor
    expand_idx: Tensor
    expert_token_nums: Tensor
    ep_recv_counts: Tensor
    expand_scales: Tensor


class LocalTerms(NamedTuple):
    """The inputs of the terms that a combine computes on this rank: shared, copy and constant experts."""

    shared_x: Tensor | None = None  # [B, H]
    x: Tensor | None = None  # [B, H]
    alpha_1: Tensor | None = None  # [const] or [const, H]
    alpha_2: Tensor | None = None
    v: Tensor | None = None  # [const, H]


class Results(NamedTuple):
    """The checked tensors of a combine."""

    rows: Tensor  # [A, H]
    ids: Tensor  # [B, K]
    mask: Tensor | None
    weights: Tensor  # [B, K] fp32
    assist: Tensor
    counts: Tensor
    expand_scales: Tensor | None
    waits: Tensor | None = None
    local: LocalTerms = LocalTerms()
    prepared: bool = False


class Options(NamedTuple):
    """The arguments that dispatch and combine have in common, as they were given."""

    moe_expert_num: int
    expert_shard_type: int
    shared_expert_num: int
    shared_expert_rank_num: int
    global_bs: int
    comm_alg: str
    zero_expert_num: int
    copy_expert_num: int
    const_expert_num: int


_NOT_TENSORS = {"self", *Options._fields, "quant_mode", "comm_quant_mode", "expert_token_nums_type"}


def read_call(given: dict[str, Any], ranks: int, device_type: str, name: str, quant_mode: str) -> Call:
    """Check what a dispatch and a combine have in common, and return the sizes and options.

    Args:
        given: all arguments of the buffer's method, by name.
        name, quant_mode: what that method calls its rows, and its choice of int8.
    """
    check_tensors(device_type, **{key: value for key, value in given.items() if key not in _NOT_TENSORS})
    rows, ids, options = given[name], given["expert_ids"], Options._make(map(given.get, Options._fields))
    check_choice(quant_mode, given[quant_mode], (0, 2))
    check_shape(name, rows, "B" if name == "x" else "A", "H")
    check_shape("expert_ids", ids, "B", "K")
    check_indices("expert_ids", ids, rows)
    if rows.dtype not in DTYPES:
        raise TypeError(f"{name} is {rows.dtype}, but it should be bfloat16, float16 or float32.")
    # An argument of another type may have no hash. It gets its proper error without the cache.
    build = _call if all(type(option) in (int, str) for option in options) else _call.__wrapped__
    call = build(ranks, *ids.shape, rows.shape[1], rows.dtype, given[quant_mode] == 2, options)
    if (mask := given["x_active_mask"]) is not None:
        check_typed("x_active_mask", mask, torch.bool, *ids.shape[: max(mask.dim(), 1)])
    if (waits := given["performance_info"]) is not None:
        check_typed("performance_info", waits, torch.int64, ranks)
    return call


@functools.lru_cache(maxsize=1024)
def _call(ranks: int, tokens: int, k: int, hidden: int, dtype: torch.dtype, int8: bool, options: Options) -> Call:
    check_choice("expert_shard_type", options.expert_shard_type, (0,))
    check_choice("comm_alg", options.comm_alg, ALGORITHMS)
    roles = RankRoles.checked(ranks, options.moe_expert_num, options.shared_expert_num, options.shared_expert_rank_num)
    zero, copy, const = (read_size(name, getattr(options, name), 0) for name in Options._fields[-3:])
    global_bs = read_size("global_bs", options.global_bs, 0, MAX_SIZE * ranks)
    if global_bs % ranks:
        raise ValueError(f"global_bs is {global_bs}, but it should be the largest batch times the {ranks} ranks.")
    max_tokens = global_bs // ranks or read_size("The number of tokens", tokens, 0)
    if tokens > max_tokens:
        raise ValueError(
            f"There are {tokens} tokens, but global_bs={global_bs} allows {max_tokens} on each rank. "
            f"Pass at least {tokens * ranks}, on all ranks."
        )
    read_size("The number of choices per token", k, 1, roles.experts + zero + copy + const)
    read_size("The hidden size", hidden, 1)
    return Call(roles, max_tokens, hidden, k, dtype, int8, options.comm_alg, zero, copy, const)


def check_tensors(device_type: str, **tensors: Any) -> None:
    """Check that those which are not None are tensors on the buffer's device, and need no gradient."""
    check_eager(*tensors.values())
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} should be a tensor, not {type(tensor).__name__}.")
        if tensor.device.type != device_type:
            raise ValueError(f"{name} is on {tensor.device}, but this buffer's group is for {device_type} tensors.")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but the decode buffer has no backward pass. Call it under "
                "torch.no_grad(), or use ops.dispatch_mlp_combine."
            )


def check_typed(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | str) -> None:
    check_shape(name, tensor, *shape)
    if tensor.dtype != dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but it should be {dtype}.")


def read_floats(name: str, tensor: Tensor, *shape: int) -> Tensor:
    """Check a floating-point argument, and return it as contiguous fp32."""
    _check_floats(name, tensor, *shape)
    return tensor.float().contiguous()


def read_smoothing(call: Call, scales: Tensor | None) -> Tensor | None:
    if scales is None:
        return None
    if not call.int8:
        raise ValueError("scales smooth the tokens for int8, so they need quant_mode=2.")
    return read_floats("scales", scales, call.roles.shared + call.roles.experts, call.hidden)


def check_local_terms(call: Call, tokens: int, local: LocalTerms) -> None:
    if local.shared_x is not None:
        if call.roles.shared_ranks:
            raise ValueError("shared_expert_x stands in for shared-expert ranks, so it needs shared_expert_rank_num=0.")
        _check_floats("shared_expert_x", local.shared_x, tokens, call.hidden)
    if call.copy or call.const:
        _check_floats("ori_x", _needed("ori_x", local.x, "copy and constant"), tokens, call.hidden)
    if call.const:
        _check_floats("const_expert_v", _needed("const_expert_v", local.v, "constant"), call.const, call.hidden)
        for name, given in (("const_expert_alpha_1", local.alpha_1), ("const_expert_alpha_2", local.alpha_2)):
            alpha = _needed(name, given, "constant")
            _check_floats(name, alpha, *(call.const, call.hidden)[: max(alpha.dim(), 1)])


def _needed(name: str, tensor: Tensor | None, kind: str) -> Tensor:
    if tensor is None:
        raise ValueError(f"{name} is missing, and {kind} experts need it.")
    return tensor


def _check_floats(name: str, tensor: Tensor, *shape: int) -> None:
    check_shape(name, tensor, *shape)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} is {tensor.dtype}, but it should have a floating-point dtype.")


def read_size(name: str, value: Any, least: int, most: int = MAX_SIZE) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} should be an integer, not {value!r}.") from None
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, but it should be from {least} to {most}.")
    return value


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but it should be {' or '.join(map(repr, choices))}.")
