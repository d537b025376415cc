"""The routed part of the layer, which DeepSpeed knows as `deepspeed_moe`: route the tokens, then run the experts."""

import contextlib
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from deepspeed.moe.mappings import drop_tokens, gather_tokens
from deepspeed.moe.sharded_moe import MOELayer
from deepspeed.utils import groups
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.dispatch import Dispatcher
from ds_moe_npu.engine.parallelism import tensor_parallel_size
from ds_moe_npu.layer.custom_parts import (
    custom_gate,
    custom_part,
    route_with_custom_gate,
    route_with_our_gate,
    warn_of_stock_code,
)
from ds_moe_npu.utils.private import DEEPSPEED


class RoutedExperts(MOELayer):
    """DeepSpeed's `MOELayer` on our dispatcher. `NPUMoE.adopt` gives that object this class."""

    dispatcher: Dispatcher

    def _set_ep_group(self, ep_group: torch.distributed.ProcessGroup) -> None:
        self.ep_group = ep_group
        self.dispatcher.join(ep_group)
        self._pass_group_to_gate()

    def _pass_group_to_gate(self) -> None:
        gate = self.gate
        if hasattr(gate, "_set_ep_group") and getattr(gate, "ep_group", None) is not self.ep_group:
            gate.ep_group = None  # DeepSpeed's gate takes a group only once
            gate._set_ep_group(self.ep_group)

    def find_group(self) -> None:
        """Find the group again in a copied layer. DeepSpeed's code would take a missing one for the whole job."""
        if self.ep_group is None and self.ep_size > 1:
            self.ep_group = self.dispatcher.find_group()
            self._pass_group_to_gate()

    def errors_shared(self) -> contextlib.AbstractContextManager[None]:
        if self.ep_size == 1:
            return contextlib.nullcontext()
        return self.dispatcher.errors_shared(next(self.parameters()).device)

    @torch.compiler.disable  # activation checkpointing may call this module by itself
    def forward(
        self,
        hidden_states: Tensor,
        mask: Tensor | None = None,
        overlap_fn: Callable[[], None] = lambda: None,
        unmasked: Tensor | None = None,
    ) -> Tensor:
        """Route `hidden_states` [..., H], and return each token's weighted sum of its experts' outputs.

        Args:
            mask: [T] bool; false marks a token that is absent.
            overlap_fn: called once, while tokens travel.
            unmasked: `hidden_states` before the masked ones were zeroed. A custom gate gets these, since it may ignore
                the mask, and would then fill the same experts with all the zero rows.
        """
        if cause := custom_part(self, RoutedExperts):
            warn_of_stock_code(self, cause)
            self.find_group()
            return super().forward(hidden_states, mask)
        dispatcher, gate = self.dispatcher, self.gate
        dispatcher.wall_clock_breakdown = self.wall_clock_breakdown
        phase = dispatcher.phases()
        with phase("moe"):
            with self.errors_shared():
                tokens = hidden_states.flatten(0, -2) if hidden_states.dim() > 1 else hidden_states[None]
                length = hidden_states.shape[-2] if hidden_states.dim() > 1 else 1
                with phase("route"):
                    if is_custom := custom_gate(gate):
                        self.find_group()
                        seen = tokens if unmasked is None else unmasked.reshape(tokens.shape)
                        routing = route_with_custom_gate(gate, seen, mask, length, dispatcher.settings)
                    else:
                        routing = route_with_our_gate(gate, tokens, mask, length)
                experts = self.experts.local(self._chosen_experts(routing.ids))  # their weights, as one MLP if possible
            share, ids, weights = _take_share(tokens, routing.ids, routing.weights)
            drops = self.training and getattr(gate, "drop_tokens", False)
            output = dispatcher(
                share,
                ids,
                weights,
                experts,
                training=self.training,
                chosen=routing.counts,
                # The host cannot tell a masked choice from a dropped one. Then only the monitor's reports can warn.
                droppable=ids.numel() if drops and mask is None else 0,
                phase=phase,
                overlap_fn=overlap_fn,
            )
            output = _join_shares(output, tokens.shape[0])
        self.l_aux, self.exp_counts = routing.l_aux, routing.counts
        if drops and (mask is None or not is_custom):  # a custom gate may count masked choices
            dispatcher.counters.add_dropped(routing.counts, routing.ids)
        if self.wall_clock_breakdown:
            self.time_moe, gate.gate_time = dispatcher.time_moe, dispatcher.gate_time
            self.time_falltoall, self.time_salltoall = dispatcher.time_falltoall, dispatcher.time_salltoall
        return output.view(hidden_states.shape)

    def explain(self) -> str:
        return self.dispatcher.explain(self.experts.local(), next(chain(self.experts.parameters(), self.parameters())))

    def _chosen_experts(self, ids: Tensor) -> set[int] | None:
        """The few experts that a decoding step uses, if that takes no wait. Only those are then checked for changes."""
        if self.ep_size > 1 or torch.is_grad_enabled() or not ids.is_cpu or 2 * ids.numel() > self.num_local_experts:
            return None
        return set(ids.flatten().tolist()) - {-1}

    def __getstate__(self) -> dict[str, Any]:
        # Neither a process group nor a tensor in a graph can be copied.
        state = {**super().__getstate__(), "ep_group": None}
        state.pop("l_aux", None)
        return state


def _shares() -> int:
    """Among how many tensor-parallel ranks to split the tokens. Tensor-parallel experts need them all, so then 1."""
    shares = tensor_parallel_size(groups.mpu)
    return 1 if shares == 1 or DEEPSPEED.get("_get_expert_model_parallel_world_size")() > 1 else shares


def _take_share(tokens: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Keep this tensor-parallel rank's share of the tokens, which all those ranks have."""
    if (shares := _shares()) == 1:
        return tokens, ids, weights

    def share(values: Tensor, filler: int) -> Tensor:
        # The shares are gathered later, so they must be equal, and flat for gloo. A filler token never travels.
        padded = functional.pad(values, (0, 0, 0, -values.shape[0] % shares), value=filler)
        return drop_tokens(padded.flatten()).view(-1, values.shape[1])

    return share(tokens, 0), share(ids, -1), share(weights, 0)


def _join_shares(output: Tensor, tokens: int) -> Tensor:
    """Gather the outputs of all tensor-parallel ranks' shares."""
    if _shares() == 1:
        return output
    return gather_tokens(output.flatten()).view(-1, output.shape[1])[:tokens].clone()
