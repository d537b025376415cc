"""PyTorch's own grouped matmul, which the `torch` back end uses on GPUs that have a kernel for it."""

import functools

import torch
from torch import Tensor

from ds_moe_npu.backends.values import Groups, Stack, bias_rows, stacked
from ds_moe_npu.log import Fallback
from ds_moe_npu.private import TORCH

ALIGNMENT = 8  # bf16 values in the 16 bytes that every stride and address must be a multiple of


@functools.cache
def has_kernel(device: torch.device) -> bool:
    """Elsewhere the operator is a loop that waits for the device, and before torch 2.9 it refuses ragged groups."""
    recent = torch.__version__ >= "2.9"  # torch compares this as a version
    return (
        device.type == "cuda"
        and recent
        and not torch.version.hip
        and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )


def serves(rows: Tensor, groups: Groups, *widths: int) -> bool:
    if len(rows) == 0 or 0 in widths:
        return False
    fits = len(groups.sizes) < 1024 and all(width % ALIGNMENT == 0 for width in widths)
    if rows.dtype == torch.bfloat16 and fits and has_kernel(rows.device):
        return True
    if rows.is_cuda:
        cure = f"It needs compute capability 9 or 10, torch 2.9, bf16, and sides that are multiples of {ALIGNMENT}"
        Fallback("the experts are multiplied one by one", "PyTorch's grouped matmul does not take them", cure).log()
    return False


def matmul(rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None, backward: bool) -> Tensor:
    weight = stacked(weight)
    weight = _aligned(weight.mT).mT if weight.mT.is_contiguous() else _aligned(weight)
    output = TORCH.get("_grouped_mm")(_aligned(rows), weight if backward else weight.mT, _ends(groups))
    return output if bias is None else output + bias_rows(bias, groups)


def weight_grad(grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
    output = TORCH.get("_grouped_mm")(_aligned(grad).t(), _aligned(rows), _ends(groups))
    # Some GPUs leave an empty group's result unwritten.
    return output.masked_fill_((groups.counts == 0)[:, None, None], 0) if 0 in groups.sizes else output


def _ends(groups: Groups) -> Tensor:
    return groups.counts.cumsum(0, dtype=torch.int32)


def _aligned(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
