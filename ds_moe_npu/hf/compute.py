"""The one adapter from transformers' experts interface to our kernels.

A *form* is a module with that interface. Its flags, its activation and its gating say what the experts compute; the
weights are passed beside it, so they may be its own or one rank's share of them.
"""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.integrations import moe

from ds_moe_npu.dispatch import Dispatcher, LocalExperts
from ds_moe_npu.experts.recognise import as_clamped_swiglu, has_hooks, name_activation
from ds_moe_npu.experts.snapshot import HOOKS
from ds_moe_npu.experts.stacked import stacked_experts
from ds_moe_npu.kernels.indices import expert_of_row
from ds_moe_npu.kernels.mlp import MLP, Activation, ClampedSwiGLU, LoRA, Projection
from ds_moe_npu.utils.log import inform_once
from ds_moe_npu.utils.private import TRANSFORMERS

IMPLEMENTATION = "ds_moe_npu"
_unhooked: "weakref.WeakKeyDictionary[nn.Module, nn.Module]" = weakref.WeakKeyDictionary()
# These tools' own grouped matmuls for Ascend. We have read them, and they run nowhere else.
_KNOWN = {("swift", "npu_packed_moe_experts_forward"), ("llamafactory", "npu_moe_experts_v5_forward")}
_TOKENS, _CHOICES = 64, 2
_STEP = 64  # elements from one expert's trial weights to the next's
_SCALES = (1, 64)  # the larger shows a clamp


class LowRank(NamedTuple):
    """Adds `scale * left @ right` to the weights called `name`, in the layout in which they are stored."""

    name: str
    left: Tensor  # [e, rows, r]
    right: Tensor  # [e, r, columns]
    scale: float


class Share(NamedTuple):
    """The experts on this rank."""

    form: Any
    weights: Mapping[str, Tensor]
    first: int = 0  # the global number of the first of them
    updates: Sequence[LowRank] = ()


def matrix_names(form: Any) -> tuple[str, str]:
    return "gate_up_proj" if form.has_gate else "up_proj", "down_proj"


def weight_names(form: Any) -> list[str]:
    """In the order of `MLP.stacks()`."""
    up, down = matrix_names(form)
    return [up, f"{up}_bias", down, f"{down}_bias"] if form.has_bias else [up, down]


@torch.compiler.disable
def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What `experts_implementation="ds_moe_npu"` runs: the module's own stacked weights, all on this rank."""
    weights = {name: getattr(module, name) for name in weight_names(module)}
    experts = weights["down_proj"].shape[0]
    if vars(module).get("_is_expert_parallel"):
        # transformers' own expert parallelism marks other ranks' choices with an id past the end.
        top_k_index = torch.where(top_k_index < experts, top_k_index, -1)
    dispatcher = _dispatcher_for(type(module).__name__, experts)
    return run(module, dispatcher, Share(module, weights), hidden_states, top_k_index, top_k_weights)


@functools.cache
def _dispatcher_for(class_name: str, _experts: int) -> Dispatcher:
    """Unconverted experts hold none. Alike ones share this, and nobody reads its statistics."""
    return Dispatcher.over(None, class_name)


