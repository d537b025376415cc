"""The activations and their gradients, in fp32. `WIDTH` is that of the hidden rows, F."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ds_moe_npu.kernels.cuda.launch import blocks, dense, kernel, launch, tile
from ds_moe_npu.kernels.cuda.permute import by_token, cells, indices
from ds_moe_npu.kernels.indices import Permutation
from ds_moe_npu.kernels.mlp import Activation, ClampedSwiGLU


def activate(pre: Tensor, activation: Activation) -> Tensor:
    pre, constants = dense(pre), _constants(activation)
    hidden = pre.new_empty(pre.shape[0], pre.shape[1] // (1 if constants[1] == "none" else 2))
    grid, layout = _by_row(*hidden.shape)
    launch(_activate, grid, hidden, pre, *layout, *constants)
    return hidden


def activate_backward(pre: Tensor, activation: Activation, grad: Tensor) -> Tensor:
    pre = dense(pre)
    grad_pre = torch.empty_like(pre)
    grid, layout = _by_row(*grad.shape)
    launch(_activate_backward, grid, grad_pre, dense(grad), pre, *layout, *_constants(activation))
    return grad_pre


def weighted_activate_backward(
    grad: Tensor, pre: Tensor, activation: Activation, permutation: Permutation, weights: Tensor, wanted: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    grad, pre, weights = dense(grad), dense(pre), dense(weights)
    outputs = torch.empty_like(pre), torch.empty_like(weights), torch.empty_like(grad) if wanted else None
    grid, layout = by_token(permutation, grad.shape[1])
    launch(_weighted_activate_backward, grid[:1], *outputs, grad, pre, weights, *layout, *_constants(activation))
    return outputs


def _by_row(row_count: int, width: int) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The grid of a kernel that takes tiles of rows, and its arguments from `row_count` to `COLUMNS`."""
    rows, columns = tile(width)
    return (blocks(row_count, rows), blocks(width, columns)), (row_count, width, rows, columns)


@functools.cache
def _constants(activation: Activation) -> tuple:
    """The kernels' `FUNCTION`, `GATE` (where the gate's columns lie), `LIMIT`, `ALPHA` and `SHIFT`."""
    function, gated, gate_last = activation
    if isinstance(function, ClampedSwiGLU):
        gate = "even" if function.interleaved else "first"
        return "silu", gate, float(function.limit), float(function.alpha), float(function.shift)
    return function, ("last" if gate_last else "first") if gated else "none", None, 1.0, 0.0


@triton.jit
def _elementwise(x, FUNCTION: tl.constexpr, ALPHA: tl.constexpr):
    """A function of `ELEMENTWISE`, and its slope."""
    if FUNCTION == "silu":
        sigmoid = tl.sigmoid(ALPHA * x)
        value = x * sigmoid
        slope = sigmoid + ALPHA * value * (1 - sigmoid)
    elif FUNCTION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
        value = x * cdf
        slope = cdf + 0.3989422804014327 * x * tl.exp(-0.5 * x * x)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 * y)
        sigmoid = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        value = x * sigmoid
        slope = sigmoid + value * (1 - sigmoid) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    elif FUNCTION == "relu":
        value = tl.where(x < 0, 0.0, x)  # unlike `maximum`, this keeps NaN
        slope = tl.where(x > 0, 1.0, 0.0)
    else:
        tl.static_assert(FUNCTION == "relu_squared")
        slope = tl.where(x < 0, 0.0, 2 * x)
        value = tl.where(x < 0, 0.0, x * x)
    return value, slope


@triton.jit
def _evaluate(
    pre, row, start, row_count, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    FUNCTION: tl.constexpr, GATE: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, SHIFT: tl.constexpr,
):  # fmt: skip
    """The tile of hidden rows from column `start`, and its slopes with respect to the gate and to its partner."""
    at, inside = cells(row, start + tl.arange(0, COLUMNS), row_count, WIDTH)
    if GATE == "none":
        gate, up = tl.load(pre + at, inside, 0.0).to(tl.float32), 1.0
    elif GATE == "even":
        pairs, is_pair = cells(row, 2 * start + tl.arange(0, 2 * COLUMNS), row_count, 2 * WIDTH)
        gate, up = tl.split(tl.reshape(tl.load(pre + pairs, is_pair, 0.0).to(tl.float32), [row.shape[0], COLUMNS, 2]))
    else:
        gate_at, up_at = _halves(at, row, WIDTH, GATE)
        gate = tl.load(pre + gate_at, inside, 0.0).to(tl.float32)
        up = tl.load(pre + up_at, inside, 0.0).to(tl.float32)
    if LIMIT is None:
        value, slope = _elementwise(gate, FUNCTION, ALPHA)
        gate_slope, up_slope = slope * up, value
    else:
        gate_is_clamped, up_is_clamped = gate > LIMIT, tl.abs(up) > LIMIT
        value, slope = _elementwise(tl.where(gate_is_clamped, LIMIT, gate), FUNCTION, ALPHA)
        up = tl.where(up_is_clamped, tl.where(up > 0, LIMIT, -LIMIT), up) + SHIFT
        gate_slope, up_slope = tl.where(gate_is_clamped, 0.0, slope * up), tl.where(up_is_clamped, 0.0, value)
    return value * up, gate_slope, up_slope


