"""Every kind of collective that we use, against values that each rank can work out for itself.

The operators that have the all-to-all inside a grouped matmul are compared with the unfused way, where the job allows.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from deepspeed import comm
from torch import Tensor

from ds_moe_npu.cli.doctor.checks import Check, Site
from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.dispatch.fused import ExchangeMatmul, RowExchange
from ds_moe_npu.kernels.interface import Counts
from ds_moe_npu.utils.collective_errors import gather_objects

# The sizes for the fused operators.
LOCAL_EXPERTS, NARROW, WIDE = 2, 64, 4096
LEAST_ROWS = 128  # two such experts make the 2 MiB that each peer must get, at the narrower side of the weight


def checks(site: Site, dtype: torch.dtype) -> Iterator[Check]:
    if site.ranks == 1:
        return
    assert dist.group.WORLD is not None
    ep_group = ExpertGroup(dist.group.WORLD, "doctor")
    if dtype == torch.float32:
        table = torch.arange(site.ranks * 5, dtype=torch.int32).view(site.ranks, 5)
        yield Check("all-gather of counts", partial(ep_group.gather, table[site.rank].to(site.device)), lambda: table)
        yield from _without_floats(site, table.long())
    yield from _of_floats(site, dtype)
    yield _all_to_all("uneven all-to-all", site, ep_group, dtype, lambda source, target: (2 * source + target) % 5 * 16)
    yield _all_to_all("all-to-all of empty tensors", site, ep_group, dtype, lambda *pair: 7 if pair == (0, 1) else 0)
    yield from fused_checks(site, ep_group, dtype)


def _without_floats(site: Site, table: Tensor) -> Iterator[Check]:
    """`table` has a row of int64 for each rank."""

    def barrier() -> tuple[()]:
        dist.barrier()
        return ()

    def first_object() -> Tensor:
        dist.broadcast_object_list(rows := [table[site.rank].tolist()], src=0, device=site.device)
        return torch.tensor(rows[0])

    yield Check("barrier", barrier, tuple)
    yield Check("all-gather of objects", lambda: torch.tensor(gather_objects(table[site.rank].tolist())), lambda: table)
    yield Check("broadcast of objects", first_object, lambda: table[0])
    yield Check("all-reduce of counts", _in_place(site, table, dist.all_reduce), lambda: table.sum(0))
    # Every other rank, as the replicas of an expert are. All ranks make both groups.
    group = [dist.new_group(list(range(first, site.ranks, 2))) for first in (0, 1)][site.rank % 2]
    in_group = _in_place(site, table, partial(dist.all_reduce, group=group))
    yield Check("all-reduce in a new group", in_group, lambda: table[site.rank % 2 :: 2].sum(0))


def _of_floats(site: Site, dtype: torch.dtype) -> Iterator[Check]:
    # A row for each rank. A column has one value that is not 0, so its sum is exact however many ranks there are.
    table = (torch.eye(site.ranks).repeat(1, 8) * torch.arange(1, 8 * site.ranks + 1).remainder(251)).to(dtype)
    own = table[site.rank].to(site.device)

    def into_list() -> list[Tensor]:
        dist.all_gather(rows := [torch.zeros_like(own) for _ in table], own)
        return rows

    def scattered() -> Tensor:
        comm.reduce_scatter_fn(part := own.new_zeros(8), own)  # as ZeRO-3 calls it
        return part

    maximum = partial(dist.all_reduce, op=dist.ReduceOp.MAX)
    yield Check("all-gather into a list", into_list, lambda: list(table))
    yield Check("all-reduce", _in_place(site, table, dist.all_reduce), lambda: table.sum(0))
    yield Check("all-reduce of the maximum", _in_place(site, table + 1, maximum), lambda: table.amax(0) + 1)
    yield Check("broadcast", _in_place(site, table, partial(dist.broadcast, src=1)), lambda: table[1])
    yield Check("reduce-scatter", scattered, lambda: table.sum(0).view(-1, 8)[site.rank])


def _in_place(site: Site, table: Tensor, collective: Callable[[Tensor], object]) -> Callable[[], Tensor]:
    """A function that gives what `collective` makes of this rank's row of `table`."""

    def run() -> Tensor:
        collective(row := table[site.rank].to(site.device, copy=True))
        return row

    return run


def _all_to_all(
    name: str, site: Site, ep_group: ExpertGroup, dtype: torch.dtype, count: Callable[[int, int], int]
) -> Check:
    def rows(source: int, target: int) -> Tensor:
        generator = torch.Generator().manual_seed(source * site.ranks + target)
        return torch.randn(count(source, target), site.sizes()[1], generator=generator).to(dtype)

    sent, received = zip(*((rows(site.rank, peer), rows(peer, site.rank)) for peer in range(site.ranks)), strict=True)
    outgoing, splits = torch.cat(sent).to(site.device), [[len(part) for part in parts] for parts in (sent, received)]
    return Check(name, lambda: ep_group.exchange(outgoing, splits[0], splits[1]).wait(), lambda: torch.cat(received))


def fused_checks(site: Site, ep_group: ExpertGroup, dtype: torch.dtype) -> Iterator[Check]:
    fused, widths = site.backend.fused_exchange, (WIDE, WIDE + NARROW)
    if fused is None or fused.refusal(site.ranks, LOCAL_EXPERTS, dtype, widths):
        return
    # Skewed counts and a square shared weight, with which swapped lists or a missing transpose give wrong values.
    table = LEAST_ROWS + torch.arange(site.ranks**2 * LOCAL_EXPERTS).view(site.ranks, site.ranks, -1).square() % 37
    source, expert = table[site.rank], table[:, site.rank]
    counts = Counts(tuple(source.flatten().tolist()), tuple(expert.flatten().tolist()))
    groups = site.backend.groups(expert.sum(dim=0).tolist(), site.device)
    exchanges = (
        RowExchange(site.backend, ep_group, counts, groups, fused),
        RowExchange(site.plain, ep_group, counts, groups, None),
    )
    random = partial(site.random, dtype)
    shared = random(sum(counts.source) // 4, NARROW), random(NARROW, NARROW)
    for name, exchange_first, rows in [
        ("all-to-all, then matmul (npu_alltoallv_gmm)", True, sum(counts.source)),
        ("matmul, then all-to-all (npu_gmm_alltoallv)", False, sum(counts.expert)),
    ]:
        inputs = [random(rows, widths[0]), random(LOCAL_EXPERTS, *widths) / widths[0] ** 0.5, *shared]
        yield Check(name, *(partial(_step, exchange, exchange_first, inputs) for exchange in exchanges))


def _step(exchange: RowExchange, exchange_first: bool, inputs: list[Tensor]) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = ExchangeMatmul.apply(exchange, exchange_first, False, torch.empty(0), *leaves)
    return [*outputs, *torch.autograd.grad(outputs, leaves, [output.detach() / 64 for output in outputs])]
