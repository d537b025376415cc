"""Recognising transformers' experts, which stack their weights, without importing transformers."""

from torch import nn


def is_from_transformers(module: nn.Module) -> bool:
    """Whether these are experts with transformers' experts interface, converted or not."""
    return {"is_transposed", "has_gate", "has_bias"} <= vars(module).keys()


def outermost_path(path: str) -> str:
    """The path of the outermost wrapper that PEFT has put around the experts at `path`, or else `path`."""
    return f"{path}.".partition(".base_layer.")[0].removesuffix(".")
