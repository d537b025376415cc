"""Keeping learning-rate schedulers in step when the optimizer's groups change."""

import gc
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

# Endings of the attributes in which torch's, DeepSpeed's and timm's schedulers keep one value per group.
_PER_GROUP = ("_lr", "_lrs", "_lambdas", "_moms", "_momentums", "base_values", "warmup_steps")


class _Lambdas(list[Any]):
    """A `LambdaLR`'s functions, less the last. It loads its state by index, and a stored one may still count those."""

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
    optimizer.param_groups[:] = [group for _, group in groups]


def _schedulers_of(optimizer: Any, given: Any) -> list[dict[str, Any]]:
    """Their attributes. One that the user steps is not `given` to the engine, so the garbage collector finds it."""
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
