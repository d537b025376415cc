"""Where the ranks run in lockstep: in `generate`, and in any pass of a model with experts that only images reach.

transformers' `synced_gpus` is not enough. Trainers turn it off, it takes each step for one pass of one model, and it
goes on with the finished sequences, which lengthens their cache and fails without one.

Importing this module wraps `generate` and `generate_batch` in their class, since tools call them there. The calls of
other models pass through.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from ds_moe_npu.engine.zero3 import is_partitioned
from ds_moe_npu.hf.block import blocks
from ds_moe_npu.hf.lockstep import Lockstep, has_media_experts
from ds_moe_npu.utils.patching import replaced
from ds_moe_npu.utils.private import TORCH

_stock_generate: Any = GenerationMixin.generate
_stock_generate_batch: Any = GenerationMixin.generate_batch
_PARAMETERS = list(inspect.signature(_stock_generate).parameters)[1:]
_SYNCED = _PARAMETERS.index("synced_gpus")
_active: list[Lockstep] = []  # at most one


def sync_forward_passes(model: Any) -> None:
    """Make each call of the model join a running lockstep. If only images reach some experts, a call starts one."""
    starts_lockstep = model.base_model is model and has_media_experts(model)
    TORCH.set("_call_impl", model, functools.partial(_call, model, starts_lockstep))
    if own := vars(model).get("generate"):  # A tool has set it, and may call the method as it was before our import.
        model.generate = functools.update_wrapper(functools.partial(_generate, own, model), own)


@functools.wraps(_stock_generate)
def _generate_of_class(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _generate(functools.partial(_stock_generate, self), self, *args, **kwargs)


@functools.wraps(_stock_generate_batch)
def _generate_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
    with _in_lockstep([self], synced=None):
        return _stock_generate_batch(self, *args, **kwargs)


def _generate(stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `stock`, with the ranks in lockstep in place of `synced_gpus`."""
    args, kwargs = args[:_SYNCED], kwargs | dict(zip(_PARAMETERS[_SYNCED:], args[_SYNCED:], strict=False))
    models = [each for each in (model, kwargs.get("assistant_model")) if isinstance(each, nn.Module)]
    with _in_lockstep(models, kwargs.get("synced_gpus")):
        return stock(*args, **(kwargs | {"synced_gpus": False} if _active else kwargs))


@contextlib.contextmanager
def _in_lockstep(models: list[nn.Module], synced: bool | None) -> Iterator[None]:
    """Inside, the ranks are in lockstep, if these models need that. Within an assistant's call they already are."""
    layers = (block for model in models for block in blocks(model).values())
    with contextlib.ExitStack() as stack:
        if not _active and any(each.ep_size > 1 or (is_partitioned(each) and synced is not False) for each in layers):
            modules = _callable_parts(models)
            for module in modules:
                if "_call_impl" not in vars(module):
                    stack.enter_context(replaced(module, "_call_impl", functools.partial(_call, module, False)))
            stack.enter_context(torch.no_grad())
            stack.enter_context(_activated(Lockstep(modules, "generate", whole_job=bool(synced))))
        yield


def _callable_parts(models: list[nn.Module]) -> list[nn.Module]:
    """The models, and the towers, encoders and embeddings that `generate` may call, if they need other ranks."""
    inner = (each for model in models for each in model.modules() if isinstance(each, PreTrainedModel))
    parts = dict.fromkeys(part for model in inner for part in (model, *model.children()))
    return [part for part in parts if blocks(part) or is_partitioned(part)]


@contextlib.contextmanager
def _activated(lockstep: Lockstep) -> Iterator[None]:
    _active.append(lockstep)
    try:
        with lockstep.session():
            yield
    finally:
        _active.clear()


def _call(module: Any, starts_lockstep: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Call the module, once the ranks have chosen it. This encloses its hooks, since ZeRO-3's are collectives."""
    stock = TORCH.get("_call_impl", type(module))
    must_agree = not _active[0].is_in_pass if _active else starts_lockstep
    if not must_agree:
        return stock(module, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        lockstep = _enter_pass(stack, module, args, kwargs)
        output = stock(module, *args, **kwargs)
    if not lockstep.dummy_outputs:
        return output
    # The dummy passes get a gradient of zero, so that all ranks run the same backward passes.
    zero = sum(each[:0].sum() for each in lockstep.dummy_outputs)
    return TORCH.get("tree_map_only")(Tensor, lambda each: each + zero if each.requires_grad else each, output)


@torch.compiler.disable
def _enter_pass(stack: contextlib.ExitStack, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Lockstep:
    if not _active:
        # ZeRO reduces gradients in the order of their arrival, so in training all ranks must run the same passes.
        whole_job = module.training and torch.is_grad_enabled()
        stack.enter_context(_activated(Lockstep([module], type(module).__name__, whole_job=whole_job)))
    stack.enter_context(_active[0].own_pass(module, args, kwargs))
    return _active[0]


GenerationMixin.generate = _generate_of_class  # type: ignore[method-assign]
GenerationMixin.generate_batch = _generate_batch  # type: ignore[method-assign]
