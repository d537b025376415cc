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
from ds_moe_npu.engine.shards import is_converted, moe_layers
from ds_moe_npu.engine.stats import monitor_events, read_stats
from ds_moe_npu.utils.patching import confirm, wrap
from ds_moe_npu.utils.private import DEEPSPEED

_DEFAULT_INTERVAL = 10


@dataclass
class StepState:
    routers: list[Balancer]  # those that have a balancing bias
    has_converted: bool
    layers: list[MoE]
    interval: int  # optimizer steps between reports to the monitor


def state_of(engine: Any) -> StepState:
    return vars(engine)["_moe_npu_steps"]


def watch(engine: Any) -> None:
    """Wrap the engine's optimizer step. This, and each step from now on, is a collective of the data-parallel ranks."""
    layers, routers = list(moe_layers(engine.module).values()), list(balancers(engine.module))
    for router in routers:
        router.expect_steps()
        group = DEEPSPEED.get("_get_sequence_data_parallel_group")()
        dist.broadcast(router.current_bias(), dist.get_global_rank(group, 0), group)  # The engine leaves buffers out.
    # accelerate sets it to infinity.
    interval = every if isinstance(every := engine.steps_per_print(), int) and every > 0 else _DEFAULT_INTERVAL
    vars(engine)["_moe_npu_steps"] = StepState(routers, any(map(is_converted, layers)), layers, interval)
    outer = "train_batch" if isinstance(engine, PipelineEngine) else "step"
    wrap(engine, {"_take_model_step": _take_step, outer: _check_step})


def _take_step(engine: Any, take_step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    state, group = state_of(engine), engine.seq_data_parallel_group
    read_pending()  # a check that a layer has put off may stop the step
    skips = skips_so_far(engine) if state.routers else None
    with seen_whole(engine, state.layers):
        take_step(*args, **kwargs)
    if skips is not None and skips_so_far(engine) <= skips:
        _move_biases(state.routers, group)
    for router in state.routers:
        router.step_load = 0
    if engine.monitor.enabled and engine.global_steps % state.interval == 0:
        stats = parallelism.gather_stages(engine, read_stats(engine.module, "monitor", True, group))
        engine.monitor.write_events(monitor_events(stats, engine.global_samples))
    if engine.wall_clock_breakdown() and engine.moe_layers and not engine.has_moe_layers:  # as under ZeRO-3
        engine.print_forward_breakdown(engine.timers(FORWARD_GLOBAL_TIMER).elapsed(reset=False))


def _check_step(engine: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Check that the engine calls our wrappers. Otherwise a bias could stop moving, or experts not train, unnoticed."""
    state, before = state_of(engine), engine.global_steps
    result = step(*args, **kwargs)
    if engine.global_steps > before:
        confirm(engine, "_take_model_step", vital=bool(state.routers))
        if state.has_converted:
            confirm(engine, "_configure_optimizer", vital=True)
    return result


def _move_biases(routers: list[Balancer], group: dist.ProcessGroup) -> None:
    loads = [torch.zeros_like(router.current_bias()).flatten() + router.step_load for router in routers]
    dist.all_reduce(total := torch.cat(loads), group=group)
    for router, load in zip(routers, total.split([len(load) for load in loads]), strict=True):
        router.move_bias(load)
