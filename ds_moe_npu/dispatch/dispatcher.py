"""Running the experts for tokens that are already routed, and counting what they get.

`NPUMoE`, converted experts and `ops` all come here.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_moe_npu.config import MoEConfig
from ds_moe_npu.dispatch.agreement import ErrorsShared
from ds_moe_npu.dispatch.batch import Batch, LocalExperts
from ds_moe_npu.dispatch.choice import choose_plan, predict
from ds_moe_npu.dispatch.deferred import raise_if_any, when_on_host
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.dispatch.plan import DispatchInfo, EarlyStop, OverlapFn, Plan
from ds_moe_npu.dispatch.recomputation import (
    Checkpoint,
    CountHistory,
    Reuse,
    find_checkpoint,
    is_recomputation,
    routing_changed,
)
from ds_moe_npu.kernels import choose
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.kernels.mlp import ELEMENTWISE
from ds_moe_npu.utils.log import Fallback, warn_once
from ds_moe_npu.utils.private import DEEPSPEED, TORCH
from ds_moe_npu.utils.timers import Phase, profiler_phases, timed_phases
from ds_moe_npu.utils.validation import check_eager, check_routes, compute_dtype

USUAL_ACTIVATIONS = f"The fast path takes {', '.join(ELEMENTWISE)}, without hooks or parameters"
_NO_KERNEL = Fallback("the activation runs as separate PyTorch operators", "no kernel has it", USUAL_ACTIVATIONS)
_NO_CONTEXT, _NO_CHECKPOINT = contextlib.nullcontext(), Checkpoint([])
_layer_indices: "weakref.WeakKeyDictionary[ProcessGroup, Iterator[int]]" = weakref.WeakKeyDictionary()
# At the default capacity, an untrained gate drops about a fifth of the tokens. That is no cause for a warning.
_HEAVY_SHARE = 0.25
_PASSES_PER_CHECK = 50


class Planner(Protocol):
    """What plans a dispatcher's passes in place of `choose_plan`, while the ranks decode."""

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
        self.layer_index = 0  # tells the layers of one group apart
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
        """Compute each token's weighted sum of its experts' outputs, [T, H]. All ranks of the group call it.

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
            batch = self._make_batch(tokens, ids, weights, experts, ep_group, phase)
            if torch.is_grad_enabled():
                plan = self._plan_or_reuse(batch, ep_group)
            elif self.decoder and ep_group and not training:  # reentrant checkpointing trains without gradients
                plan = self.decoder.plan(batch, ep_group)
            else:
                plan = choose_plan(batch, ep_group)
            with plan.ep_group.committed() if plan.ep_group else _NO_CONTEXT:
                output = plan.schedule(batch, plan, overlap_fn)  # usually `run_pipeline`
        if plan.early_stop:
            plan.early_stop.end_pass()
        self.info = plan.info
        if training:
            self.counters.add(plan.info, chosen, droppable)
        return output

    def _make_batch(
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
        return Batch(tokens, ids, weights.float(), experts, dtype, backend, phase, self.settings, self.layer_index)

    def _plan_or_reuse(self, batch: Batch, ep_group: ExpertGroup | None) -> Plan:
        """Choose a plan, and leave it with the checkpoint if there is one. A recomputation takes it back from there."""
        checkpoint, layer = find_checkpoint() or _NO_CHECKPOINT, (self.label, batch.experts.grouped is not None)
        is_recomputing = checkpoint.remaining_plans is not None
        if first := next(checkpoint.remaining_plans or iter(()), None):
            self._compare_with_first_pass(batch, layer, first)
            if first.early_stop:
                return first._replace(skips_output=first.early_stop.applies() and first.needs_grad, early_stop=None)
        plan = choose_plan(batch, ep_group, checkpoint.reuse)
        if plan.digest is not None:
            self.count_history.add(plan.digest, is_recomputing, self.label)
        if checkpoint.reuse:
            early_stop = EarlyStop(checkpoint.state, ep_group, plan.ids.device) if plan.reuse == Reuse.PLAN else None
            checkpoint.plans.append(plan := plan._replace(early_stop=early_stop, layer=layer))
        return plan

    def _compare_with_first_pass(self, batch: Batch, layer: tuple[str, bool], first: Plan) -> None:
        """Raise if a recomputation routes differently, as its gradients would be wrong. The device compares the ids."""
        if first.layer != layer:
            raise RuntimeError(
                f"{self.label}: its recomputation under activation checkpointing differs from its forward pass. Other "
                "layers ran before it, or a hook on its experts was added or removed in between."
            )
        if batch.ids.shape != first.ids.shape:
            raise routing_changed(self.label)
        # Selective checkpointing must not see operators that its first pass did not run.
        with _NO_CONTEXT if first.reuse == Reuse.PLAN else TORCH.get("_disable_current_modes")():
            differs = (batch.ids != first.ids).any().view(1)
        if first.exchange:
            first.exchange.rerouted = differs  # the other ranks learn of it in the backward pass
        else:
            when_on_host(differs, functools.partial(raise_if_any, lambda _: routing_changed(self.label)))

    def join(self, group: ProcessGroup) -> None:
        """Set the group. All its ranks do so for their layers in one order, so a layer has one index on all."""
        self.group, self.layer_index = group, next(_layer_indices.setdefault(group, itertools.count(1)))

    def expert_group(self) -> ExpertGroup | None:
        """The group for one pass, or None if all experts are on this rank."""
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
        """A context for the work before a call: if it raises on this rank, the other ranks' calls raise too."""
        return ErrorsShared(ep_group, device) if (ep_group := self.expert_group()) else _NO_CONTEXT

    def phases(self) -> Phase:
        """Make the `Phase` for one forward pass."""
        return timed_phases(self._report_times) if self.wall_clock_breakdown else profiler_phases()

    def _report_times(self, totals: Mapping[str, float]) -> None:
        """Keep a pass's milliseconds for the engine. An all-to-all counts only as far as it is not hidden."""
        if is_recomputation():  # which may send nothing
            return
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
    words += [f"in {mlp.down.packed.bits} bits"] if mlp.down.packed else []
    return "grouped matmul", ", ".join(words)


