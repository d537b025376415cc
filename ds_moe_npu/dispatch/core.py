"""The one way in for given routes. An `NPUMoE`, a converted model's experts and `ops` each hold such a core."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_moe_npu.backends import choose
from ds_moe_npu.checks import check_eager, check_indices, check_shape, compute_dtype
from ds_moe_npu.clock import Clock
from ds_moe_npu.config import MoEConfig
from ds_moe_npu.dispatch.agreement import errors_shared
from ds_moe_npu.dispatch.batch import Batch, LocalExperts
from ds_moe_npu.dispatch.link import Link
from ds_moe_npu.dispatch.recomputation import RowCounts
from ds_moe_npu.dispatch.schedule import Outcome, predict, run
from ds_moe_npu.dispatch.tally import Tally
from ds_moe_npu.private import DEEPSPEED

Schedule = Callable[[Batch, Link, Callable[[], None]], tuple[Tensor, Outcome]]
_numbers: "weakref.WeakKeyDictionary[ProcessGroup, Iterator[int]]" = weakref.WeakKeyDictionary()


class ExpertParallel:
    """Runs a layer's experts, wherever they are, and keeps its group, settings and statistics.

    A module holds it as `core`.
    """

    # As in DeepSpeed's `MOELayer`: the engine sets the flag, and reads the last forward pass's milliseconds.
    wall_clock_breakdown = False
    time_moe = time_falltoall = time_salltoall = gate_time = 0.0

    def __init__(self, settings: MoEConfig, label: str) -> None:
        self.settings = settings
        self.label = label  # names the module in errors
        self.group: ProcessGroup | None = None
        self.number = 0
        self.outcome: Outcome | None = None  # of the last forward pass
        self.tally = Tally()
        self.row_counts = RowCounts()
        self.decoder: Schedule | None = None  # set while the ranks have agreed to decode
        self.decoder_link: Link | None = None  # takes the group's place if that schedule exchanges no counts

    @classmethod
    def over(cls, group: ProcessGroup | None, label: str) -> "ExpertParallel":
        """A core with default settings, for a single call."""
        core = cls(_defaults(1 if group is None else torch.distributed.get_world_size(group)), label)
        core.group = group
        return core

    def join(self, group: ProcessGroup) -> None:
        """All ranks of the group join their layers in one order, which so gives each layer one number on all."""
        self.group, self.number = group, next(_numbers.setdefault(group, itertools.count(1)))

    def link(self) -> Link | None:
        if self.settings.ep_size == 1 or self.decoder_link is not None:
            return self.decoder_link
        return Link(self.find_group(), self.label)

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
        return errors_shared(self.link(), device)

    @contextlib.contextmanager
    def timing(self) -> Iterator[Clock]:
        """Around one forward pass. An exchange counts only as far as it is not hidden."""
        clock = Clock(self.wall_clock_breakdown)
        with clock.phase("moe"):
            yield clock
        if clock.timed:
            clock.timed, totals = False, clock.totals
            self.time_moe, self.gate_time = totals["moe"], totals["route"]
            self.time_falltoall, self.time_salltoall = totals["plan"] + totals["dispatch"], totals["combine"]

    @torch.compiler.disable  # it would break the graph at every kernel, count and collective
    def __call__(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: LocalExperts,
        *,
        training: bool = False,
        load: Tensor | None = None,
        clock: Clock | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Each token's weighted sum of its experts' outputs, [T, H]. All ranks of the group call it.

        Args:
            tokens: [T, H]. T may differ between the ranks, and may be 0.
            ids: [T, K] global expert ids; -1 drops a choice.
            weights: [T, K].
            training: whether the pass counts in the statistics.
            load: [E], for the statistics, if the caller has dropped choices or sends only a share of them.
            clock: from `timing`, if the caller times more than this call.
            meanwhile: called once, while tokens travel.
        """
        link = self.link()
        with self.timing() if clock is None else contextlib.nullcontext(clock) as clock:
            weight = None if experts.mlp is None else experts.mlp.down.weight[0]
            with errors_shared(link, (tokens if weight is None else weight).device):
                check_eager(tokens, weights, parameters=experts.parameters)
                _check_routes(tokens, ids, weights, "H" if weight is None else len(weight))
                experts = experts._replace(dtype=compute_dtype(tokens, weight))
                backend, _ = choose(tokens.device.type, self.settings.backend, experts.dtype)
            if experts.fallback is not None:
                experts.fallback.log()
            batch = Batch(tokens, ids, weights.float(), experts, backend, clock, self.settings, self.number)
            # Reentrant checkpointing also runs without gradients, but in training mode.
            if self.decoder is not None and link is not None and not training and not torch.is_grad_enabled():
                output, self.outcome = self.decoder(batch, link, meanwhile)
            else:
                output, self.outcome = run(batch, link, meanwhile, self.row_counts)
        if training:
            _, _, bytes_sent, kept, rank_loads = self.outcome
            self.tally.add(torch.from_numpy(kept) if load is None else load, bytes_sent, rank_loads)
        return output

    def explain(self, experts: LocalExperts, like: Tensor) -> str:
        """Which back end, expert path and schedule run, and why no faster one does. `like` is one of the weights."""
        backend, why_backend = choose(like.device.type, self.settings.backend, like.dtype)
        outcome = self.outcome or predict(self.settings, self.settings.ep_size, experts.grouped is not None)
        lines = {"back end": (backend.name, why_backend), "experts": _describe(experts), "schedule": outcome[:2]}
        return "\n".join(f"{topic}: {what}" + (f" ({why})" if why else "") for topic, (what, why) in lines.items())

    def __getstate__(self) -> dict[str, Any]:
        # A process group cannot be copied. A copy finds it again by name.
        return {**vars(self), "group": None, "decoder": None, "decoder_link": None}


def cores(model: nn.Module) -> Iterator[tuple[str, nn.Module, ExpertParallel]]:
    """The model's expert-parallel modules, with their names."""
    for path, module in model.named_modules():
        if isinstance(core := vars(module).get("core"), ExpertParallel):
            yield path, module, core


@functools.cache
def _defaults(ep_size: int) -> MoEConfig:
    return MoEConfig(ep_size=ep_size)


def _check_routes(tokens: Tensor, ids: Tensor, weights: Tensor, hidden: int | str) -> None:
    check_shape("hidden_states", tokens, "T", hidden)
    check_shape("top_k_index", ids, tokens.shape[0], "K")
    check_indices("top_k_index", ids, tokens)
    check_shape("top_k_weights", weights, *ids.shape)
    if ids.shape[1] == 0:
        raise ValueError("Each token needs at least one choice.")


def _describe(experts: LocalExperts) -> tuple[str, str]:
    mlp, cause = experts.mlp, experts.fallback.cause if experts.fallback else ""
    if mlp is None or experts.grouped is None:
        return "one by one" if mlp is None else "separate grouped matmuls", cause
    form = ("split gated" if len(mlp.ups) == 2 else "fused gated") if mlp.activation.gated else "two-layer"
    name = mlp.activation.function
    words = [f"{form} MLP", name] if isinstance(name, str) else ["MLP", "its own activation"]
    words += ["with bias"] * any(projection.bias is not None for projection in mlp.projections)
    words += ["with LoRA"] * any(projection.updates for projection in mlp.projections)
    return "grouped matmul", ", ".join(words)
