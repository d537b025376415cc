"""Activation checkpointing, under which a forward pass runs again inside the backward pass.

- The reentrant kind builds a new graph. So its recomputation is an ordinary pass, and may route as it likes.
- The non-reentrant kind puts the recomputed tensors into the first pass's graph, so it must route as that pass did.
  A checkpoint keeps the plans that were made inside it, and its recomputation takes them back in the same order.
- The selective form of that kind saves some operators' results, and hands them back by their order. So its
  recomputation plans anew, with the same operators as the first pass. And a forward pass writes in place only into new
  memory, from `empty` or `zeros`.

Neither torch nor DeepSpeed says which checkpoint is running, so it is found on the call stack.
"""

import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import noop_context_fn

from ds_moe_npu.kernels.autograd.saved import check_backward
from ds_moe_npu.private import TORCH

ROUTING_CHANGED = (
    "the routing has changed between the forward pass and its recomputation under activation checkpointing. Something "
    "before the router is not repeatable, such as random numbers that are not restored, or a kernel whose rounding "
    "varies. Make it repeatable, or pass use_reentrant=True."
)
_TORCH, _DEEPSPEED = "torch.utils.checkpoint", "deepspeed.runtime.activation_checkpointing.checkpointing"
# The functions that run a checkpoint's first pass, and those that run its recomputation.
_FIRST_PASSES = {"checkpoint": _TORCH, "non_reentrant_checkpoint": _DEEPSPEED}
_RECOMPUTATIONS = {"unpack_hook": _TORCH, "checkpoint_unpack": _DEEPSPEED}
_HOMES = _FIRST_PASSES | _RECOMPUTATIONS
_PLANS = "_moe_npu_plans"
_REMEMBERED = 4096  # passes of one layer, far more than ever wait for their backward pass
graph_task = TORCH.get("_current_graph_task_id")  # the number of the backward pass that is running, or -1


class Checkpoint(NamedTuple):
    """The innermost non-reentrant checkpoint around a pass."""

    plans: list[Any]  # of the passes inside it
    earlier: Iterator[Any] | None = None  # in a recomputation: those that have not been taken back yet
    may_reuse: bool = False  # in a first pass: whether the recomputation may skip operators


def is_recomputation() -> bool:
    """Whether this forward pass runs inside a backward pass, as under every kind of activation checkpointing."""
    return graph_task() != -1


def find_checkpoint() -> Checkpoint | None:
    """Where the pass cannot be told, as under a library's own checkpointing, a recomputation finds no plans."""
    frame: FrameType | None = sys._getframe() if torch.is_grad_enabled() else None
    while frame and not (
        frame.f_code.co_name in _HOMES and frame.f_globals["__name__"] == _HOMES[frame.f_code.co_name]
    ):
        frame = frame.f_back
    if frame is None:
        return None
    # Both passes can reach one object that lives as long as the checkpoint: torch's `frame`, or DeepSpeed's `storage`.
    variables = frame.f_locals
    generator_frame = getattr(variables.get("gen"), "gi_frame", None)
    owner = generator_frame.f_locals.get("new_frame") if generator_frame else variables.get("frame")
    owner = variables.get("storage") if owner is None else owner
    plans = [] if owner is None else vars(owner).setdefault(_PLANS, [])
    if frame.f_code.co_name in _RECOMPUTATIONS:
        # Kept among the frame's variables, the iterator lasts for just this recomputation.
        return Checkpoint(plans, variables.setdefault(_PLANS, iter(plans)))
    is_plain = variables.get("context_fn", noop_context_fn) is noop_context_fn
    return Checkpoint(plans, may_reuse=owner is not None and is_plain)


def reuses_plans() -> bool:
    """Whether this is a recomputation that sends no count messages."""
    checkpoint = find_checkpoint()
    return bool(checkpoint and checkpoint.earlier and any(plan.reusable for _, plan in checkpoint.plans))


def end_here_unless(reusable: bool, ctx: Any) -> None:
    """For a schedule's last node. A recomputation that plans anew must not end while rows are travelling.

    torch ends one when the last tensor has been saved, so the node saves an empty one.
    """
    if not reusable:
        ctx.save_for_backward(torch.empty(0))


def start_here_unless(reusable: bool, ctx: Any) -> None:
    """For that node's backward. Loading the empty tensor starts such a recomputation before any gradient travels."""
    check_backward()
    if not reusable:
        _ = ctx.saved_tensors


class CountHistory:
    """Digests of the counts of one layer's latest passes, for recomputations that plan anew."""

    def __init__(self) -> None:
        self._digests: deque[int] = deque(maxlen=_REMEMBERED)

    def add(self, digest: bytes, recomputing: bool, label: str) -> None:
        """Raise if no first pass had a recomputation's counts. All ranks of a group have the same digests."""
        if not recomputing:
            self._digests.appendleft(hash(digest))
        elif self._digests and hash(digest) not in self._digests:
            raise RuntimeError(f"{label}: {ROUTING_CHANGED}")
