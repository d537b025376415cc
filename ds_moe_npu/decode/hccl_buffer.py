"""How large an HCCL buffer the dispatch and combine operators need."""

import torch
from deepspeed.accelerator import get_accelerator

from ds_moe_npu.decode.call import ALGORITHMS, Call, RankRoles, check_choice, read_size

MIB = 2**20
CHIPS = ("A2", "A3", "950")


def largest_call(
    ranks: int, tokens: int, hidden: int, experts: int, k: int, shared: int, shared_ranks: int, algorithm: str
) -> Call:
    """Check the sizes that a buffer is to carry, and return them as a call."""
    check_choice("comm_alg", algorithm, ALGORITHMS)
    roles = RankRoles.checked(read_size("world_size", ranks, 1), experts, shared, shared_ranks)
    tokens = read_size("num_max_dispatch_tokens_per_rank", tokens, 1)
    sizes = tokens, read_size("hidden", hidden, 1), read_size("topk", k, 1)
    # The operators make room for a shared expert even if it has no rank.
    return Call(roles._replace(shared=shared), *sizes, torch.bfloat16, algorithm=algorithm)


def default_chip() -> str:
    if get_accelerator().device_name() != "npu":
        return "A3"
    from ds_moe_npu.kernels.ascend.hardware import family

    return family() or "A3"


def reference_mib(call: Call) -> int:
    """The vendor's figure, which counts on the whole of the doubled allocation."""
    return _divide_up(_a3_bytes(call) + MIB, 2 * MIB)


def required_mib(call: Call, chip: str) -> int:
    """What torch_npu's operators compare with HCCL_BUFFSIZE."""
    roles, tokens, hidden, k, algorithm = call.roles, call.max_tokens, call.hidden, call.k, call.algorithm
    if chip != "A2" and algorithm == "hierarchy":
        row = 2 * hidden + 4 * (3 * (k + 7) // 8 * 8) + 64  # with its ids, weights, scale and flag
        return _divide_up(roles.experts * tokens * row, MIB) + 404
    if chip != "A2":
        return _divide_up(_a3_bytes(call), MIB) + 1
    if algorithm == "hierarchy":
        box = _round_up(tokens * (2 * hidden + 16 * _round_up(k, 8)), 512)
        return _divide_up((roles.experts + roles.ranks // 4) * box, MIB) + 8
    return _divide_up(4 * tokens * roles.ranks * min(roles.per_rank, k) * hidden, MIB) + 4


def _a3_bytes(call: Call) -> int:
    payload = _round_up(2 * call.hidden, 32) + 44  # a row, its scale and its origin
    dispatch_row = 512 * _divide_up(payload, 480 if call.algorithm == "fullmesh_v2" else 512)
    combine_row = _round_up(2 * call.hidden, 512)
    return (
        2 * call.max_tokens * (dispatch_row * call.roles.targets.experts + combine_row * (call.k + call.roles.shared))
    )


def _divide_up(value: int, unit: int) -> int:
    return -(-value // unit)


def _round_up(value: int, unit: int) -> int:
    return _divide_up(value, unit) * unit
