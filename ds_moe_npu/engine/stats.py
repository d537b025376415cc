"""Reading the layers' routing statistics."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_moe_npu.dispatch import Dispatcher, dispatchers
from ds_moe_npu.dispatch.deferred import read_pending
from ds_moe_npu.dispatch.dispatcher import warn_if_heavy


@dataclass(frozen=True)
class RoutingStats:
    load: list[int]  # how often each expert was chosen, before dropping
    imbalance: float  # the busiest expert's load over the mean; 1 is even
    dropped: float  # the share of the choices that the capacity limit dropped
    bytes_sent: int  # to other ranks, in forward passes
    # The rows of all tokens of this rank's expert-parallel group, after dropping: by the rank that holds their expert,
    # and, with `spare_experts`, by the rank that computed them. They are never added up over a `group`.
    rank_load: list[int] = field(default_factory=list, compare=False)
    rank_load_after_lending: list[int] = field(default_factory=list, compare=False)


def routing_stats(
    model: nn.Module, *, reset: bool = False, group: dist.ProcessGroup | None = None
) -> dict[str, RoutingStats]:
    """Each MoE layer's statistics, by its name in `model`, over its forward passes in training mode.

    Args:
        reset: count anew from here. The monitor's counting is not affected.
        group: add up the ranks of this group, which must all call this. By default, this rank's tokens only.
    """
    return read_stats(model, "user", reset, group)


def read_stats(model: nn.Module, reader: str, reset: bool, group: dist.ProcessGroup | None) -> dict[str, RoutingStats]:
    """As `routing_stats`, counted from the last reset by this `reader`."""
    layers = {path.removesuffix("deepspeed_moe").rstrip("."): found for path, _, found in dispatchers(model)}
    if not layers:
        return {}
    read_pending()
    device = next(model.parameters()).device
    rows = []
    for dispatcher in layers.values():
        totals, marks = _totals(dispatcher, device), dispatcher.counters.marks
        rows.append(totals - marks[reader].to(device) if reader in marks else totals)
        if reset:
            marks[reader] = totals
    table = torch.cat(rows)
    if group is not None:
        dist.all_reduce(table, group=group)
    stats = {}
    for (path, dispatcher), row in zip(layers.items(), table.cpu().split([len(row) for row in rows]), strict=True):
        *load, dropped, bytes_sent = row.tolist()
        before, after = dispatcher.counters.read_rank_loads(dispatcher.settings.ep_size, reader, reset)
        after = after if dispatcher.settings.spare_experts else []
        stats[path] = RoutingStats(load, _imbalance(load), dropped / max(sum(load), 1), bytes_sent, before, after)
    return stats


def _imbalance(load: list[int]) -> float:
    return max(load) * len(load) / sum(load) if any(load) else 1.0


def monitor_events(stats: dict[str, RoutingStats], x: int) -> list[tuple[str, float, int]]:
    """The statistics as events for DeepSpeed's monitor. It takes scalars, so the load is given by its extremes."""
    events = []
    for path, layer in stats.items():
        warn_if_heavy(layer.dropped)
        values = {
            "imbalance": layer.imbalance,
            "dropped": layer.dropped,
            "bytes_sent": layer.bytes_sent,
            "load_max": max(layer.load),
            "load_min": min(layer.load),
        }
        if len(layer.rank_load) > 1:
            values["rank_imbalance"] = _imbalance(layer.rank_load)
        if len(after := layer.rank_load_after_lending) > 1:
            values["rank_imbalance_after_lending"] = _imbalance(after)
            values |= {f"rank_{rank}_load": rows for rank, rows in enumerate(layer.rank_load)}
            values |= {f"rank_{rank}_load_after_lending": rows for rank, rows in enumerate(after)}
        events += [(f"MoE/{path or 'layer'}/{name}", value, x) for name, value in values.items()]
    return events


def summary(stats: dict[str, RoutingStats]) -> dict[str, float]:
    """The worst layer's imbalance among its experts and among its ranks, and all layers' experts that got no token."""
    layers = [layer for layer in stats.values() if any(layer.load)]
    return {
        "imbalance": max((layer.imbalance for layer in layers), default=1.0),
        "rank_imbalance": max((_imbalance(layer.rank_load) for layer in layers), default=1.0),
        "idle_experts": sum(layer.load.count(0) for layer in layers),
    }


def _totals(dispatcher: Dispatcher, device: torch.device) -> Tensor:
    """[E + 2]: the load, the choices dropped, and the bytes sent."""
    counters = dispatcher.counters
    totals = torch.zeros(dispatcher.settings.num_experts + 2, dtype=torch.int64, device=device)
    totals[:-2] = torch.as_tensor(counters.kept) if counters.chosen is None else counters.chosen
    totals[-2], totals[-1] = counters.dropped, counters.bytes_sent
    return totals
