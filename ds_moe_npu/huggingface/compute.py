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
from transformers.integrations.moe import _default_apply_gate

from ds_moe_npu.autograd.matmul import GroupedMatmul
from ds_moe_npu.autograd.mlp import GroupedExperts
from ds_moe_npu.backends import choose
from ds_moe_npu.backends.interface import Backend
from ds_moe_npu.backends.values import MLP, Activation, Groups, Projection, Stack, count_ids, ids_of_rows, stacked
from ds_moe_npu.checks import check_indices, check_shape, compute_dtype
from ds_moe_npu.clock import Clock
from ds_moe_npu.config import MoEConfig
from ds_moe_npu.dispatch import Batch, ExpertParallel, LocalExperts, errors_shared
from ds_moe_npu.experts.recognise import has_hooks, name_activation
from ds_moe_npu.experts.snapshot import HOOKS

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


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What `experts_implementation="ds_moe_npu"` runs: the module's own stacked weights, all on this rank."""
    weights = {name: getattr(module, name) for name in weight_names(module)}
    count = len(weights["down_proj"])
    if module._is_expert_parallel:
        # transformers' own expert parallelism marks other ranks' choices with an id past the end.
        top_k_index = top_k_index.masked_fill(top_k_index >= count, -1)
    core = vars(module).get("core") or ExpertParallel(MoEConfig(num_experts=count), type(module).__name__)
    return run(core, Share(module, weights), module.training, hidden_states, top_k_index, top_k_weights)


def run(core: ExpertParallel, share: Share, training: bool, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its experts' outputs: `tokens` [T, H], global `ids` [T, K], `weights` [T, K]."""
    link, settings, down = core.link(), core.settings, share.weights["down_proj"][0]
    with errors_shared(link, down.device):
        check_shape("hidden_states", tokens, "T", down.shape[share.form.is_transposed])
        check_shape("top_k_index", ids, tokens.shape[0], "K")
        check_indices("top_k_index", ids, tokens)
        check_shape("top_k_weights", weights, *ids.shape)
        dtype = compute_dtype(tokens, down)
        backend, _ = choose(tokens.device.type, settings.backend, dtype)
        experts = _local_experts(share, dtype, backend)
    batch = Batch(tokens, ids.long(), weights.float(), experts, backend, Clock(), settings.overlap)
    output = core.run(batch, link, training)
    if training and core.outcome is not None:
        core.tally.add(count_ids(ids, settings.num_experts), core.outcome.bytes_sent)
    return output.to(tokens.dtype)


def _local_experts(share: Share, dtype: torch.dtype, backend: Backend) -> LocalExperts:
    form = share.form
    stacks = {name: _out_by_in(form, name, share.weights[name]) for name in weight_names(form)}
    count = len(stacks["down_proj"])
    if isinstance(stacks["down_proj"], Tensor):
        leaves: list[Any] = list(stacks.values())
    else:
        leaves = [leaf for expert in zip(*stacks.values(), strict=True) for leaf in expert]
    up, down = (Projection(stacks[name], stacks.get(f"{name}_bias")) for name in matrix_names(form))
    mlp = MLP((up,), down, _activation(form))
    # The fused node computes the activation twice, and gives no gradient to anything in it.
    watched = callable(mlp.activation.function) and any(has_hooks(child) for child in form.children())
    own = [parameter for child in form.children() for parameter in child.parameters()]
    random = any(isinstance(module, nn.Dropout) and module.p > 0 for module in form.modules())
    if not (share.updates or own or random or watched or form.has_post_expert_norm):
        return LocalExperts(count, dtype, leaves, GroupedExperts.of(mlp, leaves))

    def composed(rows: Tensor, sizes: Sequence[int]) -> Tensor:
        groups = Groups.from_host(sizes, rows.device)
        up_name, down_name = matrix_names(form)
        pre = _project(backend, groups, rows.to(dtype), up, share, up_name)
        rows = _project(backend, groups, mlp.activation(pre).to(dtype), down, share, down_name)
        if form.has_post_expert_norm:
            rows = form._apply_post_expert_norm(rows, share.first + ids_of_rows(groups))
        return rows

    factors = [factor for update in share.updates for factor in (update.left, update.right)]
    return LocalExperts(count, dtype, [*leaves, *own, *factors], None, composed)


def _out_by_in(form: Any, name: str, stack: Stack) -> Stack:
    if not form.is_transposed or name.endswith("_bias"):
        return stack
    return stack.mT if isinstance(stack, Tensor) else [matrix.mT for matrix in stack]


def _activation(form: Any) -> Activation:
    if form.has_gate and getattr(form._apply_gate, "__func__", None) is not _default_apply_gate:
        return Activation(form._apply_gate)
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


def _project(backend: Backend, groups: Groups, rows: Tensor, linear: Projection, share: Share, name: str) -> Tensor:
    """One projection, plus its low-rank updates. These take two thin matmuls and never form a whole matrix."""

    def multiply(inputs: Tensor, weight: Stack, bias: Tensor | None = None) -> Tensor:
        matrices = [weight] if isinstance(weight, Tensor) else weight
        return GroupedMatmul.apply(backend, groups, inputs, bias, *(matrix.to(rows.dtype) for matrix in matrices))

    output = multiply(rows, linear.weight, None if linear.bias is None else stacked(linear.bias).to(rows.dtype))
    for update in share.updates:
        if update.name == name:
            first, second = (
                (update.left.mT, update.right.mT) if share.form.is_transposed else (update.right, update.left)
            )
            output = output + multiply(multiply(rows, first.contiguous()) * update.scale, second.contiguous())
    return output
