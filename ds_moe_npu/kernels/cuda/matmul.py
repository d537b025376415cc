"""The grouped matmul and its weight gradient: torch's where it has a kernel, and otherwise a plain one in Triton.

`ends` [G] int32 holds the running totals of the groups' rows. Only the device reads it.

Weights in 8 or 4 bits, laid out as in `kernels/packed.py`, are unpacked for it in one pass.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ds_moe_npu.kernels.cuda.launch import blocks, dense, kernel, launch, power_of_two, tile
from ds_moe_npu.kernels.cuda.permute import cells, indices
from ds_moe_npu.kernels.indices import Groups
from ds_moe_npu.kernels.packed import Packed
from ds_moe_npu.utils.private import TORCH
from ds_moe_npu.utils.validation import in_memory

_MAX_TORCH_GROUPS = 1023
_ALIGNMENT = 8  # bf16 values in 16 bytes
_BIAS_ROWS, _BIAS_COLUMNS = 32, 256
_ZEROING_PROGRAMS, _ZEROING_BLOCK = 32, 2048  # for each group


def grouped_matmul(rows: Tensor, groups: Groups, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`rows` [N, in] times each group's `weight` [G, in, out], plus its `bias` [G, out]."""
    rows, weight, ends = in_memory(rows), in_memory(weight), groups.on_device
    count, inputs, outputs = weight.shape
    if _torch_takes(count, rows, weight if weight.stride(2) == 1 else weight.mT):
        product = TORCH.get("_grouped_mm")(rows, weight, ends)
        if bias is None:
            return product
        output = torch.empty_like(product)  # not in place, since selective checkpointing may have saved the product
        grid, layout = _by_group(output, count, _BIAS_ROWS, _BIAS_COLUMNS)
        launch(_add_bias, grid, output, product, dense(bias), ends, *layout)
        return output
    output, bias = rows.new_empty(rows.shape[0], outputs), None if bias is None else dense(bias)
    height, width, depth, warps = _tile(rows.dtype, None, outputs, inputs)
    grid, layout = _by_group(output, count, height, width)
    strides = *rows.stride(), *weight.stride()
    launch(_matmul, grid, output, rows, weight, bias, ends, *strides, *layout, inputs, depth, num_warps=warps)
    return output


