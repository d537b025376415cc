"""What happens once per optimizer step: the balancing biases move, and the statistics go to the monitor."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ds_moe_npu.engine.stats import monitor_events, read_stats
from ds_moe_npu.routing import Router

_DEFAULT_INTERVAL = 10


class Steps:
    """All ranks of `group`, which are those that hold these layers and see different tokens, make the same calls."""

    def __init__(
        self, model: nn.Module, group: dist.ProcessGroup | None, monitor: Any = None, interval: int = 1
    ) -> None:
        self._model, self._group, self._interval = model, group, interval
        self._monitor = monitor if getattr(monitor, "enabled", False) else None
        routers = (module for module in model.modules() if isinstance(module, Router))
        self._routers = [router for router in routers if router.e_score_correction_bias is not None]
        for router in self._routers:
            assert router.e_score_correction_bias is not None
            # The engine can be told to cast buffers, and never broadcasts them.
            router.is_stepped, router.e_score_correction_bias = True, router.e_score_correction_bias.float()
            if group is not None:
                dist.broadcast(router.e_score_correction_bias, dist.get_global_rank(group, 0), group)

    def after_step(self, step: int, x: int, *, skipped: bool = False) -> None:
        """`step` counts from 1, and `x` is its place on the monitor's axis. A `skipped` step overflowed in fp16."""
        if self._routers and not skipped:
            self._move_biases()
        for router in self._routers:
            router.step_load = 0
        if self._monitor is not None and step % self._interval == 0:
            self._monitor.write_events(monitor_events(read_stats(self._model, "monitor", True, self._group), x))

    def _move_biases(self) -> None:
        loads = [
            torch.zeros(router.wg.out_features, dtype=torch.float32, device=router.wg.weight.device) + router.step_load
            for router in self._routers
        ]
        total = torch.cat(loads)
        if self._group is not None:
            dist.all_reduce(total, group=self._group)
        for router, load in zip(self._routers, total.split([len(load) for load in loads]), strict=True):
            router.move_bias(load)


def watch_steps(engine: Any) -> None:
    """Make the engine tell us of its optimizer steps. It has no hook for that, so its method is wrapped, once."""
    if "_moe_npu_steps" in vars(engine):
        return
    # accelerate sets it to infinity.
    interval = every if isinstance(every := engine.steps_per_print(), int) and every > 0 else _DEFAULT_INTERVAL
    steps = engine._moe_npu_steps = Steps(engine.module, engine.seq_data_parallel_group, engine.monitor, interval)
    take_step = engine._take_model_step

    def take_step_and_tell(*args: Any, **kwargs: Any) -> None:
        skipped = engine.skipped_steps
        take_step(*args, **kwargs)
        steps.after_step(engine.global_steps, engine.global_samples, skipped=engine.skipped_steps > skipped)

    engine._take_model_step = take_step_and_tell
