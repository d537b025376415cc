"""The marks by which DeepSpeed knows an expert's Parameters."""

from collections.abc import Iterable
from typing import Any

from torch import nn


def tag(experts: nn.Module, group_name: str | None) -> None:
    tag_weights(experts.parameters(), group_name)


def tag_weights(weights: Iterable[Any], group_name: str | None) -> None:
    """Copies lose the marks, and the engine would then give all ranks the experts of rank 0."""
    for weight in weights:
        weight.allreduce, weight.group_name = False, group_name
