"""Running an experts module of transformers on our kernels.

The module's flags, activation and gating say what the experts compute. Its stacked weights hold all experts, or only
this rank's once it is converted.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import wrapt
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import moe

from ds_moe_npu.dispatch import Dispatcher, LocalExperts
from ds_moe_npu.engine.shards import SCALES
from ds_moe_npu.experts.module import stacked_experts
from ds_moe_npu.experts.recognise import as_clamped_swiglu, has_hooks, name_activation
from ds_moe_npu.experts.snapshot import HOOKS
from ds_moe_npu.hf.expert_bits import packed_matrix, stack_of
from ds_moe_npu.kernels.indices import expert_of_row, shape_of
from ds_moe_npu.kernels.mlp import MLP, Activation, ClampedSwiGLU, LoRA, Projection
from ds_moe_npu.utils.private import TRANSFORMERS

IMPLEMENTATION = "ds_moe_npu"
_unhooked: "weakref.WeakKeyDictionary[nn.Module, nn.Module]" = weakref.WeakKeyDictionary()


class LoRADelta(NamedTuple):
    """One LoRA adapter. It adds `scale * left @ right` to the stack called `name`, in that stack's layout."""

    name: str
    left: Tensor  # [e, rows, r]
    right: Tensor  # [e, r, columns]
    scale: float


class LocalWeights(NamedTuple):
    """The experts on this rank: their module, its stacked weights by name, and the adapters that apply to those."""

    module: Any
    weights: Mapping[str, Tensor]
    first: int = 0  # the global id of the first of them
    deltas: Sequence[LoRADelta] = ()


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def weight_names(module: Any) -> list[str]:
    """The names of the stacked weights and biases, in the order of `MLP.stacks()`."""
    up, down = matrix_names(module)
    return [up, f"{up}_bias", down, f"{down}_bias"] if module.has_bias else [up, down]


def stacked_weights(module: Any) -> dict[str, Tensor]:
    """The weights and biases by name. A packed matrix has a placeholder."""
    read = stack_of if f"down_proj{SCALES}" in module._parameters else getattr
    return {name: read(module, name) for name in weight_names(module)}


def register() -> None:
    """Make `experts_implementation="ds_moe_npu"` available to every model."""
    moe.ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
    if TRANSFORMERS.is_before("5.19"):  # Those releases check the name against a fixed list.
        wrapt.wrap_function_wrapper(PreTrainedModel, "get_correct_experts_implementation", _accept_our_name)


def _accept_our_name(check: Callable[..., str], _model: Any, args: Any, kwargs: Any) -> str:
    return IMPLEMENTATION if IMPLEMENTATION in (*args, *kwargs.values()) else check(*args, **kwargs)


@torch.compiler.disable
def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What `experts_implementation="ds_moe_npu"` runs: the module's own stacked weights, all on this rank."""
    weights = stacked_weights(module)
    experts = weights["down_proj"].shape[0]
    if vars(module).get("_is_expert_parallel"):
        # transformers' own expert parallelism marks other ranks' choices with an id past the end.
        top_k_index = torch.where(top_k_index < experts, top_k_index, -1)
    dispatcher = _dispatcher_for(type(module).__name__, experts)
    return run(dispatcher, LocalWeights(module, weights), hidden_states, top_k_index, top_k_weights)


@functools.cache
def _dispatcher_for(class_name: str, _experts: int) -> Dispatcher:
    """One dispatcher for all unconverted experts of this class and number. Nobody reads its statistics."""
    return Dispatcher.over(None, class_name)


def run(dispatcher: Dispatcher, local: LocalWeights, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its experts' outputs: `tokens` [T, H], global `ids` [T, K], `weights` [T, K]."""
    module = local.module
    with dispatcher.errors_shared(local.weights["down_proj"].device):
        experts = _local_experts(local)
        if dispatcher.decoder_group is not None and getattr(module.config, "zero_expert_num", None):
            # The router sends a zero-computation expert as a real one with weight 0. The buffer refuses repeats.
            ids = ids.masked_fill(weights == 0, -1)
    output = dispatcher(tokens, ids, weights, experts, training=module.training)
    if module.training and (balancer := vars(module).get("balancer")) is not None:
        balancer.note_choices(ids)
    return output if output.dtype == tokens.dtype else output.to(tokens.dtype)


def explain(dispatcher: Dispatcher, local: LocalWeights) -> str:
    meta_weights = {name: on_meta(stack) for name, stack in local.weights.items()}
    return dispatcher.explain(_local_experts(local._replace(weights=meta_weights)), local.weights["down_proj"])


def on_meta(weight: Tensor) -> Tensor:
    return torch.empty(shape_of(weight), dtype=weight.dtype, device="meta")


def _local_experts(local: LocalWeights) -> LocalExperts:
    module, (up, down) = local.module, matrix_names(local.module)
    mlp = MLP((_projection(local, up),), _projection(local, down), _activation(module))
    has_norm = getattr(module, "has_post_expert_norm", False)
    # A recognised activation has no parameters, hooks or dropout.
    is_recognised = isinstance(mlp.activation.function, str | ClampedSwiGLU)
    if is_recognised and module._modules.keys() <= {"act_fn"} and not has_norm:
        return stacked_experts(mlp)
    others = [parameter for child in module.children() for parameter in child.parameters()]

    def norm(rows: Tensor, tokens_per_expert: Sequence[int]) -> Tensor:
        return module._apply_post_expert_norm(rows, local.first + expert_of_row(tokens_per_expert, rows.device))

    if has_norm:
        return stacked_experts(mlp, "a norm follows each expert", "The fast path has no such step", others, norm)
    # The fast path computes the activation again in backward, and gives no gradient to anything in it.
    causes = {
        "has parameters": others,
        "has dropout": any(isinstance(part, nn.Dropout) and part.p > 0 for part in module.modules()),
        "has a hook": callable(mlp.activation.function) and any(has_hooks(child) for child in module.children()),
    }
    cause = next((f"the activation {words}" for words, applies in causes.items() if applies), "")
    return stacked_experts(mlp, cause, others=others)


def _projection(local: LocalWeights, name: str) -> Projection:
    transposed, loras = local.module.is_transposed, []
    for delta in local.deltas:
        if delta.name == name:
            a, b = (delta.left.mT, delta.right.mT) if transposed else (delta.right, delta.left)
            loras.append(LoRA(a.contiguous(), b.contiguous(), delta.scale))
    weight = local.weights[name].mT if transposed else local.weights[name]
    return Projection(weight, local.weights.get(f"{name}_bias"), tuple(loras), packed_matrix(local.module, name))


def _activation(module: Any) -> Activation:
    if module.has_gate:
        gate = TRANSFORMERS.get("_apply_gate", module)
        if getattr(gate, "__func__", None) is not TRANSFORMERS.get("_default_apply_gate"):
            return Activation(as_clamped_swiglu(module, gate) or gate)
    act_fn = module.act_fn
    under_zero3 = hasattr(module._parameters.get("down_proj"), "ds_id")
    name = _name_under_zero3(act_fn) if under_zero3 else name_activation(act_fn)
    return Activation(name or act_fn, gated=module.has_gate)


def _name_under_zero3(function: Any) -> str | None:
    """Recognise the activation from a copy without ZeRO-3's hooks, since a module with hooks is never recognised."""
    if isinstance(function, nn.Module):
        if function not in _unhooked:
            _unhooked[function] = copy.copy(function)
            vars(_unhooked[function]).update({name: {} for name in HOOKS}, _parameters=dict(function._parameters))
        function = _unhooked[function]
    return name_activation(function)
