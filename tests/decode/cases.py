"""Seeded round trips through the buffer, and what one rank that knew everything would get, in float64."""

import contextlib
import dataclasses
import random
import types
from unittest import mock

import torch
import torch.distributed as dist

from ds_moe_npu import MoeDistributeBuffer
from ds_moe_npu.decode import shared_memory

SHARED_MEMORY, DISTRIBUTED = "shared memory", "torch.distributed"


@contextlib.contextmanager
def on_transport(transport):
    """For torch.distributed, every rank claims a host of its own."""
    with (
        mock.patch.object(shared_memory, "_host", dist.get_rank)
        if transport == DISTRIBUTED
        else contextlib.nullcontext()
    ):
        yield


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int = 0
    tokens: int = 5  # the largest batch
    uneven: bool = False  # then one rank has no tokens
    hidden: int = 43
    per_rank: int = 3
    k: int = 2
    dtype: torch.dtype = torch.bfloat16
    int8: bool = False
    smooth: bool = False
    int8_back: bool = False
    mask: int = 0  # its dimensions
    totals: bool = False
    shared: tuple = (0, 0)  # experts, ranks
    shared_x: bool = False
    special: tuple = (0, 0, 0)  # zero, copy, constant
    wide_alphas: bool = False
    waits: bool = False
    algorithm: str = ""

    def experts(self, world):
        return self.per_rank * (world - self.shared[1])


def each_option(world):
    shared = [(1, 1), (1, 2), (2, 2), (3, 3), (1, 3)]
    return [
        *(Case(dtype=dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)),
        *(Case(int8=True, smooth=smooth) for smooth in (False, True)),
        Case(int8_back=True),
        *(Case(mask=dims) for dims in (1, 2)),
        Case(uneven=True),
        Case(totals=True),
        *(Case(shared=pair) for pair in [(1, 0), *shared] if pair[1] < world),
        Case(shared_x=True),
        *(Case(special=special) for special in [(2, 0, 0), (0, 2, 0), (0, 0, 2)]),
        Case(special=(0, 0, 3), wide_alphas=True),
        Case(waits=True),
        *(Case(algorithm=name) for name in ("fullmesh", "fullmesh_v1", "fullmesh_v2", "hierarchy")),
        Case(tokens=0),
        Case(tokens=1, hidden=1, per_rank=1, k=1, int8=True, int8_back=True),
        Case(per_rank=1, k=world),
    ]


def mixed(seed, world):
    pick = random.Random(seed).choice
    shared = pick([pair for pair in [(0, 0), (0, 0), (1, 1), (1, 2), (2, 2), (1, 3)] if pair[1] < world])
    per_rank, int8, flags = pick([1, 2, 5]), pick([False, True]), [False, True]
    return Case(
        seed=seed,
        tokens=pick([1, 2, 7, 19]),
        hidden=pick([3, 16, 43, 130]),
        per_rank=per_rank,
        k=pick(range(1, min(per_rank * (world - shared[1]), 6) + 1)),
        dtype=pick([torch.bfloat16, torch.float16, torch.float32]),
        int8=int8,
        smooth=int8 and pick(flags),
        mask=pick([0, 1, 2]),
        shared=shared,
        shared_x=not shared[1] and pick(flags),
        special=tuple(pick([0, 0, 2]) for _ in range(3)),
        **{name: pick(flags) for name in ("uneven", "int8_back", "totals", "wide_alphas", "waits")},
    )


