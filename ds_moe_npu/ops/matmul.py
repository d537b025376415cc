"""The public grouped matmul."""

import itertools
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from ds_moe_npu.kernels import backend_for
from ds_moe_npu.kernels.autograd import GroupedMatmul
from ds_moe_npu.kernels.mlp import stacked
from ds_moe_npu.utils.validation import check_eager, check_shape, compute_dtype, read_counts


def grouped_matmul(
    inputs: Tensor,
    m_split: Tensor | Sequence[int],
    weights: Tensor | Sequence[Tensor],
    bias: Tensor | Sequence[Tensor] | None = None,
    *,
    group_list_type: int = 1,
) -> Tensor:
    """Apply one linear layer to each group of consecutive rows.

    Args:
        inputs: [N, in]. Rows past the last group are never read; their output and gradient are 0.
        m_split: G row counts, or G running totals if `group_list_type` is 0. A tensor is copied to the host.
        weights: [G, out, in], or a list of G matrices [out, in].
        bias: [G, out], or a list of G vectors.

    Returns:
        [N, out].
    """
    check_shape("inputs", inputs, "N", "in")
    if len(weights) == 0:
        raise ValueError("weights is empty, but it should have one matrix for each group.")
    if isinstance(weights, Tensor):
        check_shape("weights", weights, "G", "out", inputs.shape[1])
    else:
        for index, matrix in enumerate(weights):
            check_shape(f"weights[{index}]", matrix, weights[0].shape[0] if index else "out", inputs.shape[1])
    matrices = [weights] if isinstance(weights, Tensor) else list(weights)
    (dtype,) = {compute_dtype(inputs, matrix) for matrix in matrices}
    if bias is not None:
        bias = stacked(bias).to(dtype)
        check_shape("bias", bias, len(weights), matrices[0].shape[-2])

    check_eager(inputs, bias, *matrices)
    sizes = _sizes(read_counts("m_split", m_split, len(weights)), group_list_type)
    spare = inputs.shape[0] - sum(sizes)
    if spare < 0:
        raise ValueError(f"m_split covers {sum(sizes)} rows, but inputs has only {inputs.shape[0]}.")
    rows = (inputs[:-spare] if spare else inputs).to(dtype)
    backend = backend_for(rows)
    groups = backend.groups(sizes, inputs.device)
    output = GroupedMatmul.apply(backend, groups, rows, bias, *(matrix.to(dtype) for matrix in matrices))
    return functional.pad(output, (0, 0, 0, spare)) if spare else output


def _sizes(split: list[int], group_list_type: int) -> list[int]:
    if group_list_type not in (0, 1):
        raise ValueError(f"group_list_type is {group_list_type!r}. Use 1 for counts or 0 for running totals.")
    if group_list_type == 1:
        return split
    sizes = [end - start for start, end in itertools.pairwise([0, *split])]
    if min(sizes) < 0:
        raise ValueError(f"m_split is {split}, but running totals never fall. For counts, use group_list_type=1.")
    return sizes
