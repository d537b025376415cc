"""The public grouped matmul: alone, and with an all-to-all before or after it.

The last two are collectives: every rank of the group calls them.

With `C[s, g]` the rows that rank s has for global expert g, rank p's *source counts* are `C[p, :]`, and its rows on
that side are sorted by global expert. Its *expert counts* are `C[:, p*e:(p+1)*e].flatten()`, and its rows on that side
are sorted by local expert and then by source rank.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from ds_moe_npu.dispatch.agreement import OPERATORS, ErrorsShared, Header, agree, anchor, gather_counts
from ds_moe_npu.dispatch.fused import ExchangeMatmul, RowExchange, step_refusal
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.kernels import backend_for, choose
from ds_moe_npu.kernels.autograd import GroupedMatmul
from ds_moe_npu.kernels.indices import to_device
from ds_moe_npu.kernels.interface import Counts
from ds_moe_npu.kernels.mlp import stacked
from ds_moe_npu.utils.log import Fallback
from ds_moe_npu.utils.validation import FLOATS, check_eager, check_shape, compute_dtype, read_counts

CountsLike = Tensor | Sequence[int]


def grouped_matmul(
    inputs: Tensor,
    m_split: CountsLike,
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
    sizes = _group_sizes(read_counts("m_split", m_split, len(weights)), group_list_type)
    spare = inputs.shape[0] - sum(sizes)
    if spare < 0:
        raise ValueError(f"m_split covers {sum(sizes)} rows, but inputs has only {inputs.shape[0]}.")
    rows = (inputs[:-spare] if spare else inputs).to(dtype)
    backend = backend_for(rows)
    groups = backend.groups(sizes, inputs.device)
    output = GroupedMatmul.apply(backend, groups, rows, bias, *(matrix.to(dtype) for matrix in matrices))
    return functional.pad(output, (0, 0, 0, spare)) if spare else output


def _group_sizes(split: list[int], group_list_type: int) -> list[int]:
    if group_list_type not in (0, 1):
        raise ValueError(f"group_list_type is {group_list_type!r}. Use 1 for counts or 0 for running totals.")
    if group_list_type == 1:
        return split
    sizes = [end - start for start, end in itertools.pairwise([0, *split])]
    if min(sizes) < 0:
        raise ValueError(f"m_split is {split}, but running totals never fall. For counts, use group_list_type=1.")
    return sizes


def all2all_grouped_matmul(
    inputs: Tensor,
    weights: Tensor,
    group: ProcessGroup,
    send_counts: CountsLike,
    recv_counts: CountsLike,
    shared_inputs: Tensor | None = None,
    shared_weight: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Send rows to their experts' ranks, then multiply them there.

    Args:
        inputs: [sum(send_counts), in], sorted by global expert.
        weights: this rank's experts, [e, in, out].
        group: the expert-parallel group, of W ranks.
        send_counts: W * e counts: this rank's rows for each global expert.
        recv_counts: W * e counts: at `r * e + l`, rank r's rows for this rank's expert l.
        shared_inputs: [S, in'], multiplied by `shared_weight` [in', out'] while the rows travel.

    Returns:
        [sum(recv_counts), out], sorted by local expert and then by source rank; with the shared product, a pair.
    """
    return _exchange_matmul(True, inputs, weights, group, send_counts, recv_counts, shared_inputs, shared_weight)


