"""Giving expert parameters the optimizer groups of their own that ZeRO needs."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from deepspeed.moe.utils import is_moe_param, split_params_into_different_moe_groups_for_optimizer

from ds_moe_npu.checkpoint.schedulers import follow_groups, unknown_list

Group = dict[str, Any]


def moe_groups(parameters: Iterable[Any]) -> list[Group]:
    """Parameters, or groups of them, as the groups that DeepSpeed itself would make."""
    items = list(parameters)
    groups = items if items and isinstance(items[0], dict) else [{"params": items, "name": "dense-params"}]
    groups = [{**group, "params": _as_list(group["params"])} for group in groups]
    return groups if _already_split(groups) else [group for _, group in _split(groups)]


def regroup(optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
    """Split an existing optimizer's groups in place, and keep every scheduler that was built on it in step."""
    if _already_split(optimizer.param_groups):
        return
    before, schedulers = len(optimizer.param_groups), _schedulers_of(optimizer, scheduler)
    for attributes in schedulers:
        if (name := unknown_list(attributes, before)) is not None:
            raise ValueError(
                f"ZeRO needs the experts in optimizer groups of their own, but the scheduler's {name!r} may hold one "
                "value for each of the present groups. Build the scheduler after initialize, or pass a function "
                "that builds it as lr_scheduler."
            )
    origins, optimizer.param_groups[:] = zip(*_split(optimizer.param_groups), strict=True)
    # A scheduler inside another is found on its own, so the outer one must not change it again.
    for attributes in schedulers:
        lists = {name: values for name, values in attributes.items() if name != "_schedulers"}
        follow_groups(lists, before, origins)
        attributes.update(lists)


def _schedulers_of(optimizer: torch.optim.Optimizer, given: Any) -> list[dict[str, Any]]:
    """Their attributes. One that the user steps is not passed to us, yet it would leave the new groups behind."""
    referrers = gc.get_referrers(optimizer)
    # Before Python 3.11, and once it has been looked at, an object refers to its attributes through a dict.
    holders = [given, *referrers, *gc.get_referrers(*(each for each in referrers if type(each) is dict))]
    steppers = {id(each): each for each in holders if hasattr(type(each), "step") and hasattr(each, "__dict__")}
    return [vars(each) for each in steppers.values() if vars(each).get("optimizer") is optimizer]


def _as_list(parameters: Any) -> list[Any]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


def _already_split(groups: list[Group]) -> bool:
    return all(is_moe_param(p) == group.get("moe", False) for group in groups for p in group["params"])


def _split(groups: list[Group]) -> list[tuple[int, Group]]:
    """The new groups, in DeepSpeed's order, each with the index of the group that it came from."""
    names = {id(p): name for g in groups for p, name in zip(g["params"], g.get("param_names", ()), strict=False)}
    # DeepSpeed's splitter needs a distinct name for each group.
    marked = [{**group, "name": index, "origin": index, "moe": False} for index, group in enumerate(groups)]
    result = []
    for group in split_params_into_different_moe_groups_for_optimizer(marked):
        origin = group.pop("origin")
        if not group["moe"]:
            del group["moe"]
            group["name"] = groups[origin].get("name", f"dense-params-{origin}")
        if names:
            group["param_names"] = [names[id(parameter)] for parameter in group["params"]]
        if group["params"]:
            result.append((origin, group))
    return result