def grouped_weight_grad(grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
    grad, rows, (counts, ends) = in_memory(grad), in_memory(rows), groups
    assert ends is not None
    count, outputs, inputs = ends.numel(), grad.shape[1], rows.shape[1]
    if _torch_takes(count, grad, rows):
        output = TORCH.get("_grouped_mm")(grad.t(), rows, ends)
        if counts is None or 0 in counts:  # some GPUs leave an empty group's result unwritten
            launch(_zero_empty_groups, (count, _ZEROING_PROGRAMS), output, ends, outputs * inputs, _ZEROING_BLOCK)
        return output
    output = rows.new_empty(count, outputs, inputs)
    height, width, depth, warps = _tile(rows.dtype, outputs, inputs, None)
    grid, strides = (blocks(outputs, height) * blocks(inputs, width), count), (*grad.stride(), *rows.stride())
    launch(
        _weight_grad, grid, output, grad, rows, ends, *strides, outputs, inputs, height, width, depth, num_warps=warps
    )
    return output


@functools.cache
def torch_has_kernel(device: torch.device) -> bool:
    """On other GPUs the operator is a loop that waits for the device. Before torch 2.9 it refuses ragged groups."""
    recent = torch.__version__ >= "2.9"  # torch compares this as a version
    return recent and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _torch_takes(groups: int, left: Tensor, right: Tensor) -> bool:
    """Torch's kernel needs bf16 matrices whose rows are contiguous, and start and end at multiples of 16 bytes."""
    if left.dtype != torch.bfloat16 or groups > _MAX_TORCH_GROUPS or not torch_has_kernel(left.device):
        return False
    for matrix in (left, right):
        strides, (height, width) = matrix.stride(), matrix.shape[-2:]
        is_misaligned = matrix.data_ptr() % 16 or (strides[0] | strides[-2] | width) % _ALIGNMENT
        if is_misaligned or strides[-1] != 1 or strides[-2] < width or 0 in (height, width):
            return False
    return right.dim() == 2 or right.shape[1] % _ALIGNMENT == 0


@functools.cache
def _tile(dtype: torch.dtype, *sides: int | None) -> tuple[int, ...]:
    """A program's height, width, depth and warps, for a product with these sides. None stands for the rows."""
    largest = (64, 64, 32) if dtype == torch.float32 else (128, 128, 64)
    height, width, depth = (
        most if side is None else min(max(power_of_two(side), 16), most)  # `tl.dot` takes no side below 16
        for side, most in zip(sides, largest, strict=True)
    )
    return height, width, depth, 8 if height == width == 128 else 4


def _by_group(output: Tensor, groups: int, height: int, width: int) -> tuple[tuple[int], tuple[int, ...]]:
    """A grid that covers `output` whatever the groups' sizes are, and the arguments from `G` to `COLUMNS`."""
    rows, columns = output.shape
    grid = ((rows // height + min(groups, rows)) * blocks(columns, width),)
    return grid, (groups, power_of_two(groups), columns, height, width)


@triton.jit
def _bounds(ends, group, G):
    """Where a group's rows start and end. A group past the last has none."""
    return tl.load(ends + group - 1, (group > 0) & (group < G), 0), tl.load(ends + group, group < G, 0)


@triton.jit
def _find_tile(
    ends, G: tl.constexpr, PADDED_G: tl.constexpr, OUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """This program's group, rows and columns, and the group's end. The end is 0 if there is no tile left."""
    across = (OUT + COLUMNS - 1) // COLUMNS
    tile, every = tl.program_id(0) // across, tl.arange(0, PADDED_G)
    starts, stops = _bounds(ends, every, G)
    tiles = (stops - starts + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(is_earlier.to(tl.int32), 0)
    start, end = _bounds(ends, group, G)
    row = start + indices(tile - tl.sum(tl.where(is_earlier, tiles, 0), 0), ROWS)
    return group.to(tl.int64), row, indices(tl.program_id(0) % across, COLUMNS), end


@triton.jit
def _load(matrix, row, column, row_stride, column_stride, height, width):
    """A tile of a strided matrix, with zeros outside it."""
    inside = (row < height)[:, None] & (column < width)[None, :]
    return tl.load(matrix + row[:, None] * row_stride + column[None, :] * column_stride, inside, 0.0)


@kernel
def _matmul(
    output, rows, weight, bias, ends, row_stride, column_stride, group_stride, in_stride, out_stride,
    G: tl.constexpr, PADDED_G: tl.constexpr, OUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    IN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    group, row, column, end = _find_tile(ends, G, PADDED_G, OUT, ROWS, COLUMNS)
    if end > 0:
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, IN, DEPTH):
            inner = start + tl.arange(0, DEPTH).to(tl.int64)
            left = _load(rows, row, inner, row_stride, column_stride, end, IN)
            right = _load(weight + group * group_stride, inner, column, in_stride, out_stride, IN, OUT)
            total = tl.dot(left, right, total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + group * OUT + column, column < OUT, 0.0).to(tl.float32)[None, :]
        at, inside = cells(row, column, end, OUT)
        tl.store(output + at, total, inside)


@kernel
def _weight_grad(
    output, grad, rows, ends, grad_stride, out_stride, row_stride, in_stride,
    OUT: tl.constexpr, IN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    across, group = (IN + COLUMNS - 1) // COLUMNS, tl.program_id(1).to(tl.int64)
    out, column = indices(tl.program_id(0) // across, ROWS), indices(tl.program_id(0) % across, COLUMNS)
    first, end = _bounds(ends, group, tl.num_programs(1))
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(first, end, DEPTH):
        row = start + tl.arange(0, DEPTH).to(tl.int64)
        left = _load(grad, out, row, out_stride, grad_stride, OUT, end)
        total = tl.dot(left, _load(rows, row, column, row_stride, in_stride, end, IN), total, input_precision="ieee")
    at, inside = cells(out, column, OUT, IN)
    tl.store(output + group * OUT * IN + at, total, inside)


@kernel
def _add_bias(
    output, product, bias, ends,
    G: tl.constexpr, PADDED_G: tl.constexpr, OUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    group, row, column, end = _find_tile(ends, G, PADDED_G, OUT, ROWS, COLUMNS)
    if end > 0:
        at, inside = cells(row, column, end, OUT)
        shift = tl.load(bias + group * OUT + column, column < OUT).to(tl.float32)
        tl.store(output + at, tl.load(product + at, inside).to(tl.float32) + shift[None, :], inside)


@kernel
def _zero_empty_groups(output, ends, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    group = tl.program_id(0).to(tl.int64)
    start, end = _bounds(ends, group, tl.num_programs(0))
    if start == end:
        for block in range(tl.program_id(1), (SIZE + BLOCK - 1) // BLOCK, tl.num_programs(1)):
            at = block * BLOCK + tl.arange(0, BLOCK).to(tl.int64)
            tl.store(output + group * SIZE + at, 0.0, at < SIZE)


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
