"""Dispatch and combine v2 under every algorithm but an A2's hierarchy. Rows travel over gloo."""

import math
import os
import sys
import types

import torch
import torch.distributed as dist

from tests.ascend.models.hccl import group_named
from tests.ascend.models.registry import before, chip, model, require, unwritten

HALVES = (torch.bfloat16, torch.float16)
MIB = 1 << 20
GARBAGE = 77  # in integers, which have no NaN
_collectives_seen = {}

# The wheel's shape function would start a device to ask for the chip.
sys.modules["torch_npu.op_plugin.meta._meta_registrations"].get_soc_version = lambda: {"A2": 220, "A3": 250}[chip()]


def _from_all_ranks(name, value):
    group = group_named(name)
    require(group._get_sequence_number_for_group() == _collectives_seen.get(name, 0), "the communicator is shared")
    values = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    _collectives_seen[name] = group._get_sequence_number_for_group()
    return values


def _is(tensor, dtype, *shape):
    return tensor is not None and (tensor.dtype, tensor.shape) == (dtype, shape) and tensor.is_contiguous()


def _up(value, unit):
    return math.ceil(value / unit) * unit


def check_a2_sizes(world, most, experts, mask_dims):
    require(world in (*range(2, 9), 16, 32, 64, 128, 256) and most <= 256, "W or B is beyond an A2")
    require(not before("8.5.0") or mask_dims < 2, "before CANN 8.5 an A2's mask is 1-D")
    require(not before("9.0.0") or experts // world <= 24, "before CANN 9.0 an A2 takes 24 experts per rank")
    require(not before("9.0.0") or world >= 16, "before CANN 9.0 an A2 needs two servers")
    require(experts <= (512 if before("9.1.0") else 1024), "an A2 takes 512 experts, and from CANN 9.1 on 1024")


def _setting(
    rows,
    ids,
    name,
    world,
    rank,
    experts,
    x_active_mask=None,
    performance_info=None,
    shared_expert_num=1,
    shared_expert_rank_num=0,
    global_bs=0,
    comm_alg="",
    zero_expert_num=0,
    copy_expert_num=0,
    const_expert_num=0,
):
    """The rules that both operators have."""
    (tokens, k), hidden, mask = ids.shape, rows.shape[1], x_active_mask
    shared, shared_ranks = shared_expert_num, shared_expert_rank_num
    specials = zero_expert_num + copy_expert_num + const_expert_num
    require(
        (world, rank) == (group_named(name).size(), group_named(name).rank()), "not the communicator's size or rank"
    )
    require(rows.dtype in HALVES and rows.is_contiguous() and _is(ids, torch.int32, tokens, k), "half rows, int32 ids")
    require(tokens >= 1 and 1 <= k <= min(16, experts + specials) and experts <= 1024, "B, K or E is out of range")
    require(ids.min() >= 0 and ids.max() < experts + specials, "an id is out of range")
    require(experts % (world - shared_ranks) == 0, "the experts do not divide")
    require(global_bs % world == 0 and not 0 < global_bs < tokens * world, "global_bs is the largest B times W")
    most, local = global_bs // world or tokens, experts // (world - shared_ranks)

    active = torch.ones(tokens, k, dtype=torch.bool)
    if mask is not None:
        require(_is(mask, torch.bool, tokens) or _is(mask, torch.bool, tokens, k), "the mask is bool (B,) or (B, K)")
        require(mask.dim() == 2 or mask[: int(mask.sum())].all(), "every True comes before any False")
        active &= mask.view(tokens, -1)
    require(all(len(set(row[on].tolist())) == on.sum() for row, on in zip(ids, active, strict=True)), "an id repeats")
    require(performance_info is None or (chip() == "A2" and _is(performance_info, torch.int64, world)), "A2 only")

    if chip() == "A2":
        require(comm_alg == "fullmesh", "the environment would choose the algorithm, or it is not modelled")
        check_a2_sizes(world, most, experts, 0 if mask is None else mask.dim())
        require(hidden <= 7168 and hidden % 32 == 0, "H is beyond an A2")
        require(shared_ranks == 0 and const_expert_num == 0, "an A2 has no shared or constant experts")
        need = 4 * most * world * min(local, k) * hidden + 4 * MIB
    elif comm_alg == "hierarchy":
        require(world in range(16, 257, 16) and most <= 256 and 1024 <= hidden <= 8192, "W, B or H is beyond hierarchy")
        require(experts <= 512 and not shared_ranks and not specials, "beyond hierarchy")
        require(mask is None or mask.dim() == 1, "hierarchy takes a 1-D mask")
        need = experts * most * (2 * hidden + 4 * (3 * (k + 7) // 8 * 8) + 64) + 404 * MIB
    else:
        require(comm_alg in ("", "fullmesh_v1", "fullmesh_v2"), "unknown algorithm")
        require(2 <= world <= 768 and most <= 512 and 1024 <= hidden <= 8192, "W, B or H is beyond an A3")
        payload = _up(2 * hidden, 32) + 44
        row = _up(payload, 512)
        if comm_alg == "fullmesh_v2":
            require(most <= 256 and k <= 12 and mask is None and not specials, "beyond fullmesh_v2")
            row = 512 * math.ceil(payload / 480)
        need = 2 * most * (row * world * local + _up(2 * hidden, 512) * (k + shared))
    require(need <= int(os.environ.get("HCCL_BUFFSIZE", "200")) * MIB, "the HCCL buffer is too small")

    everyone = _from_all_ranks(name, (tokens, (global_bs, hidden, k, experts, shared, shared_ranks)))
    require(len({same for _, same in everyone}) == 1, "the ranks disagree")
    if global_bs == 0 or mask is not None or comm_alg in ("fullmesh_v2", "hierarchy"):
        require({count for count, _ in everyone} == {most}, "all ranks need the same B")
    replicas = shared_ranks // shared if shared_ranks else 0
    return types.SimpleNamespace(
        active=active,
        weighted=chip() == "A2" or comm_alg == "hierarchy",
        global_bs=most * world,
        local=local,
        shared=shared if shared_ranks else 0,
        shared_ranks=shared_ranks,
        replicas=replicas,
        capacity=most * math.ceil(world / replicas) if rank < shared_ranks else most * world * min(local, k),
    )


@model("npu_moe_distribute_dispatch_v2")
def dispatch(
    x,
    ids,
    name,
    world,
    rank,
    experts,
    scales=None,
    expert_scales=None,
    quant_mode=0,
    expert_token_nums_type=1,
    **common,
):
    setting = _setting(x, ids, name, world, rank, experts, **common)
    (tokens, k), hidden, capacity = ids.shape, x.shape[1], setting.capacity
    require(len(x) == tokens and quant_mode in (0, 2), "one row per token; quant_mode 0 or 2")
    require(scales is None or (quant_mode and _is(scales, torch.float32, setting.shared + experts, hidden)), "scales")
    require(
        _is(expert_scales, torch.float32, tokens, k) if setting.weighted else expert_scales is None, "expert_scales"
    )

    posted = []  # destination, its expert, source, token, slot, row, scale
    for token in range(tokens):
        targets = [
            (setting.shared_ranks + g // setting.local, g % setting.local, slot, setting.shared + g)
            for slot, g in enumerate(ids[token].tolist())
            if setting.active[token, slot] and g < experts
        ]
        if setting.active[token].any():
            targets += [(n * setting.replicas + rank % setting.replicas, 0, k + n, n) for n in range(setting.shared)]
        for destination, expert, slot, smoothing in targets:
            row, scale = x[token], math.nan
            if quant_mode:
                row = row.float() * (1 if scales is None else scales[smoothing])
                scale = row.abs().max().item() / 127
                row = (row / scale).round() if scale else torch.full_like(row, GARBAGE)
            posted.append((destination, expert, rank, token, slot, row.tolist(), scale))
    arrived = sorted(entry[1:] for entries in _from_all_ranks(name, posted) for entry in entries if entry[0] == rank)

    rows = torch.full((capacity, hidden), GARBAGE).char() if quant_mode else unwritten(capacity, hidden, dtype=x.dtype)
    dynamic_scales = unwritten(capacity, dtype=torch.float32)
    assist = torch.full((max(tokens * k, 128 * capacity),), -GARBAGE, dtype=torch.int32)
    counts = torch.zeros(1 if rank < setting.shared_ranks else setting.local, world, dtype=torch.int64)
    for index, (expert, source, token, slot, row, scale) in enumerate(arrived):
        rows[index], dynamic_scales[index] = torch.tensor(row), scale
        assist[3 * index : 3 * index + 3] = torch.tensor([source, token, slot])
        counts[expert, source] += 1
    token_nums = counts.sum(dim=1) if expert_token_nums_type else counts.sum(dim=1).cumsum(0)
    extra = torch.full((0 if expert_scales is None else 2 * setting.global_bs * k * (world // 8),), GARBAGE)
    runs = torch.cat([counts.flatten().cumsum(0), extra]).int()
    expand_scales = unwritten(0 if expert_scales is None else capacity, dtype=torch.float32)
    return rows, dynamic_scales, assist, token_nums, runs, runs.new_empty(0), expand_scales


@model("npu_moe_distribute_combine_v2")
def combine(
    rows,
    ids,
    assist,
    runs,
    weights,
    name,
    world,
    rank,
    experts,
    expand_scales=None,
    shared_expert_x=None,
    ori_x=None,
    comm_quant_mode=0,
    **common,
):
    require(common.get("comm_alg", "") in ("", "fullmesh", "hierarchy"), "combine does not document this algorithm")
    require(not common.get("const_expert_num"), "releases disagree on the shape of the constant experts' alphas")
    setting = _setting(rows, ids, name, world, rank, experts, **common)
    (tokens, k), hidden, zero = ids.shape, rows.shape[1], common.get("zero_expert_num", 0)
    require(len(rows) == setting.capacity and _is(weights, torch.float32, tokens, k), "all A rows, and fp32 weights")
    require(
        _is(expand_scales, torch.float32, len(rows)) if setting.weighted else expand_scales is None, "expand_scales"
    )
    require(comm_quant_mode == 0 or (comm_quant_mode, chip()) == (2, "A3"), "no int8 combine here")
    require(not common.get("copy_expert_num") or _is(ori_x, rows.dtype, tokens, hidden), "copy experts need ori_x")
    if shared_expert_x is not None:
        require(chip() == "A3" and not setting.shared, "shared_expert_x is for an A3 without shared ranks")
        require(_is(shared_expert_x, rows.dtype, tokens, hidden), "shared_expert_x is like the output")

    count, posted = int(runs[(1 if rank < setting.shared_ranks else setting.local) * world - 1]), {}
    for row, origin in zip(rows[:count].float(), assist[: 3 * count].view(-1, 3).tolist(), strict=True):
        if comm_quant_mode:
            steps = [block.abs().max().clamp(min=1e-30) / 127 for block in row.split(8)]
            row = torch.cat([(block / step).round() * step for block, step in zip(row.split(8), steps, strict=True)])
        posted[tuple(origin)] = row.tolist()
    answers = {origin: row for entries in _from_all_ranks(name, posted) for origin, row in entries.items()}

    output = unwritten(tokens, hidden, dtype=rows.dtype)
    for token in setting.active.any(dim=1).nonzero().flatten().tolist():
        total = torch.zeros(hidden) if shared_expert_x is None else shared_expert_x[token].float()
        for slot, expert in enumerate(ids[token].tolist()):
            if setting.active[token, slot] and not experts <= expert < experts + zero:
                value = torch.tensor(answers[rank, token, slot]) if expert < experts else ori_x[token].float()
                total += weights[token, slot] * value
        output[token] = total + sum(torch.tensor(answers[rank, token, k + n]) for n in range(setting.shared))
    return output
