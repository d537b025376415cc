"""The `ascend` back end. No other part of the package imports torch_npu."""

import torch_npu  # noqa: F401  (registers the "npu" device and torch.ops.npu)

from ds_moe_npu.kernels.ascend.backend import AscendBackend

__all__ = ["AscendBackend"]
