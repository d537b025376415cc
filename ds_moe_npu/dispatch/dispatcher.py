"""The one way in for given routes. An `NPUMoE`, a converted model's experts and `ops` each hold a dispatcher."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_moe_npu.checks import check_eager, check_routes, compute_dtype
from ds_moe_npu.config import MoEConfig
from ds_moe_npu.dispatch import rerouting
from ds_moe_npu.dispatch.agreement import ErrorsShared
from ds_moe_npu.dispatch.batch import Batch, LocalExperts
from ds_moe_npu.dispatch.choice import choose_plan, predict
from ds_moe_npu.dispatch.counters import RoutingCounters
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.dispatch.plan import DispatchInfo, OverlapFn, Plan
from ds_moe_npu.dispatch.recomputation import ROUTING_CHANGED, CountHistory, find_checkpoint
from ds_moe_npu.dispatch.timers import Phase, profiler_phases, timed_phases
from ds_moe_npu.kernels import choose
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.kernels.mlp import ELEMENTWISE
from ds_moe_npu.log import Fallback
from ds_moe_npu.private import DEEPSPEED

USUAL_ACTIVATIONS = f"The fast path takes {', '.join(ELEMENTWISE)}, without hooks or parameters"
_NO_KERNEL = Fallback("the activation runs as separate PyTorch operators", "no kernel has it", USUAL_ACTIVATIONS)
_NO_CONTEXT = contextlib.nullcontext()
_numbers: "weakref.WeakKeyDictionary[ProcessGroup, Iterator[int]]" = weakref.WeakKeyDictionary()


class Planner(Protocol):
    def plan(self, batch: Batch, ep_group: ExpertGroup) -> Plan: ...


class Dispatcher:
    """Runs a layer's experts, wherever they are, and keeps its group, settings and statistics.

    A module holds it as `dispatcher`.
    """

    # As in DeepSpeed's `MOELayer`: the engine sets the flag, and reads the last forward pass's milliseconds.
    wall_clock_breakdown = False
    time_moe = time_falltoall = time_salltoall = gate_time = 0.0

    def __init__(self, settings: MoEConfig, label: str) -> None:
        self.settings = settings
        self.label = label  # names the module in errors
        self.group: ProcessGroup | None = None
        self.number = 0
        self.info: DispatchInfo | None = None  # of the last forward pass
        self.counters = RoutingCounters()
        self.count_history = CountHistory()
        self.decoder: Planner | None = None  # set while the ranks have agreed to decode
        self.decoder_group: ExpertGroup | None = None  # takes the group's place if the decoder exchanges no counts

    @classmethod
    def over(cls, group: ProcessGroup | None, label: str) -> "Dispatcher":
        """A dispatcher with default settings, for a single call."""
        dispatcher = cls(_defaults(1 if group is None else group.size()), label)
        dispatcher.group = group
        return dispatcher

    def __call__(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: LocalExperts,
        *,
        training: bool = False,
        chosen: Tensor | None = None,
        droppable: int = 0,
        phase: Phase | None = None,
        overlap_fn: OverlapFn = lambda: None,
    ) -> Tensor:
        """Each token's weighted sum of its experts' outputs, [T, H]. All ranks of the group call it.

        Call it under `torch.compiler.disable`: it would break a graph at every kernel, count and collective.

        Args:
            tokens: [T, H]. T may differ between the ranks, and may be 0.
            ids: [T, K] global expert ids; -1 drops a choice.
            weights: [T, K].
            training: whether the pass counts in the statistics.
            chosen, droppable: for `RoutingCounters.add`, if the caller drops choices or sends only a share of them.
            phase: from `phases`, if the caller has opened the phase "moe" itself.
            overlap_fn: called once, while tokens travel.
        """
        ep_group = self.expert_group()
        is_outermost, phase = phase is None, phase or self.phases()
        with phase("moe") if is_outermost else _NO_CONTEXT:
            batch = self._batch(tokens, ids, weights, experts, ep_group, phase)
            # Reentrant checkpointing also runs without gradients, but in training mode.
            if self.decoder and ep_group and not training and not torch.is_grad_enabled():
                plan = self.decoder.plan(batch, ep_group)
            else:
                plan = self._plan(batch, ep_group) if torch.is_grad_enabled() else choose_plan(batch, ep_group)
            with plan.ep_group.committed() if plan.ep_group else _NO_CONTEXT:
                output = plan.schedule(batch, plan, overlap_fn)
        self.info = plan.info
        if training:
            self.counters.add(plan.info, chosen, droppable)
        return output

    def _batch(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: LocalExperts,
        ep_group: ExpertGroup | None,
        phase: Phase,
    ) -> Batch:
        """Check the arguments, and choose the dtype and the back end."""
        weight = None if experts.mlp is None else experts.mlp.down.weight
        weight = weight if weight is None or isinstance(weight, Tensor) else weight[0]
        with ErrorsShared(ep_group, (tokens if weight is None else weight).device) if ep_group else _NO_CONTEXT:
            check_eager(tokens, weights, parameters=experts.parameters)
            check_routes(tokens, ids, weights, "H" if weight is None else weight.shape[-2])
            dtype = compute_dtype(tokens, weight)
            backend, _ = choose(tokens.device.type, self.settings.backend, dtype)
        if fallback := _fallback(experts, backend):
            fallback.log()
        return Batch(tokens, ids, weights.float(), experts, dtype, backend, phase, self.settings, self.number)

    def _plan(self, batch: Batch, ep_group: ExpertGroup | None) -> Plan:
        """A new plan, or in a recomputation that of the first pass."""
        checkpoint, call = find_checkpoint(), (self.label, batch.experts.grouped is None)
        earlier = checkpoint.earlier if checkpoint else None
        if earlier and (found := next(earlier, None)):
            first_call, plan = found
            if first_call != call:
                raise RuntimeError(f"{self.label}: {ROUTING_CHANGED}")
            if plan.reusable or not ep_group:
                rerouting.check_routes(batch, plan, self.label)
            if plan.reusable:
                return plan._replace(reused=True)
        plan = choose_plan(batch, ep_group, bool(checkpoint and checkpoint.may_reuse))
        if checkpoint and not earlier:
            checkpoint.plans.append((call, plan))
        if plan.digest is not None:
            self.count_history.add(plan.digest, earlier is not None, self.label)
        return plan

    def join(self, group: ProcessGroup) -> None:
        """All ranks of the group join their layers in one order, so each layer gets the same number on all."""
        self.group, self.number = group, next(_numbers.setdefault(group, itertools.count(1)))

    def expert_group(self) -> ExpertGroup | None:
        if self.settings.ep_size == 1 or self.decoder_group is not None:
            return self.decoder_group
        return ExpertGroup(self.group or self.find_group(), self.label)

    def find_group(self) -> ProcessGroup:
        size = self.settings.ep_size
        group = self.group or DEEPSPEED.get("_get_expert_parallel_group_dict")().get(f"ep_size_{size}")
        if group is None:
            raise RuntimeError(
                f"{self.label}: ep_size is {size}, but the expert-parallel groups do not exist yet. Call "
                "deepspeed.initialize first, or, without an engine, the layer's set_deepspeed_parallelism()."
            )
        return group

    def errors_shared(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        """Around whatever precedes a call: if it raises here, the other ranks' calls raise too."""
        return ErrorsShared(ep_group, device) if (ep_group := self.expert_group()) else _NO_CONTEXT

    def phases(self) -> Phase:
        """For one forward pass."""
        return timed_phases(self._report_times) if self.wall_clock_breakdown else profiler_phases()

    def _report_times(self, totals: Mapping[str, float]) -> None:
        """An exchange counts only as far as it is not hidden."""
        self.time_moe, self.gate_time = totals["moe"], totals["route"]
        self.time_falltoall, self.time_salltoall = totals["plan"] + totals["dispatch"], totals["combine"]

    def explain(self, experts: LocalExperts, like: Tensor) -> str:
        """Which back end, expert path and schedule run, and why no faster one does. `like` is one of the weights."""
        backend, why_backend = choose(like.device.type, self.settings.backend, like.dtype)
        info = self.info or predict(self.settings, self.settings.ep_size, experts.grouped is not None)
        lines = {"back end": (backend.name, why_backend), "experts": _describe(experts), "schedule": info[:2]}
        return "\n".join(f"{topic}: {what}" + (f" ({why})" if why else "") for topic, (what, why) in lines.items())

    def __getstate__(self) -> dict[str, Any]:
        # A process group cannot be copied. A copy finds it again by name.
        return {**vars(self), "group": None, "decoder": None, "decoder_group": None}


