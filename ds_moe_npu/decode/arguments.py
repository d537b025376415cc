"""Checking the buffer's arguments, as far as that is the same on every device and needs no tensor's values."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.decode.call import ALGORITHMS, MAX_SIZE, Call, LocalTerms, RankRoles, check_choice, read_size
from ds_moe_npu.kernels import DTYPES
from ds_moe_npu.utils.validation import check_eager, check_indices, check_shape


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


def read_call(ranks: int, name: str, rows: Tensor, ids: Tensor, int8: bool, options: Options) -> Call:
    """Check the sizes and options of a dispatch or combine, and return them. `name` is the argument name of `rows`."""
    check_shape("expert_ids", ids, "B", "K")
    check_indices("expert_ids", ids, rows)
    if rows.dtype not in DTYPES:
        raise TypeError(f"{name} is {rows.dtype}, but it should be bfloat16, float16 or float32.")
    # An argument of another type may have no hash. It gets its proper error without the cache.
    build = _call if all(type(option) in (int, str) for option in options) else _call.__wrapped__
    return build(ranks, *ids.shape, rows.shape[1], rows.dtype, int8, options)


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


def check_mask_and_waits(call: Call, ids: Tensor, mask: Tensor | None, waits: Tensor | None) -> None:
    if mask is not None:
        check_typed("x_active_mask", mask, torch.bool, *ids.shape[: max(mask.dim(), 1)])
    if waits is not None:
        check_typed("performance_info", waits, torch.int64, call.roles.ranks)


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
