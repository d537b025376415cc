"""Launching Triton kernels. The first argument of each kernel is its output, and constants are in capitals."""

import functools
import subprocess
from typing import Any

import torch
import triton
from torch import Tensor
from torch.torch_version import TorchVersion

from ds_moe_npu.utils.validation import in_memory

# Triton compiles a kernel again if an integer becomes 1 or a multiple of 16, or if a pointer's alignment changes.
# These arguments change in that way with the number of tokens.
kernel = triton.jit(do_not_specialize=["token_count", "row_count", "row_of_slot", "weights"])
_TILE = 1024  # values: 16 bytes of bf16 for each thread of four warps


def require_gpu() -> None:
    """Raise `RuntimeError` unless Triton can compile these kernels for the current device."""
    if TorchVersion(triton.__version__) < "3.3":
        raise RuntimeError(f"it needs Triton 3.3 or later, and this is {triton.__version__}")
    if torch.version.hip or not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        raise RuntimeError("it needs an NVIDIA GPU of compute capability 8 or higher")
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's C module
    except (AssertionError, OSError, subprocess.CalledProcessError) as error:
        raise RuntimeError(f"Triton needs libcuda, a C compiler and Python's headers: {error}") from error


def launch(function: Any, grid: tuple[int, ...], output: Tensor, *arguments: Any, **options: int) -> None:
    """Run a kernel on the device of `output`. Triton by itself would take the current device."""
    if 0 not in grid:
        with torch.cuda.device(output.get_device()):
            function[grid](output, *arguments, **options)


def dense(tensor: Tensor) -> Tensor:
    """As the kernels that take no strides read it. The layer's own tensors need no copy."""
    return in_memory(tensor).contiguous()


@functools.cache
def tile(width: int) -> tuple[int, int]:
    """The rows and columns that one program takes of a matrix this wide."""
    columns = min(power_of_two(width), _TILE)
    return _TILE // columns, columns


def power_of_two(size: int) -> int:
    """The least one that is `size` or more."""
    return 1 << max(size - 1, 0).bit_length()


def blocks(size: int, block: int) -> int:
    return -(-size // block)
