"""The collectives alone, against values that each rank can work out for itself."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ds_moe_npu.cli.doctor.check import Check, Site
from ds_moe_npu.dispatch import ExpertGroup


def checks(site: Site, dtype: torch.dtype) -> Iterator[Check]:
    if site.ranks == 1:
        return
    assert torch.distributed.group.WORLD is not None
    ep_group = ExpertGroup(torch.distributed.group.WORLD, "doctor")
    if dtype == torch.float32:
        table = torch.arange(site.ranks * 5, dtype=torch.int32).view(site.ranks, 5)
        yield Check("all-gather of counts", partial(ep_group.gather, table[site.rank].to(site.device)), lambda: table)
    yield _all_to_all("uneven all-to-all", site, ep_group, dtype, lambda source, target: (2 * source + target) % 5 * 16)
    yield _all_to_all("all-to-all of empty tensors", site, ep_group, dtype, lambda *pair: 7 if pair == (0, 1) else 0)


def _all_to_all(
    name: str, site: Site, ep_group: ExpertGroup, dtype: torch.dtype, count: Callable[[int, int], int]
) -> Check:
    def rows(source: int, target: int) -> Tensor:
        generator = torch.Generator().manual_seed(source * site.ranks + target)
        return torch.randn(count(source, target), site.sizes()[1], generator=generator).to(dtype)

    sent, received = zip(*((rows(site.rank, peer), rows(peer, site.rank)) for peer in range(site.ranks)), strict=True)
    outgoing, splits = torch.cat(sent).to(site.device), [[len(part) for part in parts] for parts in (sent, received)]
    return Check(name, lambda: ep_group.exchange(outgoing, splits[0], splits[1]).wait(), lambda: torch.cat(received))
