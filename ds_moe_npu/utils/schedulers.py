"""Keeping a schedule in effect when the optimizer's groups are split.

The first part of a split group is the caller's own dict, so whoever holds that dict still sets its rate. The other
parts copy what changes in it. A scheduler of the split optimizer itself also needs a value for each new group.
"""

import contextlib
import gc
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

# Endings of the attributes in which torch's, DeepSpeed's and timm's schedulers keep one value per group.
_PER_GROUP = ("_lr", "_lrs", "_lambdas", "_moms", "_momentums", "base_values", "warmup_steps")
_NOT_SETTINGS = ("params", "param_names", "name", "moe")


class SplitGroup(dict[str, Any]):
    """A part of the parameter group `source`. It records which of its own settings are written."""

    written: frozenset[str] = frozenset()
    update = MutableMapping.update  # dict's own does not call __setitem__

    def __init__(self, values: dict[str, Any], source: dict[str, Any]) -> None:
        super().__init__(values)
        self.source: dict[str, Any] = getattr(source, "source", source)
        self.seen = dict(self.source)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.written |= {key}


def reuse_sources(groups: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The groups, with the first part of each split one moved into the dict that it came from."""
    result: dict[int, dict[str, Any]] = {}
    for group in groups:
        if isinstance(group, SplitGroup) and id(group.source) not in result:
            group.source.update(group)
            group = group.source
        result[id(group)] = group
    return list(result.values())


def copy_settings(optimizer: Any) -> None:
    """Give each part the settings that changed in its source since the last call, unless it got its own meanwhile."""
    for group in getattr(optimizer, "param_groups", ()):
        if isinstance(group, SplitGroup):
            for key in group.source.keys() - {*_NOT_SETTINGS, *group.written}:
                if group.source[key] is not group.seen.get(key):
                    group[key] = group.source[key]
            group.seen, group.written = dict(group.source), frozenset()


# For all optimizers, so that it makes no difference who builds or steps one.
register_optimizer_step_pre_hook(lambda optimizer, _args, _kwargs: copy_settings(optimizer))


@contextlib.contextmanager
def same_groups(optimizer: Any) -> Iterator[None]:
    """Keep the optimizer's group dicts across a load of its state, which replaces them. They get the loaded values."""
    copy_settings(optimizer)
    groups = list(getattr(optimizer, "param_groups", ()))
    yield
    for index, group in enumerate(groups):
        loaded = optimizer.param_groups[index]
        if torch.is_tensor(group.get("lr")):  # The parts share it, and schedulers change it in place.
            loaded["lr"] = group["lr"].fill_(float(loaded["lr"]))
        group.update(loaded)
        optimizer.param_groups[index] = group
    copy_settings(optimizer)  # All that was loaded counts as written, so each part keeps its stored settings.


class _Lambdas(list[Any]):
    """A `LambdaLR`'s functions once its last groups are dropped. A stored state may still index the dropped ones."""

    def __getitem__(self, index: Any) -> Any:
        return SimpleNamespace() if isinstance(index, int) and index >= len(self) else super().__getitem__(index)


def follow_groups(state: dict[str, Any], before: int, origins: Sequence[int]) -> None:
    """Change a scheduler's attributes or saved state. New group i comes from `origins[i]` of the `before` old ones."""
    for name, values in state.items():
        if name == "_schedulers":  # live ones are found on their own
            for inner in (each for each in values if isinstance(each, dict)):
                follow_groups(inner, before, origins)
        elif name.endswith(_PER_GROUP) and isinstance(values, list) and len(values) == before:
            state[name] = [values[origin] for origin in origins]


def replace_groups(optimizer: Any, groups: Sequence[tuple[int, dict[str, Any]]], given: Any) -> None:
    """Give an optimizer new groups, each with the index of the one that it comes from. Its schedulers follow."""
    before, origins = len(optimizer.param_groups), [origin for origin, _ in groups]
    if origins != list(range(before)):
        schedulers = _schedulers_of(optimizer, given)
        if shifts := origins != list(range(len(origins))):  # to lose the last groups shifts nothing
            for attributes in schedulers:
                _check_known(attributes, before)
        for attributes in schedulers:
            follow_groups(attributes, before, origins)
            if not shifts and "lr_lambdas" in attributes:
                attributes["lr_lambdas"] = _Lambdas(attributes["lr_lambdas"])
    optimizer.param_groups[:] = reuse_sources(group for _, group in groups)


def _schedulers_of(optimizer: Any, given: Any) -> list[dict[str, Any]]:
    """The attributes of each of the optimizer's schedulers. The garbage collector finds those that were not `given`."""
    referrers = gc.get_referrers(optimizer)
    # Before Python 3.11, and once it has been looked at, an object refers to its attributes through a dict.
    holders = [given, *referrers, *gc.get_referrers(*(each for each in referrers if type(each) is dict))]
    steppers = {id(each): each for each in holders if hasattr(type(each), "step") and hasattr(each, "__dict__")}
    return [vars(each) for each in steppers.values() if vars(each).get("optimizer") is optimizer]


def _check_known(attributes: dict[str, Any], groups: int) -> None:
    """Refuse what looks like one rate for each group, if `follow_groups` would leave it as it is."""
    for name, values in attributes.items():
        is_rates = isinstance(values, list) and len(values) == groups and all(isinstance(v, float) for v in values)
        if is_rates and not name.endswith(_PER_GROUP):
            raise ValueError(
                f"The optimizer's groups have to change: experts need groups of their own, and one with nothing to "
                f"train is dropped. But the scheduler's {name!r} may hold one value for each of the present groups. "
                "Build the scheduler after initialize, or pass a function that builds it as lr_scheduler."
            )
