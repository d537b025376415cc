"""`NPUMoE`: DeepSpeed's `MoE`, with the same arguments, parameters and checkpoint keys.

Its `deepspeed_moe` is a `RoutedExperts`, which routes the tokens and then runs the experts.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from deepspeed.moe.experts import Experts
from deepspeed.moe.layer import MoE
from deepspeed.moe.mappings import drop_tokens, gather_tokens
from deepspeed.moe.sharded_moe import MOELayer, TopKGate
from deepspeed.utils import groups
from torch import Tensor, nn
from torch.nn import functional

from ds_moe_npu import dispatch
from ds_moe_npu.config import MOE_ARGUMENTS, ConfigLike, MoEConfig, find_config
from ds_moe_npu.dispatch import Dispatcher
from ds_moe_npu.engine import ownership, zero3
from ds_moe_npu.engine.attach import attach, attach_for_inference
from ds_moe_npu.engine.parallelism import tensor_parallel_size
from ds_moe_npu.experts import NPUExperts, SwiGLU
from ds_moe_npu.layer.custom_parts import (
    check_parts,
    custom_gate,
    custom_part,
    route_with_custom_gate,
    route_with_our_gate,
    warn_of_stock_code,
)
from ds_moe_npu.layer.gate import Gate
from ds_moe_npu.layer.router import Router
from ds_moe_npu.utils.private import DEEPSPEED
from ds_moe_npu.utils.validation import check_eager


class _FromConfig:
    def __repr__(self) -> str:
        return "<from config>"


FROM_CONFIG: Any = _FromConfig()
_layer_numbers = itertools.count()


class NPUMoE(MoE):
    """A Mixture-of-Experts layer that replaces `deepspeed.moe.layer.MoE`.

    The first 15 arguments are those of `MoE`. One that is left out comes from the `moe_npu` section of the ds_config,
    and failing that has the default of `MoE`. `use_tutel` has no effect.

    Args:
        config: the ds_config, as anything that `MoEConfig.load` takes. By default, the file that the script's
            `--deepspeed_config` or `--deepspeed` argument names.
        shared_mlp: a module that every token passes through, whose output is added to that of the experts.
    """

    shared_mlp: Any
    _adds_shared = False  # a subclass may have a `shared_mlp` of its own, and add that itself
    own_keys: frozenset[str]  # keys that this layer has set for itself, so that the section has no say in them

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = FROM_CONFIG,
        ep_size: int = FROM_CONFIG,
        k: int = FROM_CONFIG,
        capacity_factor: float = FROM_CONFIG,
        eval_capacity_factor: float = FROM_CONFIG,
        min_capacity: int = FROM_CONFIG,
        use_residual: bool = FROM_CONFIG,
        noisy_gate_policy: str | None = FROM_CONFIG,
        drop_tokens: bool = FROM_CONFIG,
        use_rts: bool = FROM_CONFIG,
        use_tutel: bool = FROM_CONFIG,
        enable_expert_tensor_parallelism: bool = FROM_CONFIG,
        top2_2nd_expert_sampling: bool = FROM_CONFIG,
        *,
        config: ConfigLike | None = None,
        shared_mlp: nn.Module | None = None,
    ) -> None:
        arguments = {key: value for key, value in locals().items() if key in MOE_ARGUMENTS and value is not FROM_CONFIG}
        settings = find_config(config, arguments).for_layer(arguments)
        _check_modules(expert, shared_mlp)
        given = {key: getattr(settings, key) for key in MOE_ARGUMENTS} | {"use_tutel": False}
        with zero3.gathered(expert):  # Under zero.Init its copies would be empty. The engine partitions them.
            super().__init__(expert=expert, **given)
        self.adopt(settings, arguments)
        if shared_mlp is not None:
            self.own_keys |= {"shared_intermediate_size"}
        elif settings.shared_intermediate_size is not None:
            shared_mlp = SwiGLU(given["hidden_size"], settings.shared_intermediate_size)
        self.shared_mlp, self._adds_shared = shared_mlp, shared_mlp is not None

    @classmethod
    def from_config(cls, config: ConfigLike, hidden_size: int, expert: nn.Module | None = None) -> "NPUMoE":
        """A layer whose arguments come from the `moe_npu` section.

        Without `expert` it has SwiGLU experts of `intermediate_size`, all different even if the ranks share a seed.
        """
        if expert is not None:
            return cls(hidden_size, expert, config=config)
        settings = MoEConfig.load(config).for_layer({"hidden_size": hidden_size})
        if settings.intermediate_size is None:
            raise ValueError("moe_npu.intermediate_size is not set. Set it, or pass an expert.")
        if settings.enable_expert_tensor_parallelism:
            raise ValueError("moe_npu.enable_expert_tensor_parallelism is true, so pass an expert that is split.")
        layer = cls(hidden_size, SwiGLU(hidden_size, settings.intermediate_size), config=settings)
        layer.own_keys -= {"intermediate_size"}
        # Replicas are overwritten by the first of them when the engine starts, so the global rank will do.
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else int(os.environ.get("RANK", "0"))
        first = int(torch.randint(2**31, (), device="cpu")) + rank * layer.num_local_experts
        for seed, module in enumerate(layer.deepspeed_moe.experts.deepspeed_experts, start=first):
            module.initialise(seed)
        return layer

    def adopt(self, settings: MoEConfig, explicit: Iterable[str]) -> None:
        """Turn the parts that `MoE` has built into ours. They stay the same objects, with the same Parameters.

        A part whose class is the user's own stays as it is.
        """
        check_parts(self.deepspeed_moe)
        routed = self.deepspeed_moe
        if type(routed) is MOELayer:
            routed.__class__ = RoutedExperts
        if type(gate := routed.gate) is TopKGate:
            gate.__class__, gate.ep_group = Gate if settings.router is None else Router, None
            if settings.router is not None:
                gate.adopt(settings.router)
        elif settings.router is not None:
            raise ValueError(f"moe_npu.router is set, but the gate is a {type(gate).__name__}. Give up one of them.")
        if type(routed.experts) is Experts:
            routed.experts.__class__ = NPUExperts
            routed.experts.adopt(self.expert_group_name)
        routed.dispatcher = dispatch.Dispatcher(settings, f"MoE layer {next(_layer_numbers)}")
        ownership.watch(self)
        self.own_keys = frozenset([*explicit, "intermediate_size"])
        self.configure(settings)

    def configure(self, settings: MoEConfig) -> None:
        """Apply settings that may change after the layer is built, such as the back end and the schedule."""
        routed = self.deepspeed_moe
        routed.dispatcher.settings, routed.dispatcher.info = settings, None
        routed.experts.backend_name = settings.backend

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        """Create the expert-parallel groups. The engine calls this; without one, call it on all ranks."""
        check_parts(self.deepspeed_moe)
        attach(self, use_data_before_expert_parallel_)

    def _apply(self, *args: Any, **kwargs: Any) -> "NPUMoE":
        attach_for_inference(self)
        return super()._apply(*args, **kwargs)

    def forward(self, hidden_states: Tensor, used_token: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Send each token to its experts and add up what they return.

        Args:
            hidden_states: [..., H]. Ranks may hold different numbers of tokens, or none.
            used_token: one value per token, flat or shaped like the batch. Tokens with 0 are treated as absent, and
                their output is 0.

        Returns:
            The output [..., H], the balancing loss, and how often this rank's tokens chose each expert [E].
        """
        if torch.compiler.is_dynamo_compiling():  # a graph would break at every check, kernel, count and collective
            return self._forward_eagerly(hidden_states, used_token)
        routed = self.deepspeed_moe
        if cause := custom_part(routed, RoutedExperts):  # the user has replaced a part, so `MoE.forward` has to run
            warn_of_stock_code(routed, cause)
            if isinstance(routed, RoutedExperts):
                routed.find_group()
            output, l_aux, counts = super().forward(hidden_states, used_token)
            shared = _output_of(self.shared_mlp(hidden_states)) if self._adds_shared else None
            return output if shared is None else output + shared, l_aux, counts
        with routed.errors_shared():
            check_eager(hidden_states)
            mask = _read_mask(hidden_states, used_token, routed.dispatcher.settings.hidden_size)
        unmasked = None if mask is None else hidden_states
        if mask is not None:
            hidden_states = hidden_states.masked_fill(~mask, 0)
        # `RoutedExperts.forward` does the work, and calls back for the residual and shared MLP while tokens travel.
        dense: dict[str, Tensor] = {}
        flat_mask = None if mask is None else mask.reshape(-1)
        output = routed(hidden_states, flat_mask, lambda: dense.update(self._dense_parts(hidden_states)), unmasked)
        if self.use_residual:
            output = output * dense["mix"][..., :1] + dense["residual"] * dense["mix"][..., 1:]
        if self._adds_shared:
            output = output + dense["shared"]
        if mask is not None and dense:
            output = output.masked_fill(~mask, 0)
        return output, routed.l_aux, routed.exp_counts

    # Not a decorator on `forward`: torch 2.7's `torch.compile(layer.forward)` would unwrap it and lose `self`.
    _forward_eagerly = torch.compiler.disable(forward)

    def _dense_parts(self, hidden_states: Tensor) -> dict[str, Tensor]:
        """Run the residual and the shared MLP, which all tokens pass through on their own rank."""
        parts: dict[str, Any] = {}
        if self.use_residual:
            parts.update(residual=self.mlp(hidden_states), mix=self.coefficient(hidden_states).softmax(dim=-1))
        if self._adds_shared:
            parts.update(shared=self.shared_mlp(hidden_states))
        return {name: _output_of(part) for name, part in parts.items()}

    def explain(self) -> str:
        """Which back end, expert path and schedule run, and why no faster one does."""
        if cause := custom_part(self.deepspeed_moe, RoutedExperts):
            return f"not on ds_moe_npu: {cause}, so DeepSpeed's own code runs."
        return self.deepspeed_moe.explain()


