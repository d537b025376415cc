"""Refusing to let an `NPUMoE` load another rank's experts.

Every rank's `state_dict()` has the same keys. So each expert tensor in it carries, as an attribute, the global number
of the rank's first expert. `torch.save` keeps that. The engine's expert files hold clones, which do not have it.
"""

from typing import Any

from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from ds_moe_npu.dispatch import ExpertPlacement
from ds_moe_npu.engine import savers
from ds_moe_npu.engine.torch_wrappers import Guard

_MARK = "ds_moe_npu_first_expert"


def watch(layer: MoE) -> None:
    """Mark the layer's state dicts and check those that it loads, from now on."""
    savers.guard()
    experts = layer.deepspeed_moe.experts
    if "_first_held" not in vars(experts):
        # The first global numbers of the experts whose weights are here, and of those that should be. None: unknown.
        experts._first_held = experts._first_own = None
        experts.register_state_dict_post_hook(_mark)
        experts.register_load_state_dict_pre_hook(_read_marks)
        experts._guard = Guard() if layer.ep_size > 1 else None


def settle(layer: MoE, ep_rank: int) -> None:
    """Say that the layer's groups exist, so that it is known which experts are this rank's."""
    watch(layer)
    experts = layer.deepspeed_moe.experts
    experts._placement = ExpertPlacement(layer.num_experts, layer.ep_size)
    experts._first_own = experts._placement.held_by(ep_rank).start
    _hold(experts, experts._first_held)


def _mark(experts: Any, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    savers.guard()  # for a library that has been imported since
    if experts._first_held is None:
        return
    for name in _own_keys(experts, prefix):
        if type(state.get(name)) is Tensor:
            setattr(state[name], _MARK, experts._first_held)


def _read_marks(experts: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    marks = {getattr(state[name], _MARK, None) for name in _own_keys(experts, prefix) if name in state}
    surplus = f"{prefix}deepspeed_experts.{len(experts.deepspeed_experts)}."
    if any(name.startswith(surplus) for name in state):
        marks = {max(filter(None, marks), default=0)}  # an export, say: its first experts would go to every rank
    if marks:
        _hold(experts, marks.pop() if len(marks) == 1 else None)


def _hold(experts: Any, held: int | None) -> None:
    """Note the first global number of the experts whose weights are here, unless they are another rank's."""
    own = experts._first_own
    if own is not None and held not in (None, own):
        rank_of, last = experts._placement.rank_of, experts._placement.per_rank - 1
        raise ValueError(
            f"Expert-parallel rank {rank_of(own)} should hold experts {own} to {own + last}, but was given those of "
            f"expert-parallel rank {rank_of(held)} (experts {held} to {held + last}). A rank's state_dict() has its "
            "own experts only. Use engine.save_checkpoint and engine.load_checkpoint, or one state dict per rank."
        )
    experts._first_held = held if own is None else own


def _own_keys(experts: nn.Module, prefix: str) -> list[str]:
    return [prefix + name for name, _ in experts.named_parameters()]
