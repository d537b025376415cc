"""The marks by which DeepSpeed knows an expert's Parameters."""

from collections.abc import Iterable
from typing import Any

from torch import nn


def tag(experts: nn.Module, group_name: str | None) -> None:
    tag_weights(experts.parameters(), group_name)


def tag_weights(weights: Iterable[Any], group_name: str | None) -> None:
    """Mark these as experts' weights. Copies lose the marks, and the engine would then broadcast rank 0's."""
    for weight in weights:
        weight.allreduce, weight.group_name = False, group_name
