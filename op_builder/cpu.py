"""The builders of the `cpu` back end's extension, and of the decode buffer's for shared memory."""

import functools
import platform
from pathlib import Path

import torch
from deepspeed.ops.op_builder.cpu.builder import CPUOpBuilder

from ds_moe_npu.op_builder.jit import CSRC, CachedBuilder
from ds_moe_npu.utils.log import warn_once

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


class CpuBuilder(CachedBuilder, CPUOpBuilder):
    NAME = "ds_moe_npu_cpu"
    FOLDER = "cpu"

    def __init__(self) -> None:
        super().__init__(name=self.NAME)

    def cxx_args(self) -> list[str]:
        # Without -fopenmp, at::parallel_for compiles to a serial loop.
        common = ["-O2", "-fopenmp", "-ffp-contract=fast", "-fvisibility=hidden"]
        return [*common, *instruction_flags(torch.backends.cpu.get_cpu_capability(), _processor_features())]


class WindowBuilder(CpuBuilder):
    NAME = "ds_moe_npu_window"
    FOLDER = "window"

    def cxx_args(self) -> list[str]:
        # Without fused multiply-adds, the sums are those of the torch.distributed route, bit for bit.
        return [*super().cxx_args(), "-ffp-contract=off"]

    def identity(self) -> list[str]:
        borrowed = [CSRC / "cpu" / "types.h", *sorted((CSRC / "cpu" / "simd").glob("*.h"))]
        return [*super().identity(), *(path.read_text() for path in borrowed)]


def warn_of_scalar_adam() -> None:
    """Warn if DeepSpeed builds its CPU Adam without SIMD here, as older releases do on Arm hosts such as Kunpeng."""
    if CpuBuilder().simd_width() == "-D__SCALAR__":
        warn_once(
            "zero_optimization.offload_optimizer is set, and this DeepSpeed builds its CPU Adam without SIMD on this "
            "processor, which slows every step. DeepSpeed 0.20.3 uses NEON on Arm: upgrade, or do not offload."
        )


def instruction_flags(capability: str, features: frozenset[str]) -> list[str]:
    """Compiler flags for torch's CPU capability, which ATEN_CPU_CAPABILITY can lower, and Linux's feature names.

    They are part of the cache key. With `-march=native`, different processors would share one key.
    """
    if capability == "AVX2":
        return _AVX2
    if capability != "AVX512":
        return []
    if "avx512_bf16" not in features:
        return _AVX512
    return [*_AVX512, "-DMOE_AVX512_BF16", *(["-DMOE_AMX"] if "amx_bf16" in features else [])]


@functools.cache
def _processor_features() -> frozenset[str]:
    listing = Path("/proc/cpuinfo")
    if platform.machine() != "x86_64" or not listing.exists():
        return frozenset()
    with listing.open() as lines:
        return frozenset(next((line for line in lines if line.startswith("flags")), "").split())
