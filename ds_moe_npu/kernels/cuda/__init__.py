"""The `cuda` back end: Triton kernels, and torch's grouped matmul where it has a kernel. See `docs/gpu.md`."""

from ds_moe_npu.kernels.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
