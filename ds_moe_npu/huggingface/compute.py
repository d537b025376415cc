"""The one adapter from transformers' experts interface to our kernels.

A *form* is a module with that interface. Its flags, its activation and its gating say what the experts compute; the
weights are passed beside it, so they may be its own or one rank's share of them.
"""

import copy
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_moe_npu.backends.values import MLP, Activation, Groups, Projection, Stack, Update, ids_of_rows
from ds_moe_npu.dispatch import ExpertParallel, LocalExperts
from ds_moe_npu.experts.recognise import has_hooks, name_activation
from ds_moe_npu.experts.snapshot import HOOKS
from ds_moe_npu.experts.stacked import stacked_experts
from ds_moe_npu.private import TRANSFORMERS

IMPLEMENTATION = "ds_moe_npu"
_unhooked: "weakref.WeakKeyDictionary[nn.Module, nn.Module]" = weakref.WeakKeyDictionary()


class LowRank(NamedTuple):
    """Adds `scale * left @ right` to the weights called `name`, in the layout in which they are stored."""

    name: str
    left: Tensor  # [e, rows, r]
    right: Tensor  # [e, r, columns]
    scale: float


class Share(NamedTuple):
    """The experts on this rank."""

    form: Any
    weights: Mapping[str, Stack]
    first: int = 0  # the global number of the first of them
    updates: Sequence[LowRank] = ()


def matrix_names(form: Any) -> tuple[str, str]:
    return "gate_up_proj" if form.has_gate else "up_proj", "down_proj"


def weight_names(form: Any) -> list[str]:
    """In the order of `MLP.stacks()`."""
    return [name + suffix for name in matrix_names(form) for suffix in ("", "_bias")[: 1 + form.has_bias]]


@torch.compiler.disable
def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What `experts_implementation="ds_moe_npu"` runs: the module's own stacked weights, all on this rank."""
    weights = {name: getattr(module, name) for name in weight_names(module)}
    count = len(weights["down_proj"])
    if getattr(module, "_is_expert_parallel", False):
        # transformers' own expert parallelism marks other ranks' choices with an id past the end.
        top_k_index = torch.where(top_k_index < count, top_k_index, -1)
    core = vars(module).get("core") or ExpertParallel.over(None, type(module).__name__)
    return run(module, core, Share(module, weights), hidden_states, top_k_index, top_k_weights)


def run(module: nn.Module, core: ExpertParallel, share: Share, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its experts' outputs: `tokens` [T, H], global `ids` [T, K], `weights` [T, K]."""
    with core.errors_shared(share.weights["down_proj"][0].device):
        experts = _local_experts(share)
    output = core(tokens, ids, weights, experts, training=module.training)
    if module.training and (balancer := vars(module).get("balancer")) is not None:
        balancer.note_choices(ids)
    return output.to(tokens.dtype)


def explain(core: ExpertParallel, share: Share) -> str:
    down = share.weights["down_proj"]
    like = down if isinstance(down, Tensor) else down[0]
    shaped: dict[str, Stack] = {
        name: outline(stack) if isinstance(stack, Tensor) else list(map(outline, stack))
        for name, stack in share.weights.items()
    }
    return core.explain(_local_experts(share._replace(weights=shaped)), like)


def outline(weight: Tensor) -> Tensor:
    """The weight on the meta device. Between its uses, ZeRO-3 leaves a weight with no shape of its own."""
    return torch.empty(getattr(weight, "ds_shape", weight.shape), dtype=weight.dtype, device="meta")


def _local_experts(share: Share) -> LocalExperts:
    form = share.form
    up, down = (_projection(share, name) for name in matrix_names(form))
    mlp = MLP((up,), down, _activation(form))
    others = [parameter for child in form.children() for parameter in child.parameters()]

    def norm(rows: Tensor, sizes: Sequence[int]) -> Tensor:
        ids = share.first + ids_of_rows(Groups.from_host(sizes, rows.device))
        return form._apply_post_expert_norm(rows, ids)

    if getattr(form, "has_post_expert_norm", False):
        return stacked_experts(mlp, "a norm follows each expert", "The fast path has no such step", others, norm)
    # The one node computes the activation again in backward, and gives no gradient to anything in it.
    causes = {
        "has parameters": others,
        "has dropout": any(isinstance(module, nn.Dropout) and module.p > 0 for module in form.modules()),
        "has a hook": callable(mlp.activation.function) and any(has_hooks(child) for child in form.children()),
    }
    cause = next((f"the activation {words}" for words, applies in causes.items() if applies), "")
    return stacked_experts(mlp, cause, others=others)


def _projection(share: Share, name: str) -> Projection:
    transposed, updates = share.form.is_transposed, []
    for update in share.updates:
        if update.name == name:
            first, second = (update.left.mT, update.right.mT) if transposed else (update.right, update.left)
            updates.append(Update(first.contiguous(), second.contiguous(), update.scale))
    weight = share.weights[name]
    if transposed:
        weight = weight.mT if isinstance(weight, Tensor) else [matrix.mT for matrix in weight]
    return Projection(weight, share.weights.get(f"{name}_bias"), tuple(updates))


def _activation(form: Any) -> Activation:
    if form.has_gate:
        gate = TRANSFORMERS.get("_apply_gate", form)
        if getattr(gate, "__func__", None) is not TRANSFORMERS.get("_default_apply_gate"):
            return Activation(gate)
    under_zero3 = any(hasattr(weight, "ds_id") for weight in form._parameters.values())
    name = _name_under_zero3(form.act_fn) if under_zero3 else name_activation(form.act_fn)
    return Activation(name or form.act_fn, gated=form.has_gate)


def _name_under_zero3(function: Any) -> str | None:
    """ZeRO-3 puts hooks on the modules, which the probe would refuse."""
    if isinstance(function, nn.Module):
        if function not in _unhooked:
            _unhooked[function] = copy.copy(function)
            vars(_unhooked[function]).update({name: {} for name in HOOKS}, _parameters=dict(function._parameters))
        function = _unhooked[function]
    return name_activation(function)