@triton.jit
def _store_grads(
    grad_pre, grad_gate, grad_up, row, start, row_count, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, GATE: tl.constexpr
):
    """Write the gradients to the columns from which `_evaluate` reads the gate and its partner."""
    at, inside = cells(row, start + tl.arange(0, COLUMNS), row_count, WIDTH)
    if GATE == "none":
        tl.store(grad_pre + at, grad_gate, inside)
    elif GATE == "even":
        pairs, is_pair = cells(row, 2 * start + tl.arange(0, 2 * COLUMNS), row_count, 2 * WIDTH)
        tl.store(grad_pre + pairs, tl.interleave(grad_gate, grad_up), is_pair)
    else:
        gate_at, up_at = _halves(at, row, WIDTH, GATE)
        tl.store(grad_pre + gate_at, grad_gate, inside)
        tl.store(grad_pre + up_at, grad_up, inside)


@triton.jit
def _halves(at, row, WIDTH: tl.constexpr, GATE: tl.constexpr):
    """From offsets in the hidden rows [N, F] to those of the gate and of its partner in [N, 2F]."""
    first = at + row.to(tl.int64)[:, None] * WIDTH
    return first + (WIDTH if GATE == "last" else 0), first + (0 if GATE == "last" else WIDTH)


@kernel
def _activate(
    hidden, pre, row_count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FUNCTION: tl.constexpr, GATE: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, SHIFT: tl.constexpr,
):  # fmt: skip
    row, start = indices(tl.program_id(0), ROWS), tl.program_id(1) * COLUMNS
    at, inside = cells(row, start + tl.arange(0, COLUMNS), row_count, WIDTH)
    values, _, _ = _evaluate(pre, row, start, row_count, WIDTH, COLUMNS, FUNCTION, GATE, LIMIT, ALPHA, SHIFT)
    tl.store(hidden + at, values, inside)


@kernel
def _activate_backward(
    grad_pre, grad, pre, row_count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FUNCTION: tl.constexpr, GATE: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, SHIFT: tl.constexpr,
):  # fmt: skip
    row, start = indices(tl.program_id(0), ROWS), tl.program_id(1) * COLUMNS
    at, inside = cells(row, start + tl.arange(0, COLUMNS), row_count, WIDTH)
    upstream = tl.load(grad + at, inside, 0.0).to(tl.float32)
    _, gate_slope, up_slope = _evaluate(pre, row, start, row_count, WIDTH, COLUMNS, FUNCTION, GATE, LIMIT, ALPHA, SHIFT)
    _store_grads(grad_pre, upstream * gate_slope, upstream * up_slope, row, start, row_count, WIDTH, COLUMNS, GATE)


@kernel
def _weighted_activate_backward(
    grad_pre, grad_weights, weighted, grad, pre, weights, row_of_slot, token_count, row_count,
    K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FUNCTION: tl.constexpr, GATE: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, SHIFT: tl.constexpr,
):  # fmt: skip
    token = indices(tl.program_id(0), ROWS)
    for choice in range(K):
        slot = token * K + choice
        row = tl.load(row_of_slot + slot, token < token_count, row_count)
        weight, dots = tl.load(weights + slot, row < row_count, 0.0)[:, None], tl.zeros([ROWS], tl.float32)
        if tl.min(row, 0) < row_count:  # on several ranks, most slots belong to other ranks' experts
            for start in range(0, WIDTH, COLUMNS):
                at, inside = cells(row, start + tl.arange(0, COLUMNS), row_count, WIDTH)
                upstream = tl.load(grad + at, inside, 0.0).to(tl.float32)
                hidden, gate_slope, up_slope = _evaluate(
                    pre, row, start, row_count, WIDTH, COLUMNS, FUNCTION, GATE, LIMIT, ALPHA, SHIFT
                )
                dots += tl.sum(upstream * hidden, 1)
                grad_gate, grad_up = upstream * weight * gate_slope, upstream * weight * up_slope
                _store_grads(grad_pre, grad_gate, grad_up, row, start, row_count, WIDTH, COLUMNS, GATE)
                if weighted is not None:
                    tl.store(weighted + at, hidden * weight, inside)
        tl.store(grad_weights + slot, dots, token < token_count)