def dispatchers(model: nn.Module) -> Iterator[tuple[str, nn.Module, Dispatcher]]:
    """The model's expert-parallel modules, with their names."""
    for path, module in model.named_modules():
        if isinstance(dispatcher := vars(module).get("dispatcher"), Dispatcher):
            yield path, module, dispatcher


@functools.cache
def _defaults(ep_size: int) -> MoEConfig:
    return MoEConfig(ep_size=ep_size)


def _fallback(experts: LocalExperts, backend: Backend) -> Fallback | None:
    if experts.grouped is None:
        return experts.fallback
    return None if backend.has_kernel(experts.grouped.mlp.activation) else _NO_KERNEL


def _describe(experts: LocalExperts) -> tuple[str, str]:
    mlp, cause = experts.mlp, experts.fallback.cause if experts.fallback else ""
    if mlp is None or experts.grouped is None:
        return "one by one" if mlp is None else "separate grouped matmuls", cause
    form = ("split gated" if len(mlp.ups) == 2 else "fused gated") if mlp.activation.gated else "two-layer"
    name = mlp.activation.function
    words = [f"{form} MLP", name] if isinstance(name, str) else ["MLP", "its own activation"]
    words += ["with bias"] * any(projection.bias is not None for projection in mlp.projections)
    words += ["with LoRA"] * any(projection.loras for projection in mlp.projections)
    return "grouped matmul", ", ".join(words)
