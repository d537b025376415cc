"""Activation checkpointing, under which a forward pass runs again inside the backward pass.

- The reentrant kind builds a new graph. So its recomputation is an ordinary pass, and may route as it likes.
- The non-reentrant kind puts the recomputed tensors into the first pass's graph, so it must route as that pass did.
  A checkpoint keeps the plans that were made inside it, and its recomputation takes them back in the same order.
- The selective form of that kind saves some operators' results, and hands them back by their order. So its
  recomputation plans anew, with the same operators as the first pass. And a forward pass writes in place only into new
  memory, from `empty` or `zeros`.

Neither torch nor DeepSpeed says which checkpoint is running, so it is found on the call stack.
"""

import enum
import sys
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import noop_context_fn

from ds_moe_npu.utils.private import TORCH

_TORCH, _DEEPSPEED = "torch.utils.checkpoint", "deepspeed.runtime.activation_checkpointing.checkpointing"
# The functions that run a checkpoint's first pass, and those that run its recomputation, each with its module.
_FIRST_PASSES = {"checkpoint": _TORCH, "_checkpoint_impl": _TORCH, "non_reentrant_checkpoint": _DEEPSPEED}
_RECOMPUTATIONS = {"unpack_hook": _TORCH, "checkpoint_unpack": _DEEPSPEED}
_MODULE_OF = _FIRST_PASSES | _RECOMPUTATIONS
_PLANS, _NOTES = "_moe_npu_plans", "_moe_npu_notes"
MAX_REMEMBERED = 4096  # far more passes than ever wait for their backward pass
graph_task = TORCH.get("_current_graph_task_id")  # the number of the backward pass that is running, or -1


class Reuse(enum.IntEnum):
    """What a recomputation will reuse of its first pass. A group goes by the least among its ranks."""

    NOTHING = 0
    IDS = 1  # only the expert ids, to check that it routes the same way
    PLAN = 2  # the whole plan, so that it sends no counts


class Checkpoint(NamedTuple):
    """The innermost non-reentrant checkpoint around a pass."""

    plans: list[Any]  # of the passes inside it
    remaining_plans: Iterator[Any] | None = None  # only in a recomputation: those that it has not taken back yet
    reuse: Reuse = Reuse.NOTHING  # only in a first pass
    state: Any = None  # torch's or DeepSpeed's


def is_recomputation() -> bool:
    """Whether this forward pass runs inside a backward pass, as under every kind of activation checkpointing."""
    return graph_task() != -1


def find_checkpoint() -> Checkpoint | None:
    """Find the checkpoint around this pass on the call stack.

    Under a library's own checkpointing only the recomputation may be found, and it then has no plans.
    """
    frame: FrameType | None = sys._getframe() if torch.is_grad_enabled() else None
    while frame and not (
        (name := frame.f_code.co_name) in _MODULE_OF and frame.f_globals.get("__name__") == _MODULE_OF[name]
    ):
        frame = frame.f_back
    if frame is None:
        return None
    state = _state_among(variables := frame.f_locals)
    plans = [] if state is None else vars(state).setdefault(_PLANS, [])
    if frame.f_code.co_name in _RECOMPUTATIONS:
        # Kept among the frame's variables, the iterator lasts for just this recomputation.
        return Checkpoint(plans, variables.setdefault(_PLANS, iter(plans)))
    is_selective = variables.get("context_fn", noop_context_fn) is not noop_context_fn
    return None if state is None else Checkpoint(plans, None, Reuse.IDS if is_selective else Reuse.PLAN, state)


def enclosing_checkpoints() -> list[dict[Any, Any]]:
    """For each checkpoint around this pass, from the innermost outwards, a dict that its recomputation gets too.

    Any autograd function that is running counts, since that is what a reentrant checkpoint is.
    """
    states = []
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_name in _MODULE_OF and frame.f_globals.get("__name__") == _MODULE_OF[code.co_name]:
            states.append(_state_among(frame.f_locals))
        elif code.co_varnames[:1] == ("ctx",) and hasattr(type(ctx := frame.f_locals.get("ctx")), "next_functions"):
            states.append(ctx)
        frame = frame.f_back
    return [vars(state).setdefault(_NOTES, {}) for state in states if state is not None]


def _state_among(variables: dict[str, Any]) -> Any:
    """The object that both passes of a non-reentrant checkpoint reach: torch's `frame`, or DeepSpeed's `storage`."""
    generator_frame = getattr(variables.get("gen"), "gi_frame", None)
    state = generator_frame.f_locals.get("new_frame") if generator_frame else variables.get("frame")
    return variables.get("storage") if state is None else state


def has_saved_tensors_hooks() -> bool:
    """Whether hooks for saved tensors are active, by which all non-reentrant checkpointing works."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def reuses_plans() -> bool:
    """Whether this is a recomputation that sends no counts."""
    checkpoint = find_checkpoint()
    if checkpoint is None or checkpoint.remaining_plans is None:
        return False
    return any(plan.reuse == Reuse.PLAN for plan in checkpoint.plans)


def routing_changed(where: str) -> RuntimeError:
    return RuntimeError(
        f"{where}: the routing has changed between the forward pass and its recomputation under activation "
        "checkpointing. Something before the router is not repeatable, such as random numbers that are not "
        "restored, or a kernel whose rounding varies. Make it repeatable, or pass use_reentrant=True."
    )


class CountHistory:
    """Digests of the counts of one layer's latest passes, for recomputations that plan anew."""

    def __init__(self) -> None:
        self._digests: deque[int] = deque(maxlen=MAX_REMEMBERED)

    def add(self, digest: bytes, recomputing: bool, label: str) -> None:
        """Raise if no first pass had a recomputation's counts. All ranks of a group have the same digests."""
        if not recomputing:
            self._digests.appendleft(hash(digest))
        elif self._digests and hash(digest) not in self._digests:
            raise routing_changed(label)