def grouped_matmul_all2all(
    inputs: Tensor,
    weights: Tensor,
    group: ProcessGroup,
    send_counts: CountsLike,
    recv_counts: CountsLike,
    shared_inputs: Tensor | None = None,
    shared_weight: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Multiply rows by their experts, then send the results back: the mirror of `all2all_grouped_matmul`.

    `inputs` is sorted as that operator's output is, the result as its input is, and the two count lists change places.
    """
    return _exchange_matmul(False, inputs, weights, group, send_counts, recv_counts, shared_inputs, shared_weight)


def _exchange_matmul(
    exchange_first: bool,
    inputs: Tensor,
    weights: Tensor,
    group: ProcessGroup,
    send_counts: CountsLike,
    recv_counts: CountsLike,
    shared_inputs: Tensor | None,
    shared_weight: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    if not isinstance(group, ProcessGroup):
        raise TypeError(f"group should be the expert-parallel ProcessGroup, not {group!r}.")
    name = "all2all_grouped_matmul" if exchange_first else "grouped_matmul_all2all"
    ep_group = ExpertGroup(group, name)
    with ErrorsShared(ep_group, inputs.device):
        check_eager(inputs, weights, shared_inputs, shared_weight)
        check_shape("weights", weights, "e", "in", "out")
        local, *widths = weights.shape
        sent = read_counts("send_counts", send_counts, ep_group.size * local)
        received = read_counts("recv_counts", recv_counts, ep_group.size * local)
        check_shape("inputs", inputs, sum(sent), widths[0])
        dtype = compute_dtype(inputs, weights)
        tensors = [
            tensor.to(dtype) for tensor in (inputs, weights, *_check_shared(shared_inputs, shared_weight, weights))
        ]
        backend, _ = choose(inputs.device.type, dtype=dtype)
        fused = backend.fused_exchange
        refusal = "" if fused is None else fused.refusal(ep_group.size, local, dtype, tuple(widths))

    counts = Counts(tuple(sent), tuple(received)) if exchange_first else Counts(tuple(received), tuple(sent))
    header = Header(
        operator=OPERATORS.index(name),
        experts=ep_group.size * local,
        hidden=widths[0],
        output_width=widths[1],
        input_dtype=FLOATS.index(dtype),
        grad_enabled=torch.is_grad_enabled(),
        needs_grad=torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors),
        fusable=fused is not None and not refusal,
        release=fused.release() if fused else 0,
    )
    headers, table = gather_counts(ep_group, header, to_device(np.array(counts, np.int32).ravel(), inputs.device))
    agreement = agree(ep_group, headers)
    pairs = _rows_between_ranks(ep_group, table)
    if fused is not None and (refusal := refusal or step_refusal(fused, agreement, pairs, widths, dtype)):
        Fallback(f"{name} runs unfused", refusal, "docs/ascend.md gives the fused operators' limits").log()
        fused = None

    sizes = np.reshape(counts.expert, (ep_group.size, local)).sum(axis=0).tolist()
    with ep_group.committed():
        exchange = RowExchange(backend, ep_group, counts, backend.groups(sizes, inputs.device), fused)
        arguments = (*tensors, None, None)[:4]
        output, shared_output = ExchangeMatmul.apply(
            exchange, exchange_first, False, anchor(agreement.needs_grad), *arguments
        )
    return output if shared_output is None else (output, shared_output)


def _check_shared(inputs: Tensor | None, weight: Tensor | None, weights: Tensor) -> tuple[Tensor, ...]:
    if inputs is None and weight is None:
        return ()
    if inputs is None or weight is None:
        raise ValueError("shared_inputs and shared_weight go together. Pass both or neither.")
    check_shape("shared_weight", weight, "in", "out")
    check_shape("shared_inputs", inputs, "S", weight.shape[0])
    compute_dtype(inputs, weight)
    compute_dtype(inputs, weights)
    return inputs, weight


def _rows_between_ranks(ep_group: ExpertGroup, table: np.ndarray) -> np.ndarray:
    """[W, W] from every rank's `Counts`, once it is sure that both ends of each transfer expect the same."""
    table = table.reshape(ep_group.size, 2, ep_group.size, -1)
    sources, experts = table[:, 0], table[:, 1].transpose(1, 0, 2)
    if len(wrong := np.argwhere(sources != experts)):
        source, owner, expert = wrong[0]
        raise ValueError(
            f"{ep_group.label}: the counts do not match. Rank {ep_group.global_rank(source)} counts "
            f"{sources[source, owner, expert]} rows for expert {expert} of rank {ep_group.global_rank(owner)}, "
            f"which counts {experts[source, owner, expert]}."
        )
    return sources.sum(axis=2)
