"""The parameter groups that the same script would build at another `ep_size`."""

import inspect
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split_for_optimizer

from ds_moe_npu.checkpoint.format import ExpertKey
from ds_moe_npu.checkpoint.model import SavedModel
from ds_moe_npu.checkpoint.optimizer import SavedGroup
from ds_moe_npu.checkpoint.restack import Restacked
from ds_moe_npu.dispatch import ExpertPlacement
from ds_moe_npu.utils.log import logger

DEFAULT_LIMIT = inspect.signature(split_for_optimizer).parameters["max_group_size"].default
_Uncut = tuple[int, dict[str, Any], list[str]]  # the index of a saved group, its options, and names


def groups_at(
    model: SavedModel, groups: list[SavedGroup], ep_size: int, restacked: Restacked
) -> list[tuple[int, SavedGroup]]:
    """The new groups, each with the index of an old one that has its options."""
    if len({group.ep_size for group in groups if group.options.get("moe")}) > 1:
        raise ValueError(f"{model.folder} has layers of different ep_size, which reshard does not support.")
    for name in (name for group in groups for name in group.names[0]):
        if ExpertKey.parse(name) and name not in model.shapes:
            raise ValueError(
                f"The optimizer in {model.folder} holds {name}, but the checkpoint has neither that weight nor its "
                "shape. Load it and save it again with this release, which records the shape."
            )
    runs, low, high = _undo_cuts(model, groups)
    uncut = []
    for run in runs:
        first = groups[run[0]]
        joined = [[name for index in run for name in groups[index].names[rank]] for rank in range(first.ep_size)]
        check_uniform(model, joined)
        uncut.append((run[0], first.options, restacked.names(spread(model, joined[0], ep_size))))
    result: list[tuple[int, SavedGroup]] = []
    is_certain = True
    for origin, options, names in _move_factors(uncut, restacked):
        if not options.get("moe"):
            result.append((origin, SavedGroup(options, [names])))
            continue
        pieces = _cut(restacked.model, names, low)
        is_certain &= pieces == _cut(restacked.model, names, high)
        result += [(origin, SavedGroup(options | {"name": f"ep_size_{ep_size}"}, [cut] * ep_size)) for cut in pieces]
    if not is_certain:
        logger.info(
            "The experts' groups were cut at a max_group_size of %d to %d. Resume with max_group_size=%d.",
            low,
            high,
            low,
        )
    return result


def _move_factors(groups: list[_Uncut], restacked: Restacked) -> list[_Uncut]:
    """Format 1 has LoRA's factors for the experts in dense groups. They move to the expert group with equal options."""
    if not restacked.factors:
        return groups
    order = {name: index for index, name in enumerate(restacked.model.stacks)}
    dense, sparse = [], []
    waiting = [group for group in groups if group[1].get("moe")]
    for origin, options, names in (group for group in groups if not group[1].get("moe")):
        dense.append((origin, options, [name for name in names if name not in restacked.factors]))
        moved = [name for name in names if name in restacked.factors]
        if sibling := next(
            (each for each in waiting if each[1] == options | {"name": each[1]["name"], "moe": True}), None
        ):
            waiting.remove(sibling)
            moved = sorted([*sibling[2], *moved], key=lambda name: order.get(name, -1))
        sparse.append((origin, options | {"moe": True}, moved))
    return [group for group in (*dense, *sparse, *waiting) if group[2]]


def spread(model: SavedModel, names: Sequence[str], ep_size: int) -> list[str]:
    """One rank's `names`, with as many experts in each layer as a rank has at `ep_size`."""
    result: list[str] = []
    for layer, run in itertools.groupby(names, key=lambda name: (ExpertKey.parse(name) or (None,))[0]):
        if layer is None:
            result += run
            continue
        weights = [key.weight for key in map(ExpertKey.parse, run) if key and key.number == 0]
        numbers = range(ExpertPlacement(model.num_experts[layer], ep_size).per_rank)
        result += [str(ExpertKey(layer, number, weight)) for number in numbers for weight in weights]
    return result


def check_uniform(model: SavedModel, by_rank: list[list[str]]) -> None:
    """Raise unless all experts are grouped as expert 0 is, which is the pattern for the ranks of the new job."""
    expected = spread(model, by_rank[0], len(by_rank))
    for names in by_rank:
        for actual, wanted in itertools.zip_longest(names, expected):
            if actual != wanted:
                raise ValueError(
                    "reshard does not support experts of one layer that are frozen, grouped or ordered differently, "
                    f"as at {wanted or actual}. Use export."
                )


def _undo_cuts(model: SavedModel, groups: list[SavedGroup]) -> tuple[list[list[int]], int, int]:
    """The runs of groups that were one before DeepSpeed cut them, and the bounds of the size that it cut them at."""
    position = {name: index for index, name in enumerate(model.shapes)}

    def continues(before: SavedGroup, after: SavedGroup) -> bool:
        if not (after.options.get("moe") and after.options == before.options and before.names[0] and after.names[0]):
            return False
        return position[before.names[0][-1]] < position[after.names[0][0]]

    def size(names: Sequence[str]) -> int:
        return sum(math.prod(model.shapes[name]) for name in names)

    # The limit that two neighbours must have exceeded, if DeepSpeed cut them apart.
    joints = {
        index: size([*before.names[0], after.names[0][0]])
        for index, (before, after) in enumerate(itertools.pairwise(groups), start=1)
        if continues(before, after)
    }
    expert_groups = [group for group in groups if group.options.get("moe")]
    low = max((size(group.names[0]) for group in expert_groups if len(group.names[0]) > 1), default=1)
    high = min(joints.values(), default=sys.maxsize) - 1
    if low > DEFAULT_LIMIT:
        if not joints or low > high:
            low = high = sys.maxsize  # as with max_group_size=None
    # Each group that a script passes yields a dense one and an expert one. Only more than that shows a smaller limit.
    elif 2 * len(expert_groups) <= len(groups) or not low <= high < DEFAULT_LIMIT:
        low = high = DEFAULT_LIMIT
    runs: list[list[int]] = []
    for index in range(len(groups)):
        if joints.get(index, 0) > low:
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs, low, high


def _cut(model: SavedModel, names: list[str], limit: int) -> list[list[str]]:
    """Split a group as DeepSpeed does at this `max_group_size`."""
    metas = [torch.empty(model.shapes[name], device="meta") for name in names]
    for meta in metas:
        vars(meta).update(allreduce=False, group_name="experts")
    pending = iter(names)
    groups = split_for_optimizer({"name": "all", "params": metas}, limit)
    return [[next(pending) for _ in group["params"]] for group in groups if group["params"]] or [[]]
