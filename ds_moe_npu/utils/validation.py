"""Checks of arguments that the layer and the public operators share."""

import itertools
import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ds_moe_npu.utils.private import TORCH

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_RECORD_AROUND = "Call the MoE layers eagerly on real tensors, and record only the modules around them"
_is_transforming = TORCH.get("_are_functorch_transforms_active")
_has_dispatch_mode = TORCH.get("is_in_torch_dispatch_mode")


def check_eager(*inputs: object, parameters: Iterable[Tensor] = ()) -> None:
    """Refuse the tools that record or transform operators, on every back end.

    They see neither the extensions nor the counts that the host reads, so they would give wrong values in silence.
    """
    if torch.compiler.is_dynamo_compiling():  # it leaves to Python whatever it cannot see into
        return
    if torch.jit.is_tracing():
        tool, cure = "torch.jit.trace", _RECORD_AROUND
    elif _is_transforming():
        tool, cure = "torch.func", "Use backward() or torch.autograd.grad, and a loop in place of vmap"
    elif _has_dispatch_mode() and _is_recording():
        tool, cure = "torch.export, make_fx or FakeTensorMode", _RECORD_AROUND
    elif TORCH.get("_current_level") >= 0 and any(map(_has_tangent, itertools.chain(inputs, parameters))):
        tool, cure = "forward-mode AD", "Use backward() or torch.autograd.grad"
    else:
        return
    raise NotImplementedError(f"ds_moe_npu cannot run under {tool}, which does not see all that it computes. {cure}.")


def _is_recording() -> bool:
    fake = TORCH.get("_get_dispatch_mode")(TORCH.get("_TorchDispatchModeKey").FAKE)
    return fake is not None or TORCH.get("get_proxy_mode")() is not None


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def in_memory(tensor: Tensor) -> Tensor:
    """The tensor as an extension may read it by its address.

    A wrapper that only defers its values, such as the result of a functional collective, gives them to a copy.
    """
    if _is_indirect(tensor) and _is_indirect(tensor := tensor.clone()):
        raise ValueError(
            f"A {type(tensor).__name__} has no data of its own. Pass a plain tensor, for instance from to_local() or "
            "dequantize()."
        )
    try:
        has_data = tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        has_data = False
    if not has_data and tensor.numel():
        raise ValueError(f"A tensor of shape {list(tensor.shape)} has no data. Pass a dense one that is not freed.")
    return tensor


def _is_indirect(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.is_neg()


def compute_dtype(tokens: Tensor, weight: Tensor | None = None) -> torch.dtype:
    """The dtype in which a linear layer with this weight would compute, autocast included."""
    if tokens.dtype not in FLOATS:
        raise TypeError(f"The input is {tokens.dtype}, but it should be float32, bfloat16 or float16.")
    if weight is not None and weight.device != tokens.device:
        raise ValueError(f"The input is on {tokens.device}, but the weights are on {weight.device}.")
    if torch.is_autocast_enabled(tokens.device.type) and tokens.dtype != torch.float64:
        return torch.get_autocast_dtype(tokens.device.type)
    if weight is not None and weight.dtype != tokens.dtype:
        raise TypeError(f"The input is {tokens.dtype}, but the weights are {weight.dtype}. Cast one, or use autocast.")
    return tokens.dtype


def read_counts(name: str, counts: Tensor | Sequence[int], length: int) -> list[int]:
    """`length` integers, none negative, as a list. Reading a tensor waits for its device."""
    try:
        values = [operator.index(count) for count in (counts.tolist() if isinstance(counts, Tensor) else counts)]
    except TypeError:
        raise TypeError(f"{name} should be a flat list or tensor of integers.") from None
    if len(values) != length:
        raise ValueError(f"{name} has {len(values)} entries, but it should have {length}.")
    if any(value < 0 for value in values):
        raise ValueError(f"{name} has a negative entry, {min(values)}.")
    return values


def check_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """A number in `shape` must match, and a letter stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} should be a tensor, not {type(tensor).__name__}.")
    fits = tensor.dim() == len(shape)
    for size, wanted in zip(tensor.shape, shape, strict=False):
        fits = fits and (size == wanted or isinstance(wanted, str))
    if not fits:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but it should be [{', '.join(map(str, shape))}].")


def check_routes(tokens: Tensor, ids: Tensor, weights: Tensor, hidden: int | str) -> None:
    """The arguments of transformers' experts interface: [T, H], and ids and weights [T, K]."""
    shape: Sequence[int] = getattr(ids, "shape", ())
    fits = len(shape) == 2 and isinstance(tokens, Tensor) and isinstance(ids, Tensor) and isinstance(weights, Tensor)
    if not (fits and tokens.shape == (shape[0], hidden) and weights.shape == shape):  # find out what to say
        check_shape("hidden_states", tokens, "T", hidden)
        check_shape("top_k_index", ids, tokens.shape[0], "K")
        check_shape("top_k_weights", weights, *shape)
    check_indices("top_k_index", ids, tokens)
    if shape[1] == 0:
        raise ValueError("Each token needs at least one choice.")


def check_indices(name: str, tensor: Tensor, beside: Tensor) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {tensor.dtype}, but it should be int32 or int64.")
    if tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}, but the tokens are on {beside.device}.")
