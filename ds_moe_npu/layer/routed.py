"""The routed part of the layer, which DeepSpeed knows as `deepspeed_moe`: route, then run the experts."""

from collections.abc import Callable
from typing import Any

import torch
from deepspeed.moe.sharded_moe import MOELayer
from torch import Tensor

from ds_moe_npu import dispatch
from ds_moe_npu.backends import choose
from ds_moe_npu.clock import Clock
from ds_moe_npu.dispatch import Batch, ExpertParallel
from ds_moe_npu.layer.tensor_parallel import join_shares, take_share
from ds_moe_npu.routing import Gate, Routing


class RoutedExperts(MOELayer):
    core: ExpertParallel

    def _set_ep_group(self, ep_group: torch.distributed.ProcessGroup) -> None:
        self.ep_group = ep_group
        self.core.join(ep_group)

    def forward(
        self, hidden_states: Tensor, mask: Tensor | None = None, meanwhile: Callable[[], None] = lambda: None
    ) -> Tensor:
        """`mask` is [T] bool. `meanwhile` is called once, while tokens travel."""
        core, clock = self.core, Clock(self.wall_clock_breakdown)
        link, settings = core.link(), core.settings
        with clock.phase("moe"):
            with dispatch.errors_shared(link, self.gate.wg.weight.device):
                tokens = hidden_states.flatten(0, -2) if hidden_states.dim() > 1 else hidden_states[None]
                if not isinstance(self.gate, Gate):
                    raise TypeError(
                        f"The gate has been replaced by a {type(self.gate).__name__}, which NPUMoE cannot run."
                    )
                with clock.phase("route"):
                    routing = self.gate(tokens, mask, hidden_states.shape[-2] if hidden_states.dim() > 1 else 1)
                experts = self.experts._local(tokens, self._busy(routing.ids))
                backend, _ = choose(tokens.device.type, settings.backend, experts.dtype)
            batch = Batch(*take_share(tokens, routing.ids, routing.weights), experts, backend, clock, settings.overlap)
            output = core.run(batch, link, self.training, meanwhile)
            output = join_shares(output, tokens.shape[0])
        self.l_aux, self.exp_counts = routing.l_aux, routing.counts
        if self.training:
            self._count(routing, batch, mask is not None)
        if clock.timed:
            self._publish(clock)
        return output.view(hidden_states.shape)

    def _busy(self, ids: Tensor) -> set[int] | None:
        """The few experts that a decoding step uses, where they are free to know. It spares checking the others."""
        if self.ep_size > 1 or torch.is_grad_enabled() or not ids.is_cpu or 2 * ids.numel() > self.num_local_experts:
            return None
        return set(ids.flatten().tolist()) - {-1}

    def _count(self, routing: Routing, batch: Batch, masked: bool) -> None:
        tally, report, drops = self.core.tally, self.core.outcome, self.gate.drop_tokens
        assert report is not None
        tally.add(routing.counts, report.bytes_sent, (routing.ids >= 0).sum() if drops else None)
        # The host cannot tell a masked choice from a dropped one. Then only the monitor's reports can warn.
        if drops and not masked:
            tally.watch_dropping(batch.ids.numel(), report.slots)

    def _publish(self, clock: Clock) -> None:
        """Leave the times where the engine reads them. An exchange counts only as far as it is not hidden."""
        clock.timed = False
        self.time_moe, self.gate.gate_time = clock.totals["moe"], clock.totals["route"]
        self.time_falltoall, self.time_salltoall = (
            clock.totals["plan"] + clock.totals["dispatch"],
            clock.totals["combine"],
        )

    def __getstate__(self) -> dict[str, Any]:
        # Neither a process group nor a tensor in a graph can be copied.
        state = {**super().__getstate__(), "ep_group": None}
        state.pop("l_aux", None)
        return state