def run(
    module: nn.Module, dispatcher: Dispatcher, share: Share, tokens: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Each token's weighted sum of its experts' outputs: `tokens` [T, H], global `ids` [T, K], `weights` [T, K]."""
    with dispatcher.errors_shared(share.weights["down_proj"].device):
        experts = _local_experts(share)
        if dispatcher.decoder_group is not None and getattr(module.config, "zero_expert_num", None):
            # A zero-computation expert comes as any real one with weight 0, and the buffer takes no expert twice.
            ids = ids.masked_fill(weights == 0, -1)
    output = dispatcher(tokens, ids, weights, experts, training=module.training)
    if module.training and (balancer := vars(module).get("balancer")) is not None:
        balancer.note_choices(ids)
    return output if output.dtype == tokens.dtype else output.to(tokens.dtype)


def explain(dispatcher: Dispatcher, share: Share) -> str:
    outlines = {name: outline(stack) for name, stack in share.weights.items()}
    return dispatcher.explain(_local_experts(share._replace(weights=outlines)), share.weights["down_proj"])


def outline(weight: Tensor) -> Tensor:
    """The weight on the meta device. Between its uses, ZeRO-3 leaves a weight with no shape of its own."""
    return torch.empty(getattr(weight, "ds_shape", weight.shape), dtype=weight.dtype, device="meta")


def _local_experts(share: Share) -> LocalExperts:
    form, (up, down) = share.form, matrix_names(share.form)
    mlp = MLP((_projection(share, up),), _projection(share, down), _activation(form))
    has_norm = getattr(form, "has_post_expert_norm", False)
    # An activation that is known has no parameters, hooks or dropout.
    if isinstance(mlp.activation.function, str | ClampedSwiGLU) and form._modules.keys() <= {"act_fn"} and not has_norm:
        return stacked_experts(mlp)
    others = [parameter for child in form.children() for parameter in child.parameters()]

    def norm(rows: Tensor, tokens_per_expert: Sequence[int]) -> Tensor:
        return form._apply_post_expert_norm(rows, share.first + expert_of_row(tokens_per_expert, rows.device))

    if has_norm:
        return stacked_experts(mlp, "a norm follows each expert", "The fast path has no such step", others, norm)
    # The fast path computes the activation again in backward, and gives no gradient to anything in it.
    causes = {
        "has parameters": others,
        "has dropout": any(isinstance(module, nn.Dropout) and module.p > 0 for module in form.modules()),
        "has a hook": callable(mlp.activation.function) and any(has_hooks(child) for child in form.children()),
    }
    cause = next((f"the activation {words}" for words, applies in causes.items() if applies), "")
    return stacked_experts(mlp, cause, others=others)


def _projection(share: Share, name: str) -> Projection:
    transposed, loras = share.form.is_transposed, []
    for update in share.updates:
        if update.name == name:
            a, b = (update.left.mT, update.right.mT) if transposed else (update.right, update.left)
            loras.append(LoRA(a.contiguous(), b.contiguous(), update.scale))
    weight = share.weights[name].mT if transposed else share.weights[name]
    return Projection(weight, share.weights.get(f"{name}_bias"), tuple(loras))


def _activation(form: Any) -> Activation:
    if form.has_gate:
        gate = TRANSFORMERS.get("_apply_gate", form)
        if getattr(gate, "__func__", None) is not TRANSFORMERS.get("_default_apply_gate"):
            return Activation(as_clamped_swiglu(form, gate) or gate)
    act_fn = form.act_fn
    under_zero3 = hasattr(form._parameters.get("down_proj"), "ds_id")
    name = _name_under_zero3(act_fn) if under_zero3 else name_activation(act_fn)
    return Activation(name or act_fn, gated=form.has_gate)


def _name_under_zero3(function: Any) -> str | None:
    """ZeRO-3 puts hooks on the modules, which the probe would refuse."""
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


def objection(module: Any) -> str | None:
    """Why these experts' `forward` cannot be replaced, if so. Their weights are not read, so they may be on meta."""
    if not has_own_forward(module):
        return None
    reason = "their forward is not that of transformers' experts interface"
    if not inspect.ismethod(forward := module.forward) or forward.__self__ is not module:
        return f"{reason}, nor a method of theirs"
    function = forward.__func__
    home, name = str(function.__module__), getattr(function, "__name__", "forward")
    if (home.partition(".")[0], name) not in _KNOWN:
        try:
            if not _agrees(module, function):
                return f"{reason}, and {home}.{name} computes something else"
        except Exception as error:
            return f"{reason}, and a trial of {home}.{name} raised {error!r}"
    inform_once(f"our kernels take the place of {home}.{name}, which computes the same")
    return None


def _agrees(module: Any, function: Callable[..., Tensor]) -> bool:
    """In results and in the gradients of the inputs, to the dtype's rounding, in training and in evaluation."""
    device, dtype = torch.device(get_accelerator().current_device_name()), module.down_proj.dtype
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, scale: float = 1) -> Tensor:
        return (scale * torch.randn(shape, generator=generator, device="cpu")).to(device, dtype)

    trial = copy.copy(module)
    trial._parameters = {}
    for name in weight_names(module):
        stack = getattr(module, name)
        count, *shape = getattr(stack, "ds_shape", stack.shape)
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
            for forward in (function, _plain):
                output = forward(trial, inputs[0], ids, inputs[1])
                gradients = torch.autograd.grad(output, inputs, gradient, materialize_grads=True)
                results.append([each.float() for each in (output, *gradients)])
            if not all((found - due).norm() <= tolerance * due.norm() for found, due in zip(*results, strict=True)):
                return False
    return True


def _plain(form: Any, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    def project(rows: Tensor, name: str, number: int) -> Tensor:
        weight, bias = getattr(form, name)[number], getattr(form, f"{name}_bias")[number] if form.has_bias else None
        return linear(rows, weight.T if form.is_transposed else weight, bias)

    up, down = matrix_names(form)
    activate = TRANSFORMERS.get("_apply_gate", form) if form.has_gate else form.act_fn
    total = torch.zeros_like(tokens)
    for number in range(len(form.down_proj)):
        token, choice = torch.where(ids == number)
        rows = project(activate(project(tokens[token], up, number)), down, number)
        if getattr(form, "has_post_expert_norm", False):
            rows = form._apply_post_expert_norm(rows, ids[token, choice])
        total = total.index_add(0, token, (rows * weights[token, choice, None]).to(total.dtype))
    return total
