"""Permute and unpermute. A program takes a tile of tokens and visits their rows, so a token is moved only once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ds_moe_npu.kernels.cuda.launch import blocks, dense, kernel, launch, tile
from ds_moe_npu.kernels.indices import Permutation, TokensPerExpert, numbers


def sort_slots(expert_ids: Tensor, tokens_per_expert: TokensPerExpert) -> Permutation:
    keys, groups = expert_ids.reshape(-1), len(tokens_per_expert)
    if groups < 2**15:  # a radix sort takes a pass for each byte of the keys
        narrow = keys.new_empty(keys.shape, dtype=torch.int16)
        keys = torch.minimum(keys, numbers(groups + 1, keys.device)[groups], out=narrow)
    order = keys.argsort(stable=True)
    slots = numbers(order.numel(), order.device)
    row_of_slot = torch.empty_like(slots).scatter_(0, order, slots).view(expert_ids.shape)
    if not isinstance(tokens_per_expert, Tensor):
        return Permutation(sum(tokens_per_expert), row_of_slot)
    # Every slot has a row here. No matmul writes those of the dropped slots, so nothing may point to them.
    is_dropped = expert_ids >= groups
    return Permutation(order.numel(), row_of_slot.masked_fill(is_dropped, order.numel()))


def permute(tokens: Tensor, permutation: Permutation) -> Tensor:
    tokens = dense(tokens)
    rows = tokens.new_empty(permutation.rows, tokens.shape[1])
    grid, layout = by_token(permutation, tokens.shape[1])
    launch(_permute, grid, rows, tokens, *layout)
    return rows


def unpermute(rows: Tensor, permutation: Permutation, weights: Tensor | None = None) -> Tensor:
    rows = dense(rows)
    tokens = rows.new_empty(permutation.row_of_slot.shape[0], rows.shape[1])
    grid, layout = by_token(permutation, rows.shape[1])
    launch(_unpermute, grid, tokens, rows, None if weights is None else dense(weights), *layout)
    return tokens


def unpermute_backward(grad: Tensor, rows: Tensor, permutation: Permutation, weights: Tensor) -> tuple[Tensor, Tensor]:
    rows, weights = dense(rows), dense(weights)
    grad_rows, grad_weights = torch.empty_like(rows), torch.empty_like(weights)
    grid, layout = by_token(permutation, rows.shape[1])
    launch(_unpermute_backward, grid[:1], grad_rows, grad_weights, dense(grad), rows, weights, *layout)
    return grad_rows, grad_weights


def by_token(permutation: Permutation, width: int) -> tuple[tuple[int, int], tuple]:
    """The grid of a kernel that takes tiles of tokens, and its arguments from `row_of_slot` to `COLUMNS`."""
    (token_count, choices), (rows, columns) = permutation.row_of_slot.shape, tile(width)
    layout = dense(permutation.row_of_slot), token_count, permutation.rows, choices, width, rows, columns
    return (blocks(token_count, rows), blocks(width, columns)), layout


@triton.jit
def indices(block, SIZE: tl.constexpr):
    """The int64 indices in a block. Offsets in a large batch do not fit int32."""
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def cells(row, column, row_count, WIDTH: tl.constexpr):
    """The offsets of a tile in a contiguous matrix, and which of them lie inside the matrix."""
    return row.to(tl.int64)[:, None] * WIDTH + column[None, :], (row < row_count)[:, None] & (column < WIDTH)[None, :]


@kernel
def _permute(
    rows, tokens, row_of_slot, token_count, row_count,
    K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column = indices(tl.program_id(0), ROWS), indices(tl.program_id(1), COLUMNS)
    in_tokens, is_token = cells(token, column, token_count, WIDTH)
    values = tl.load(tokens + in_tokens, is_token)
    for choice in tl.static_range(K):
        row = tl.load(row_of_slot + token * K + choice, token < token_count, row_count)
        in_rows, is_row = cells(row, column, row_count, WIDTH)
        tl.store(rows + in_rows, values, is_row)


@kernel
def _unpermute(
    tokens, rows, weights, row_of_slot, token_count, row_count,
    K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column = indices(tl.program_id(0), ROWS), indices(tl.program_id(1), COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for choice in tl.static_range(K):
        row = tl.load(row_of_slot + token * K + choice, token < token_count, row_count)
        in_rows, is_row = cells(row, column, row_count, WIDTH)
        values = tl.load(rows + in_rows, is_row, 0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + token * K + choice, row < row_count, 0.0)[:, None]
        total += values
    in_tokens, is_token = cells(token, column, token_count, WIDTH)
    tl.store(tokens + in_tokens, total, is_token)


@kernel
def _unpermute_backward(
    grad_rows, grad_weights, grad, rows, weights, row_of_slot, token_count, row_count,
    K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = indices(tl.program_id(0), ROWS)
    for choice in range(K):
        slot = token * K + choice
        row = tl.load(row_of_slot + slot, token < token_count, row_count)
        weight, dots = tl.load(weights + slot, row < row_count, 0.0), tl.zeros([ROWS], tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            in_rows, is_row = cells(row, column, row_count, WIDTH)
            upstream = tl.load(grad + token[:, None] * WIDTH + column[None, :], is_row, 0.0).to(tl.float32)
            dots += tl.sum(upstream * tl.load(rows + in_rows, is_row, 0.0).to(tl.float32), 1)
            tl.store(grad_rows + in_rows, upstream * weight[:, None], is_row)
        tl.store(grad_weights + slot, dots, token < token_count)
