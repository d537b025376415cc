"""What happens once per optimizer step: the balancing biases move, and the statistics go to the monitor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import PipelineEngine
from deepspeed.moe.layer import MoE
from deepspeed.utils.timer import FORWARD_GLOBAL_TIMER

from ds_moe_npu.dispatch.deferred import read_pending
from ds_moe_npu.engine import parallelism
from ds_moe_npu.engine.balancing import Balancer, balancers
from ds_moe_npu.engine.gradients import seen_whole, skips_so_far
from ds_moe_npu.engine.shards import is_converted
from ds_moe_npu.engine.stats import monitor_events, read_stats
from ds_moe_npu.utils.patching import confirm, wrap
from ds_moe_npu.utils.private import DEEPSPEED

_DEFAULT_INTERVAL = 10


@dataclass
class Watched:
    routers: list[Balancer]  # those that have a balancing bias
    has_converted: bool
    layers: list[MoE]
    interval: int  # optimizer steps between reports to the monitor


def of(engine: Any) -> Watched:
    return vars(engine)["_moe_npu_steps"]


def watch(engine: Any) -> None:
    """A collective of the ranks that hold these layers and see different tokens, as each step is from now on."""
    modules, routers = list(engine.module.modules()), list(balancers(engine.module))
    for router in routers:
        router.expect_steps()
        group = DEEPSPEED.get("_get_sequence_data_parallel_group")()
        dist.broadcast(router.current_bias(), dist.get_global_rank(group, 0), group)  # The engine leaves buffers out.
    # accelerate sets it to infinity.
    interval = every if isinstance(every := engine.steps_per_print(), int) and every > 0 else _DEFAULT_INTERVAL
    layers = [module for module in modules if isinstance(module, MoE)]
    vars(engine)["_moe_npu_steps"] = Watched(routers, any(map(is_converted, modules)), layers, interval)
    outer = "train_batch" if isinstance(engine, PipelineEngine) else "step"
    wrap(engine, {"_take_model_step": _take_step, outer: _check_step})


def _take_step(engine: Any, take_step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    watched, group = of(engine), engine.seq_data_parallel_group
    read_pending()  # a check that a layer has put off may stop the step
    skips = skips_so_far(engine) if watched.routers else None
    with seen_whole(engine, watched.layers):
        take_step(*args, **kwargs)
    if skips is not None and skips_so_far(engine) <= skips:
        _move_biases(watched.routers, group)
    for router in watched.routers:
        router.step_load = 0
    if engine.monitor.enabled and engine.global_steps % watched.interval == 0:
        stats = parallelism.from_all(engine, read_stats(engine.module, "monitor", True, group))
        engine.monitor.write_events(monitor_events(stats, engine.global_samples))
    if engine.wall_clock_breakdown() and engine.moe_layers and not engine.has_moe_layers:  # ZeRO-3 would not
        engine.print_forward_breakdown(engine.timers(FORWARD_GLOBAL_TIMER).elapsed(reset=False))


def _check_step(engine: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Without this, a bias that stopped moving or experts that no optimizer holds would go unnoticed."""
    watched, before = of(engine), engine.global_steps
    result = step(*args, **kwargs)
    if engine.global_steps > before:
        confirm(engine, "_take_model_step", vital=bool(watched.routers))
        if watched.has_converted:
            confirm(engine, "_configure_optimizer", vital=True)
    return result


def _move_biases(routers: list[Balancer], group: dist.ProcessGroup) -> None:
    loads = [torch.zeros_like(router.current_bias()).flatten() + router.step_load for router in routers]
    dist.all_reduce(total := torch.cat(loads), group=group)
    for router, load in zip(routers, total.split([len(load) for load in loads]), strict=True):
        router.move_bias(load)
