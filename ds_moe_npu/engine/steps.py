"""What we add to each optimizer step.

1. The gradient norm covers all ranks' experts, where DeepSpeed would leave them out or take one rank's for all.
2. The balancing biases move.
3. The routing statistics go to the monitor.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import PipelineEngine
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.utils.bwc import bwc_pipeline_parallel_world_size
from deepspeed.utils.timer import FORWARD_GLOBAL_TIMER
from torch import Tensor

from ds_moe_npu.dispatch.deferred import read_pending
from ds_moe_npu.engine import parallelism, zero3
from ds_moe_npu.engine.balancing import Balancer, balancers
from ds_moe_npu.engine.parallelism import tensor_parallel_size
from ds_moe_npu.engine.shards import expert_weights, is_converted, moe_layers
from ds_moe_npu.engine.stats import monitor_events, read_stats
from ds_moe_npu.utils.patching import confirm, replaced, wrap
from ds_moe_npu.utils.private import DEEPSPEED

_DEFAULT_INTERVAL = 10
Replacement = tuple[object, str, Any]  # an attribute, and its value during the step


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


@contextlib.contextmanager
def seen_whole(engine: Any, layers: Sequence[MoE]) -> Iterator[None]:
    """An optimizer step inside clips, or is skipped, according to the gradients of all ranks' experts."""
    with contextlib.ExitStack() as stack:
        if layers or parallelism.expert_groups(engine):
            whole = _under_zero if engine.zero_optimization() else _at_stage_0
            for owner, name, value in (*_across_stages(engine), *whole(engine, layers)):
                stack.enter_context(replaced(owner, name, value))
        yield


def _across_stages(engine: Any) -> Iterator[Replacement]:
    """The optimizers add up the stages' norms group by group, which hangs unless all stages have as many groups."""
    optimizer, names = engine.optimizer, parallelism.expert_groups(engine)
    if not names:
        return
    if hasattr(optimizer, "bit16_groups"):  # ZeRO's
        DEEPSPEED.get("_model_parallel_all_reduce", optimizer)
        yield optimizer, "scaled_global_norm", partial(_in_one_sum, engine, optimizer.scaled_global_norm)
    elif hasattr(optimizer, "has_moe_layers"):  # the bf16 optimizer, and the fused one for fp16
        home = inspect.getmodule(type(optimizer))
        add_experts = DEEPSPEED.get("get_norm_with_moe_layers", home)

        def with_every_group(dense: Any, *, expert_tensors: dict[str, list[Tensor]], **kwargs: Any) -> Any:
            padded = {name: expert_tensors.get(name) or [torch.zeros(1, device=engine.device)] for name in names}
            return add_experts(dense, expert_tensors=padded, **kwargs)

        yield optimizer, "has_moe_layers", True
        yield home, "get_norm_with_moe_layers", with_every_group


def _in_one_sum(engine: Any, norm: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with replaced(engine.optimizer, "_model_parallel_all_reduce", lambda *_, **__: None):
        square = norm(*args, **kwargs).square().to(engine.device)
    dist.all_reduce(square, group=engine.mpu.get_model_parallel_group())
    return square.sqrt().to(engine.optimizer.device)


def _under_zero(engine: Any, layers: Sequence[MoE]) -> Iterator[Replacement]:
    """Of unmarked weights, ZeRO counts the first tensor-parallel rank's alone. But all have partitions of experts."""
    if tensor_parallel_size(engine.mpu) > 1:
        for layer in layers:
            if not layer.enable_expert_tensor_parallelism and not zero3.is_dense(engine, layer):
                yield from ((weight, "model_parallel", True) for weight in expert_weights(layer, layer))


def _at_stage_0(engine: Any, layers: Sequence[MoE]) -> Iterator[Replacement]:
    optimizer = engine.optimizer
    if hasattr(optimizer, "fp16_groups"):  # in bf16 too
        norm = _norm(engine, (weight for group in optimizer.fp16_groups for weight in group)).item()
        home = inspect.getmodule(DEEPSPEED.get("unscale_and_clip_grads", optimizer))
        DEEPSPEED.get("get_global_norm", home)
        yield home, "get_global_norm", lambda norm_list: norm
        # DeepSpeed 0.20.4 makes a collective here for each group, and a pipeline's stages may differ in their number.
        if DEEPSPEED.offers("_shared_grads_norm") and hasattr(optimizer, "fp32_groups"):  # the fused one does not
            DEEPSPEED.get("_shared_grads_norm", optimizer)
            yield optimizer, "_shared_grads_norm", lambda group: norm
    elif parallelism.expert_groups(engine) or any(layer.ep_size > 1 for layer in layers):
        if _scaler_of(engine) is not None:
            _share_overflow(engine)
        yield engine, "clip_fp32_gradients", lambda: _clip(engine)


def skips_so_far(engine: Any) -> tuple[int, float]:
    """A value that grows with each step that is skipped for an overflow, and with no other."""
    scaler = _scaler_of(engine)
    return engine.skipped_steps, 0 if scaler is None else -scaler.get_scale()


def _scaler_of(engine: Any) -> torch.amp.GradScaler | None:
    """Under fp16 autocast at stage 0 this skips steps, and the engine does not count them."""
    return getattr(engine, "torch_autocast_z0_gradscaler", None)


def _norm(engine: Any, weights: Iterable[Any]) -> Tensor:
    """A collective of all ranks. Each adds its part for every weight that it has a copy of."""
    squares = [torch.zeros((), device=engine.device)]
    for weight in weights:
        if weight.grad is not None and not getattr(weight, "ds_pipe_replicated", False):  # tied to an earlier stage's
            values = weight.grad.coalesce().values() if weight.grad.is_sparse else weight.grad
            norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
            squares.append(norm.float().square() / _copies(engine, weight))
    dist.all_reduce(total := torch.stack(squares).sum())
    return total.sqrt()


def _copies(engine: Any, weight: Any) -> int:
    if is_moe_param(weight):
        return dist.get_world_size(engine.expert_data_parallel_group[weight.group_name])
    if is_model_parallel_parameter(weight):
        return engine.seq_dp_world_size
    return dist.get_world_size() // bwc_pipeline_parallel_world_size(engine.mpu)


def _clip(engine: Any) -> Tensor:
    """Clip the gradients and return their norm, which DeepSpeed reports from 0.20.4 on."""
    norm = _norm(engine, engine.module.parameters())
    factor = (engine.gradient_clipping() / (norm + 1e-6)).clamp(max=1)
    for weight in engine.module.parameters():
        if weight.grad is not None:
            weight.grad.mul_(factor)
    return torch.where(norm.isnan(), torch.inf, norm)  # `_share_overflow` marks an overflow with NaN


def _share_overflow(engine: Any) -> None:
    """The scaler looks at this rank's gradients alone. So if any rank's have overflowed, each gets one that has."""
    weights = [weight for group in engine.optimizer.param_groups for weight in group["params"]]
    factor = torch.where(_norm(engine, weights).isfinite(), 1, torch.nan)
    next(weight.grad for weight in weights if weight.grad is not None).mul_(factor)
