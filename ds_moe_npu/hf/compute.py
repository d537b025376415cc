"""Running an experts module of transformers on our kernels.

The module's flags, activation and gating say what the experts compute. Its stacked weights hold all experts, or only
this rank's once it is converted. The end of the file checks a `forward` that a tool has put in place of the stock one.
"""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import wrapt
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel
from transformers.integrations import moe

from ds_moe_npu.dispatch import Dispatcher, LocalExperts
from ds_moe_npu.engine.shards import SCALES
from ds_moe_npu.experts.recognise import as_clamped_swiglu, has_hooks, name_activation
from ds_moe_npu.experts.snapshot import HOOKS
from ds_moe_npu.experts.stacked import stacked_experts
from ds_moe_npu.hf import liger
from ds_moe_npu.hf.expert_bits import packed_matrix, placeholder
from ds_moe_npu.kernels.indices import expert_of_row
from ds_moe_npu.kernels.mlp import MLP, Activation, ClampedSwiGLU, LoRA, Projection
from ds_moe_npu.utils.log import inform_once
from ds_moe_npu.utils.private import TRANSFORMERS

IMPLEMENTATION = "ds_moe_npu"
_unhooked: "weakref.WeakKeyDictionary[nn.Module, nn.Module]" = weakref.WeakKeyDictionary()
# Patches that cannot be tried, since they run only on Ascend. By their source, they compute what the stock one does.
_KNOWN_PATCHES = {("swift", "npu_packed_moe_experts_forward"), ("llamafactory", "npu_moe_experts_v5_forward")}
_TOKENS, _CHOICES = 64, 2
_STEP = 64  # elements from one expert's trial weights to the next's
_SCALES = (1, 64)  # the larger shows a clamp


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
    weights = {name: getattr(module, name) for name in weight_names(module)}
    for name in matrix_names(module) if f"down_proj{SCALES}" in module._parameters else ():
        if packed := packed_matrix(module, name):
            weights[name] = placeholder(module, packed)
    return weights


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
    """The weight on the meta device. Between its uses, ZeRO-3 leaves a weight with no shape of its own."""
    return torch.empty(getattr(weight, "ds_shape", weight.shape), dtype=weight.dtype, device="meta")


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


def has_own_forward(module: nn.Module) -> bool:
    """Whether the experts bypass transformers' choice of an implementation."""
    if "forward" in vars(module):
        return True
    return getattr(type(module).forward, "__globals__", None) is not vars(moe)


def patch_problem(module: Any) -> str | None:
    """Why our kernels cannot replace these experts' `forward`, or None. The weights may be on the meta device."""
    if not has_own_forward(module) or liger.gives_way(module.forward):
        return None
    reason = "their forward is not that of transformers' experts interface"
    if not inspect.ismethod(forward := module.forward) or forward.__self__ is not module:
        return f"{reason}, nor a method of theirs"
    function = forward.__func__
    home, name = str(function.__module__), getattr(function, "__name__", "forward")
    if (home.partition(".")[0], name) not in _KNOWN_PATCHES:
        try:
            if not _matches_plain_loop(module, function):
                return f"{reason}, and {home}.{name} computes something else"
        except Exception as error:
            return f"{reason}, and a trial of {home}.{name} raised {error!r}"
    inform_once(f"our kernels take the place of {home}.{name}, which computes the same")
    return None


def _matches_plain_loop(module: Any, function: Callable[..., Tensor]) -> bool:
    """Whether `function` gives the outputs and input gradients of a plain loop, in training and in evaluation."""
    device, dtype = torch.device(get_accelerator().current_device_name()), module.down_proj.dtype
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1) -> Tensor:
        return (scale * torch.randn(shape, generator=generator, device="cpu")).to(device, dtype)

    trial = copy.copy(module)
    trial._parameters = {}
    for name, stack in stacked_weights(module).items():
        count, *shape = on_meta(stack).shape
        one = torch.empty(shape, device="meta")
        # Overlapping windows give every expert weights of its own, in the memory of one.
        values = random(one.numel() + count * _STEP, scale=shape[-1] ** -0.5)
        trial._parameters[name] = values.as_strided((count, *shape), (_STEP, *one.stride()))
    hidden, tokens = trial.down_proj.shape[1 + module.is_transposed], max(_TOKENS, count)
    tolerance = max(1e-4, 3 * torch.finfo(dtype).eps)
    with torch.device(device), torch.inference_mode(False), torch.enable_grad():
        # Every expert gets a token, and the first gets all of them, which shows a capacity.
        ids = torch.stack([1 + torch.arange(tokens) % max(count - 1, 1), torch.zeros(tokens).long()], 1) % count
        for trial.training, scale in zip((True, False), _SCALES, strict=True):
            inputs = random(tokens, hidden, scale=scale), random(tokens, _CHOICES)
            inputs[0].requires_grad_(), inputs[1].requires_grad_()
            gradient, results = random(tokens, hidden), []
            for forward in (function, _plain_loop):
                output = forward(trial, inputs[0], ids, inputs[1])
                gradients = torch.autograd.grad(output, inputs, gradient, materialize_grads=True)
                results.append([each.float() for each in (output, *gradients)])
            for found, expected in zip(*results, strict=True):
                if not (found - expected).norm() <= tolerance * expected.norm():  # NaN fails too
                    return False
    return True


def _plain_loop(module: Any, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    def project(rows: Tensor, name: str, number: int) -> Tensor:
        weight = getattr(module, name)[number]
        bias = getattr(module, f"{name}_bias")[number] if module.has_bias else None
        return linear(rows, weight.T if module.is_transposed else weight, bias)

    up, down = matrix_names(module)
    activate = TRANSFORMERS.get("_apply_gate", module) if module.has_gate else module.act_fn
    total = torch.zeros_like(tokens)
    for number in range(len(module.down_proj)):
        token, choice = torch.where(ids == number)
        rows = project(activate(project(tokens[token], up, number)), down, number)
        if getattr(module, "has_post_expert_norm", False):
            rows = module._apply_post_expert_norm(rows, ids[token, choice])
        total = total.index_add(0, token, (rows * weights[token, choice, None]).to(total.dtype))
    return total
