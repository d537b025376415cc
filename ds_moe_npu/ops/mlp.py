"""The whole expert-parallel gated MLP, for routes that the caller has chosen."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Shard

from ds_moe_npu.dispatch import Dispatcher
from ds_moe_npu.experts.module import stacked_experts
from ds_moe_npu.experts.recognise import name_activation
from ds_moe_npu.kernels.mlp import MLP, Activation, Projection
from ds_moe_npu.utils.validation import check_shape, compute_dtype


@torch.compiler.disable
def dispatch_mlp_combine(
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    act_fn: Callable[[Tensor], Tensor],
    *,
    group: torch.distributed.ProcessGroup | None,
) -> Tensor:
    """Send tokens to their experts, compute `down(act_fn(gate(x)) * up(x))` there, and add up the weighted results.

    Args:
        hidden_states: [T, H]. T may differ between the ranks, and may be 0.
        top_k_index: [T, K] global expert ids; -1 drops a choice. Expert g is on rank `g // e` of the group.
        top_k_weights: [T, K].
        gate_up_proj: this rank's [e, 2F, H], gate half first; or a DTensor sharded by expert.
        down_proj: this rank's [e, H, F], likewise.
        act_fn: any element-wise function or module. The usual ones are fused, unless they come as a bound method.
        group: the expert-parallel group, whose ranks all call this. None means that all experts are here.

    Returns:
        [T, H].
    """
    dispatcher = Dispatcher.over(group, "dispatch_mlp_combine")
    with dispatcher.errors_shared(gate_up_proj.device):
        gate_up_proj, down_proj = _local("gate_up_proj", gate_up_proj), _local("down_proj", down_proj)
        check_shape("down_proj", down_proj, "e", "H", "F")
        count, hidden, width = down_proj.shape
        check_shape("gate_up_proj", gate_up_proj, count, 2 * width, hidden)
        if count == 0:
            raise ValueError("Each rank needs at least one expert.")
        check_shape("hidden_states", hidden_states, "T", hidden)
        compute_dtype(hidden_states, gate_up_proj)
        name = name_activation(act_fn)
        mlp = MLP((Projection(gate_up_proj),), Projection(down_proj), Activation(name or act_fn, gated=True))
        # Any other function may have parameters or draw random numbers, so it runs once, under ordinary autograd.
        others = list(act_fn.parameters()) if isinstance(act_fn, nn.Module) else []
        experts = stacked_experts(mlp, "" if name else "act_fn is not a usual activation", others=others)
    return dispatcher(hidden_states, top_k_index, top_k_weights, experts)


def _local(name: str, weight: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return weight
    if not all(placement == Shard(0) or placement.is_replicate() for placement in weight.placements):
        raise ValueError(f"{name} has placements {weight.placements}, but only the expert dimension may be sharded.")
    # Replicas see different tokens, so each has only a part of the gradient.
    return weight.to_local(grad_placements=[Partial() if p.is_replicate() else p for p in weight.placements])
