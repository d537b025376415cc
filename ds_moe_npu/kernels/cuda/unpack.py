"""Unpacking 8-bit and 4-bit weights in one pass. The layout is that of `kernels/packed.py`."""

import torch
import triton.language as tl
from torch import Tensor

from ds_moe_npu.kernels.cuda.launch import blocks, dense, kernel, launch, tile
from ds_moe_npu.kernels.cuda.permute import cells, indices
from ds_moe_npu.kernels.packed import Packed


def unpack(packed: Packed, dtype: torch.dtype) -> Tensor:
    count, outputs, inputs = packed.shape
    weights = packed.scales.new_empty(count, inputs, outputs, dtype=dtype)
    (rows, columns), block = tile(outputs), inputs // packed.scales.shape[1]
    grid, sources = (blocks(count * inputs, rows), blocks(outputs, columns)), (packed.signed, packed.scales.to(dtype))
    launch(_unpack, grid, weights, *map(dense, sources), count * inputs, packed.bits, block, outputs, rows, columns)
    return weights.mT


@kernel
def _unpack(
    weights, codes, scales, row_count,
    BITS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = indices(tl.program_id(0), ROWS), indices(tl.program_id(1), COLUMNS)
    in_weights, is_weight = cells(row, column, row_count, WIDTH)
    if BITS == 8:
        code = tl.load(codes + in_weights, is_weight, 0)
    else:
        in_codes, is_byte = cells(row, indices(tl.program_id(1), COLUMNS // 2), row_count, (WIDTH + 1) // 2)
        byte = tl.load(codes + in_codes, is_byte, 0).to(tl.int32)
        code = tl.interleave(byte << 28 >> 28, byte >> 4)
    scale = tl.load(scales + (row // BLOCK)[:, None] * WIDTH + column[None, :], is_weight, 0.0)
    tl.store(weights + in_weights, code.to(tl.float32) * scale.to(tl.float32), is_weight)