def warn_if_heavy(share_dropped: float) -> None:
    if share_dropped > _HEAVY_SHARE:
        warn_once(
            f"an MoE layer drops more than {_HEAVY_SHARE:.0%} of its tokens' choices; routing_stats(model) shows "
            "which. Raise capacity_factor, or set drop_tokens to false, which pads nothing here."
        )


class RoutingCounters:
    """Totals over all forward passes in training. `marks` has the totals that each reader last saw.

    Call `read_pending` before reading. The methods run their operators in a recomputation too, and drop the results,
    since selective checkpointing needs the same operators in both passes.
    """

    def __init__(self) -> None:
        self.chosen: Tensor | None = None  # [E] int64: the choices before dropping, if the caller counts them
        self.kept: np.ndarray | int = 0  # [E]: those that reached an expert
        self.dropped: Tensor | int = 0
        self.bytes_sent = 0
        self.rank_loads: np.ndarray | int = 0  # [2, W], as in `DispatchInfo`
        self.marks: dict[str, Tensor] = {}
        self.rank_marks: dict[str, np.ndarray | int] = {}
        self._recent: list[tuple[int, int]] = []

    def add(self, info: DispatchInfo, chosen: Tensor | None, droppable: int) -> None:
        """Count one forward pass. `droppable` is how many slots it had, if heavy dropping is to be warned of."""
        if chosen is not None:
            chosen = chosen.long() + (0 if self.chosen is None else self.chosen.to(chosen.device))
        if is_recomputation() or info.load is None:
            return
        self.chosen = chosen
        self.bytes_sent += info.bytes_sent
        if isinstance(info.load, Tensor):
            when_on_host(info.load, functools.partial(self._add_kept, info.rank_loads, droppable))
        else:
            self._add_kept(info.rank_loads, droppable, info.load)

    def add_dropped(self, chosen: Tensor, ids: Tensor) -> None:
        """Count the choices of `chosen` [E] that `ids` [T, K] no longer has."""
        total = self.dropped + (chosen.sum() - (ids >= 0).sum())
        if not is_recomputation():
            self.dropped = total

    def read_rank_loads(self, ranks: int, reader: str, reset: bool) -> list[list[int]]:
        loads = np.zeros((2, ranks), np.int64) + self.rank_loads - self.rank_marks.get(reader, 0)
        if reset:
            self.rank_marks[reader] = self.rank_loads
        return loads.tolist()

    def _add_kept(self, rank_loads: np.ndarray | None, droppable: int, counts: ArrayLike) -> None:
        load = np.asarray(counts, np.int64)
        self.kept = self.kept + load
        self.rank_loads = self.rank_loads + (load.sum() if rank_loads is None else rank_loads)
        if droppable:
            self._recent.append((droppable, int(load.sum())))
        if len(self._recent) == _PASSES_PER_CHECK:
            chosen, kept = map(sum, zip(*self._recent, strict=True))
            self._recent.clear()
            warn_if_heavy((chosen - kept) / chosen)
