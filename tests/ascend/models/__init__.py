"""Strict CPU models of torch_npu's operators, behind the wheel's real schemas and shape functions.

They follow the operators' documentation and import nothing from the product. Each refuses what the chip refuses, and
leaves NaN wherever the kernel writes nothing. To add one, add a file that uses `@model`: all files here are loaded.
"""

import importlib
import pkgutil

from tests.ascend.models.registry import CALLS, RELEASES, Refused, chip

__all__ = ["CALLS", "RELEASES", "Refused", "chip"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
