"""The marks by which DeepSpeed knows an expert's Parameters."""

from torch import nn


def tag(experts: nn.Module, group_name: str | None) -> None:
    """Copies lose the marks, and the engine would then give all ranks the experts of rank 0."""
    for parameter in experts.parameters():
        parameter.allreduce, parameter.group_name = False, group_name  # type: ignore[attr-defined]
