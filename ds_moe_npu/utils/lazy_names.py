"""Importing public names on first use, so that the command line works where torch or the build is broken."""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def start_back_end() -> None:
    """Bind the device and build now, and not in the first step, where the other ranks would be waiting."""
    accelerator = importlib.import_module("deepspeed.accelerator").get_accelerator()
    importlib.import_module("ds_moe_npu.kernels").choose(accelerator.device_name())


def lazy_names(package: str, homes: dict[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. `homes` says where each name is, as "module:" or "module:name"."""
    namespace = vars(sys.modules[package])

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = pkgutil.resolve_name(f"ds_moe_npu.{homes[name]}")
        start_back_end()
        namespace[name] = value
        return value

    return load, lambda: sorted({*namespace, *homes})