def _output_of(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _check_modules(expert: nn.Module, shared_mlp: nn.Module | None) -> None:
    if not isinstance(expert, nn.Module):
        raise TypeError(f"expert should be an nn.Module, not {expert!r}. NPUMoE.from_config builds its own.")
    if shared_mlp is None:
        return
    if not isinstance(shared_mlp, nn.Module):
        raise TypeError(f"shared_mlp should be an nn.Module, not {shared_mlp!r}.")
    for key in shared_mlp.state_dict():
        if "expert" in key:
            raise ValueError(
                f"shared_mlp has the weight {key!r}. DeepSpeed takes any name with 'expert' in it for a routed "
                "expert's, and would fail to save it. Rename it."
            )


def _read_mask(hidden_states: Tensor, used_token: Tensor | None, hidden_size: int | None) -> Tensor | None:
    """Check the arguments of `forward`, and return `used_token` as [..., 1] bool."""
    if not isinstance(hidden_states, Tensor):
        raise TypeError(f"hidden_states should be a tensor, not {type(hidden_states).__name__}.")
    if hidden_states.shape[-1:] != (hidden_size,):
        raise ValueError(f"hidden_states has shape {list(hidden_states.shape)}, but hidden_size is {hidden_size}.")
    if used_token is None:
        return None
    batch, used_token = hidden_states.shape[:-1], torch.as_tensor(used_token, device=hidden_states.device)
    if used_token.shape not in (batch, (batch.numel(),), (*batch, 1)):
        raise ValueError(
            f"used_token has shape {list(used_token.shape)}, but it should be {list(batch)} or [{batch.numel()}]."
        )
    return (used_token != 0).reshape(*batch, 1)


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
