"""The experts' matmuls on `npu_grouped_matmul`, within that operator's limits."""

import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.kernels.indices import Groups, filled
from ds_moe_npu.kernels.mlp import Stack, stacked
from ds_moe_npu.kernels.packed import BLOCK, Packed
from ds_moe_npu.kernels.portable import TorchBackend
from ds_moe_npu.utils.log import warn_once

MAX_GROUPS = 1024
MAX_LISTED_WEIGHTS = 128
MAX_WIDTH = 65535
_SPLIT_ROWS, _SPLIT_SUM = 0, 2  # `group_type`: the dimension that the groups divide
_PLAIN = TorchBackend()
_transposed = attrgetter("mT")


def grouped_matmul(
    rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None = None, *, backward: bool = False
) -> Tensor:
    """`Backend.grouped_matmul`. Counts that only the device knows must fit one call: see `counts_on_device`."""
    if isinstance(weight, Packed):
        return _weight_only(rows, groups, weight, bias)
    if rows.dtype == torch.float32:
        weight = stacked(weight)  # the fp32 kernel takes no list
    listed, on_host = not isinstance(weight, Tensor), groups.tokens_per_expert
    matrices = [weight] if isinstance(weight, Tensor) else list(weight)
    # Unless two groups have rows, this is at most one ordinary matmul.
    if on_host is not None and (max(on_host) == len(rows) or not takes_widths(*matrices[0].shape[-2:])):
        return _PLAIN.grouped_matmul(rows, groups, weight, bias, backward=backward)
    if len(weight) > (most := MAX_LISTED_WEIGHTS if listed else MAX_GROUPS):
        return torch.cat(
            [
                grouped_matmul(rows[span], part, weight[some], None if bias is None else bias[some], backward=backward)
                for some, span, part in _batches(groups, most)
            ]
        )
    if 1 in matrices[0].shape or not all(map(Tensor.is_contiguous, matrices)):
        matrices = _readable(matrices)
    if not backward:
        matrices = list(map(_transposed, matrices))
    biases = None
    if bias is not None:
        bias = _readable_bias(bias, rows.dtype)
        biases = list(bias.unbind(0)) if listed else [bias]
    return _call(dense(rows), matrices, biases, groups.on_device, _SPLIT_ROWS)


def multiplies_packed(packed: Packed, dtype: torch.dtype, tokens_per_expert: Sequence[int] | None) -> bool:
    """Whether the operator's weight-only mode takes these matrices. It cannot compute input gradients."""
    count, *widths = packed.shape
    fits = 1 < count <= MAX_GROUPS and all(width % BLOCK == 0 and width <= MAX_WIDTH for width in widths)
    return fits and packed.scales.dtype == dtype != torch.float32


def _weight_only(rows: Tensor, groups: Groups, packed: Packed, bias: Stack | None) -> Tensor:
    if len(rows) == 0:
        return rows.new_empty(0, packed.shape[1])
    codes, scales = packed
    codes, scales = (packed.signed, scales[:, 0]) if packed.bits == 8 else (codes.view(torch.int32), scales)
    offsets = filled(0, scales.shape, scales.dtype, scales.device)  # Only newer CANN does without, at 4 bits.
    biases = None if bias is None else [_readable_bias(bias, rows.dtype)]
    factors = {"antiquant_scale": [scales], "antiquant_offset": [offsets]}
    return _call(dense(rows), [codes], biases, groups.on_device, _SPLIT_ROWS, **factors)


def grouped_weight_grad(grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
    """`Backend.grouped_weight_grad`. The result is born [G, out, in], as the weights are."""
    on_host = groups.tokens_per_expert
    if on_host is not None and (len(on_host) == 1 or not takes_widths(grad.shape[1], rows.shape[1])):
        return _PLAIN.grouped_weight_grad(grad, rows, groups)
    if on_host is not None and len(on_host) > MAX_GROUPS:
        return torch.cat(
            [grouped_weight_grad(grad[span], rows[span], part) for _, span, part in _batches(groups, MAX_GROUPS)]
        )
    if on_host is not None and len(rows) <= 1:
        # With no rows the kernel is never launched and its output stays uninitialised. With one, the strides may not
        # show the transposition.
        output = rows.new_zeros(len(on_host), grad.shape[1], rows.shape[1])
        if len(rows):
            torch.mm(dense(grad).t(), dense(rows), out=output[on_host.index(1)])
        return output
    # The left factor must be a transposed view of a contiguous matrix.
    return _call(dense(grad).t(), [dense(rows)], None, groups.on_device, _SPLIT_SUM)


def takes_widths(*widths: int) -> bool:
    if max(widths) > MAX_WIDTH:
        warn_once(
            f"npu_grouped_matmul takes matrices of at most {MAX_WIDTH} rows and columns. "
            "Larger experts are multiplied one by one, which is slower."
        )
    return min(widths) > 0 and max(widths) <= MAX_WIDTH


def dense(tensor: Tensor) -> Tensor:
    """Row-major. CANN reads transposition from the strides, which `contiguous` leaves alone where a size is 1."""
    tensor = tensor.contiguous()
    return tensor.view(-1).view(tensor.shape) if 1 in tensor.shape else tensor


def _call(
    left: Tensor, right: list[Tensor], bias: list[Tensor] | None, counts: Tensor | None, group_type: int, **more: Any
) -> Tensor:
    (output,) = torch.ops.npu.npu_grouped_matmul(
        [left], right, bias=bias, group_list=counts, split_item=3, group_type=group_type, group_list_type=1, **more
    )
    return output


def _readable_bias(bias: Stack, dtype: torch.dtype) -> Tensor:
    return stacked(bias).to(torch.float32 if dtype == torch.bfloat16 else dtype).contiguous()


def _readable(matrices: list[Tensor]) -> list[Tensor]:
    """The kernel reads weights in place if all are contiguous, or all are transposed views. Others are copied."""
    if not any(map(Tensor.is_contiguous, matrices)) and all(map(Tensor.is_contiguous, map(_transposed, matrices))):
        return matrices
    return [dense(matrix) for matrix in matrices]


def _batches(groups: Groups, most: int) -> Iterator[tuple[slice, slice, Groups]]:
    """The experts, the rows and the groups of each call. The calls are of even size, since a lone group is refused."""
    on_host, on_device = groups
    assert on_host is not None
    assert on_device is not None
    calls, row = -(-len(on_host) // most), 0
    for start, stop in itertools.pairwise(len(on_host) * call // calls for call in range(calls + 1)):
        first, row = row, row + sum(on_host[start:stop])
        yield slice(start, stop), slice(first, row), Groups(on_host[start:stop], on_device[start:stop])
