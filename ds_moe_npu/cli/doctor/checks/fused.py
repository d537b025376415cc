"""The operators that have the all-to-all inside the grouped matmul, against the unfused way, where the job allows."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ds_moe_npu.cli.doctor.checks import Check, Site
from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.dispatch.fused import ExchangeMatmul, RowExchange
from ds_moe_npu.kernels.interface import Counts

LOCAL_EXPERTS, NARROW, WIDE = 2, 64, 4096
LEAST_ROWS = 128  # two such experts make the 2 MiB that each peer must get, at the narrower side of the weight


def checks(site: Site, dtype: torch.dtype) -> Iterator[Check]:
    fused, widths = site.backend.fused_exchange, (WIDE, WIDE + NARROW)
    if fused is None or fused.refusal(site.ranks, LOCAL_EXPERTS, dtype, widths):
        return
    assert torch.distributed.group.WORLD is not None
    ep_group = ExpertGroup(torch.distributed.group.WORLD, "doctor")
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
