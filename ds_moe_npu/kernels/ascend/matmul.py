"""The experts' matmuls on `npu_grouped_matmul`, within that operator's limits."""

import itertools

import torch
from torch import Tensor

from ds_moe_npu.kernels.indices import Groups
from ds_moe_npu.kernels.mlp import Stack, stacked

MAX_GROUPS = 1024
MAX_LISTED_WEIGHTS = 128
MAX_WIDTH = 65535
_SPLIT_ROWS, _SPLIT_SUM = 0, 2  # `group_type`: the dimension that the groups divide


def grouped_matmul(rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None, backward: bool) -> Tensor:
    """`Backend.grouped_matmul`, for at least two groups and one row."""
    if rows.dtype == torch.float32:
        weight = stacked(weight)  # the fp32 kernel takes no list
    listed = not isinstance(weight, Tensor)
    matrices = _readable([weight] if isinstance(weight, Tensor) else list(weight))
    if not backward:
        matrices = [matrix.mT for matrix in matrices]
    if bias is not None:
        bias = stacked(bias).to(torch.float32 if rows.dtype == torch.bfloat16 else rows.dtype).contiguous()
    rows, outputs = dense(rows), []
    for some, span, counts in _batches(groups, len(rows), MAX_LISTED_WEIGHTS if listed else MAX_GROUPS):
        if span.start < span.stop:
            weights = matrices[some] if listed else [matrices[0][some]]
            biases = None if bias is None else list(bias[some].unbind(0)) if listed else [bias[some]]
            outputs.append(_call(rows[span], weights, biases, counts, _SPLIT_ROWS))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def grouped_weight_grad(grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
    """`Backend.grouped_weight_grad`, for at least two groups. The result is born [G, out, in], as the weights are."""
    grad, rows, outputs = dense(grad), dense(rows), []
    for some, span, counts in _batches(groups, len(rows), MAX_GROUPS):
        if span.stop - span.start > 1:
            # The left factor must be a transposed view of a contiguous matrix.
            outputs.append(_call(grad[span].t(), [rows[span]], None, counts, _SPLIT_SUM))
            continue
        # With no rows the kernel is never launched and its output stays uninitialised. With one, the strides may not
        # show the transposition.
        outputs.append(rows.new_zeros(len(counts), grad.shape[1], rows.shape[1]))
        if span.start < span.stop:
            assert groups.tokens_per_expert is not None
            torch.mm(grad[span].t(), rows[span], out=outputs[-1][groups.tokens_per_expert[some].index(1)])
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def dense(tensor: Tensor) -> Tensor:
    """Row-major. CANN reads transposition from the strides, which `contiguous` leaves alone where a size is 1."""
    tensor = tensor.contiguous()
    return tensor.view(-1).view(tensor.shape) if 1 in tensor.shape else tensor


def _call(left: Tensor, right: list[Tensor], bias: list[Tensor] | None, counts: Tensor, group_type: int) -> Tensor:
    (output,) = torch.ops.npu.npu_grouped_matmul(
        [left], right, bias=bias, group_list=counts, split_item=3, group_type=group_type, group_list_type=1
    )
    return output


def _readable(matrices: list[Tensor]) -> list[Tensor]:
    """The kernel reads weights in place if all are contiguous, or all are transposed views. Others are copied."""
    if 1 not in matrices[0].shape and all(map(Tensor.is_contiguous, matrices)):
        return matrices
    if all(not matrix.is_contiguous() and matrix.mT.is_contiguous() for matrix in matrices):
        return matrices
    return [dense(matrix) for matrix in matrices]


def _batches(groups: Groups, rows: int, most: int) -> list[tuple[slice, slice, Tensor]]:
    """The groups, the rows and the counts of each call. The calls are of even size, since a lone group is refused."""
    on_host, counts = groups
    assert counts is not None
    if on_host is None or len(counts) <= most:
        return [(slice(None), slice(0, rows), counts)]
    calls, row, batches = -(-len(counts) // most), 0, []
    for start, stop in itertools.pairwise(len(counts) * call // calls for call in range(calls + 1)):
        first, row = row, row + sum(on_host[start:stop])
        batches.append((slice(start, stop), slice(first, row), counts[start:stop]))
    return batches
