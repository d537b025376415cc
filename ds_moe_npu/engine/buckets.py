"""Keeping the gradients of experts that have no replica out of the buckets of ZeRO 1 and 2.

ZeRO would copy each of them into a bucket, all-reduce that with no other rank, and copy each out again. Rounding aside,
all that this does to their values is a division.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from ds_moe_npu.utils.patching import replaced
from ds_moe_npu.utils.private import DEEPSPEED

_HOOK_ALL = "create_gradient_handling_hooks"


def bypass(optimizer: Any) -> None:
    """Make ZeRO leave such gradients on their Parameters, where it looks for them at the end of the backward pass."""
    if skipped := _unreplicated_groups(optimizer):
        for name, wrapper in _WRAPPERS.items():
            setattr(optimizer, name, partial(wrapper, optimizer, skipped, DEEPSPEED.get(name, optimizer)))
        if DEEPSPEED.offers(_HOOK_ALL):
            _unhook(optimizer, skipped)


def _unreplicated_groups(optimizer: Any) -> set[int]:
    # An untested release may do more to a gradient on its way.
    if DEEPSPEED.untested or type(optimizer) is not DeepSpeedZeroOptimizer or not optimizer.has_moe_layers:
        return set()
    # Here ZeRO's copy has a purpose: it moves the gradient to the host, or widens it.
    if optimizer.cpu_offload or optimizer.gradient_accumulation_dtype != optimizer.dtype:
        return set()
    groups = enumerate(zip(optimizer.is_moe_param_group, optimizer.partition_count, strict=True))
    return {group for group, (of_experts, replicas) in groups if of_experts and replicas == 1}


def _unhook(optimizer: Any, skipped: set[int]) -> None:
    """Have ZeRO make its hooks anew, without these weights. Each hooked weight costs it time in every pass."""
    hooks = DEEPSPEED.get("_grad_acc_hooks", optimizer)
    while hooks:
        hooks.pop().remove()
    with contextlib.ExitStack() as stack:
        for group in skipped:
            for weight in optimizer.bit16_groups[group]:
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(False)
        DEEPSPEED.get(_HOOK_ALL, optimizer)()


def _add_to_bucket(
    _optimizer: Any, skipped: set[int], add: Callable[[Tensor, int], None], weight: Tensor, group: int
) -> None:
    if group not in skipped:
        add(weight, group)


def _copy_from_bucket(optimizer: Any, skipped: set[int], copy: Callable[..., None], *args: Any) -> None:
    """Keep our groups out of the buffer that ZeRO allocates for its partition when it copies the first gradient."""
    if optimizer.grads_in_partition is not None:
        return copy(*args)
    others = [() if group in skipped else weights for group, weights in enumerate(optimizer.params_in_partition)]
    with replaced(optimizer, "params_in_partition", others):
        return copy(*args)


def _finish_backward(optimizer: Any, skipped: set[int], finish: Callable[[], None]) -> None:
    """Divide the skipped gradients as ZeRO's all-reduce would have, before ZeRO collects them."""
    ranks = dist.get_world_size(optimizer.dp_process_group) / optimizer.sequence_parallel_size
    divisor = ranks if getattr(optimizer, "gradient_average", True) else 1  # 0.19.4 and older always average
    for group in sorted(skipped):
        for weights in _batches([weight for weight in optimizer.params_in_partition[group] if weight.grad is not None]):
            _divide(optimizer, weights, divisor)
    if DEEPSPEED.offers(_HOOK_ALL):
        optimizer.setup_buckets()  # as the first hook does, if there is any
    finish()


@torch.no_grad()
def _divide(optimizer: Any, weights: Sequence[Any], divisor: float) -> None:
    """Divide the weights' gradients. The results get new memory, since autograd's gradients may overlap."""
    flat = optimizer.flatten([weight.grad for weight in weights]) / divisor
    for weight, gradient in zip(weights, optimizer.unflatten(flat, weights), strict=True):
        weight.grad = gradient.detach()  # a view would hold on to `flat` after `offload_states` has moved it


def chunk_numel(like: Tensor) -> int:
    """How many elements of gradients to work on in one go. On a CPU they should stay in the cache."""
    return 2**18 if like.is_cpu else 2**24


def _batches(weights: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Split the weights into batches, so that one batch's old gradients are freed before the next is divided."""
    start = size = 0
    for stop, weight in enumerate(weights):
        if (size := size + weight.numel()) > chunk_numel(weight) and stop > start:
            yield weights[start:stop]
            start, size = stop, weight.numel()
    if weights:
        yield weights[start:]


_WRAPPERS: dict[str, Callable[..., None]] = {
    "reduce_ready_partitions_and_remove_grads": _add_to_bucket,
    "copy_grads_in_partition": _copy_from_bucket,
    "independent_gradient_partition_epilogue": _finish_backward,
}