def inputs_of(case, world, rank):
    """Any rank can work out any other's."""
    own, everyones = (torch.Generator().manual_seed(1000 * case.seed + number) for number in (1 + rank, 0))
    experts, (_, _, const), hidden = case.experts(world), case.special, case.hidden
    count = [case.tokens, 0, case.tokens // 2, 1][(rank + case.seed) % world % 4] if case.uneven else case.tokens
    x = (torch.randn(count, hidden, generator=own) * torch.logspace(-2, 1, count)[:, None]).to(case.dtype)
    x[2:3] = 0
    popularity = torch.linspace(0, 0.7, experts + sum(case.special))
    ids = (torch.rand(count, len(popularity), generator=own) + popularity).topk(case.k).indices.int()
    active = torch.ones(count, case.k, dtype=torch.bool)
    if case.mask == 1:
        active[(count + rank % 2) // 2 :] = False
    if case.mask == 2:
        active = torch.rand(count, case.k, generator=own) < 0.6
        active[1:2] = False
    x[~active.any(dim=1)] = torch.nan
    alphas = torch.randn(2, const, *[hidden] * case.wide_alphas, generator=everyones).to(case.dtype)
    return types.SimpleNamespace(
        x=x,
        ids=ids.masked_fill(~active, -7),
        active=active,
        mask=[None, active[:, 0], active][case.mask],
        weights=torch.rand(count, case.k, generator=own).masked_fill(~active, torch.nan if case.mask == 1 else 3),
        shared_x=torch.randn(count, hidden, generator=own).to(case.dtype) if case.shared_x else None,
        alphas=alphas,
        v=torch.randn(const, hidden, generator=everyones).to(case.dtype),
        smoothing=0.5 + torch.rand(shared_experts(case) + experts, hidden, generator=everyones)
        if case.smooth
        else None,
    )


def shared_experts(case):
    return case.shared[0] if case.shared[1] else 0


def gain(expert):
    """What an expert multiplies its rows by. Shared ones have negative numbers."""
    return (1 + expert % 11 / 4) * (-1) ** (expert % 2)


def arrivals(case, everyone, rank):
    """For each of this rank's experts: its number and, in order, the rows that it gets."""
    count, ranks = shared_experts(case), case.shared[1]
    if rank < ranks:
        replicas = ranks // count
        sources = everyone[rank % replicas :: replicas]
        return {rank // replicas - count: torch.cat([given.x[given.active.any(dim=1)] for given in sources])}
    numbers = range((rank - ranks) * case.per_rank, (rank - ranks + 1) * case.per_rank)
    return {g: torch.cat([given.x[(given.ids == g).any(dim=1)] for given in everyone]) for g in numbers}


def smoothing_of(case, given, expert):
    return given.smoothing[expert + shared_experts(case)].double() if case.smooth else torch.ones(case.hidden).double()


def expected_output(case, given, world):
    """The output, and a bound on each value's rounding error."""
    experts, (zero, copy, _) = case.experts(world), case.special
    total, size, slack = torch.zeros(3, len(given.x), case.hidden, dtype=torch.float64)
    for token, x in enumerate(given.x.double()):
        if not given.active[token].any():
            continue
        choices = zip(given.ids[token].tolist(), given.weights[token].tolist(), strict=True)
        terms = [given.shared_x[token].double()] if case.shared_x else []
        for expert, weight in [*(c for c in choices if c[0] >= 0), *((-1 - n, 1) for n in range(shared_experts(case)))]:
            if expert < experts:
                terms.append(weight * gain(expert) * x)
                smoothing = smoothing_of(case, given, expert)
                outward = case.int8 * (x * smoothing).abs().max() / 254 / smoothing
                blocks = torch.cat([part.max().expand(len(part)) for part in (x.abs() + outward).split(8)])
                slack[token] += abs(weight * gain(expert)) * (outward + case.int8_back * blocks / 254)
            elif expert >= experts + zero + copy:
                c = expert - experts - zero - copy
                terms += [weight * given.alphas[0, c].double() * x, weight * given.alphas[1, c].double() * given.v[c]]
            elif expert >= experts + zero:
                terms.append(weight * x)
        total[token] = sum(terms)
        size[token] = sum(term.abs() for term in terms)
    info = torch.finfo(case.dtype)
    return total, slack + 4 * info.eps * (size + slack + info.tiny)


def common_arguments(case, given, world):
    zero, copy, const = case.special
    return {
        "x_active_mask": given.mask,
        "shared_expert_num": case.shared[0],
        "shared_expert_rank_num": case.shared[1],
        "global_bs": case.tokens * world * case.uneven,
        "comm_alg": case.algorithm,
        "zero_expert_num": zero,
        "copy_expert_num": copy,
        "const_expert_num": const,
        "performance_info": torch.full((world,), 7) if case.waits else None,
    }


def start(buffer, case, exact_arrivals=True):
    """Dispatch and check what arrives. Returns a function that combines, checks, and returns the output."""
    world, rank = buffer.world_size, buffer.rank_id
    everyone = [inputs_of(case, world, source) for source in range(world)]
    given, experts = everyone[rank], case.experts(world)
    common = common_arguments(case, given, world)
    rows, scales, assist, counts, runs, expand_scales = buffer.npu_moe_distribute_dispatch_v2(
        *(given.x, given.ids, experts),
        scales=given.smoothing,
        expert_scales=given.weights,
        quant_mode=2 * case.int8,
        expert_token_nums_type=int(not case.totals),
        **common,
    )

    def finish():
        assert (rows.dtype, counts.dtype) == (torch.int8 if case.int8 else case.dtype, torch.int64), case
        sizes = counts.diff(prepend=counts.new_zeros(1)) if case.totals else counts
        results, first = torch.full(rows.shape, torch.nan, dtype=case.dtype), 0
        for size, (expert, wanted) in zip(sizes.tolist(), arrivals(case, everyone, rank).items(), strict=True):
            span, smoothing = slice(first, first := first + size), smoothing_of(case, given, expert)
            got = rows[span].double() * (scales[span, None].double() if case.int8 else 1)
            if exact_arrivals:
                wanted = wanted.double() * smoothing
                half_step = case.int8 * wanted.abs().amax(dim=1, keepdim=True) / 254
                assert got.shape == wanted.shape, case
                assert ((got - wanted).abs() <= half_step * 1.0001).all(), case
            results[span] = got / smoothing * gain(expert)
        output = buffer.npu_moe_distribute_combine_v2(
            *(results, given.ids, assist, runs, given.weights, experts),
            expand_scales=expand_scales,
            shared_expert_x=given.shared_x,
            ori_x=given.x,
            const_expert_alpha_1=given.alphas[0],
            const_expert_alpha_2=given.alphas[1],
            const_expert_v=given.v,
            comm_quant_mode=2 * case.int8_back,
            **common,
        )
        wanted, bound = expected_output(case, given, world)
        assert (output.shape, output.dtype) == (given.x.shape, case.dtype), case
        assert ((output.double() - wanted).abs() <= bound).all(), case
        if case.waits:
            assert common["performance_info"].min() == common["performance_info"][rank] == 7, case
        return output

    return finish


def round_trip(buffer, case, **options):
    return start(buffer, case, **options)()


def new_buffer(transport, group=None):
    """A buffer that has settled on its transport."""
    with on_transport(transport):
        buffer = MoeDistributeBuffer(group or dist.group.WORLD)
        round_trip(buffer, Case(tokens=1, hidden=1, per_rank=1, k=1))
    assert buffer.exchange.name == transport
    return buffer
