"""The grouped matmul with an all-to-all before or after it. Both are collectives: every rank of the group calls them.

With `C[s, g]` the rows that rank s has for global expert g, rank p's *source counts* are `C[p, :]`, and its rows on
that side are sorted by global expert. Its *expert counts* are `C[:, p*e:(p+1)*e].flatten()`, and its rows on that side
are sorted by local expert and then by source rank.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_moe_npu.backends import choose
from ds_moe_npu.backends.fused import Counts
from ds_moe_npu.backends.values import Groups, to_device
from ds_moe_npu.checks import FLOATS, check_eager, check_shape, compute_dtype, read_counts
from ds_moe_npu.dispatch.agreement import OPERATORS, Header, agree, errors_shared, gather_counts
from ds_moe_npu.dispatch.exchange_matmul import Crossing, ExchangeMatmul
from ds_moe_npu.dispatch.link import Link
from ds_moe_npu.log import Fallback

CountsLike = Tensor | Sequence[int]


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
    return _run(True, inputs, weights, group, send_counts, recv_counts, shared_inputs, shared_weight)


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
    return _run(False, inputs, weights, group, send_counts, recv_counts, shared_inputs, shared_weight)


def _run(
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
    link = Link(group, name)
    with errors_shared(link, inputs.device):
        check_eager(inputs, weights, shared_inputs, shared_weight)
        check_shape("weights", weights, "e", "in", "out")
        local, *widths = weights.shape
        sent = read_counts("send_counts", send_counts, link.size * local)
        received = read_counts("recv_counts", recv_counts, link.size * local)
        check_shape("inputs", inputs, sum(sent), widths[0])
        dtype = compute_dtype(inputs, weights)
        tensors = [tensor.to(dtype) for tensor in (inputs, weights, *_shared(shared_inputs, shared_weight, weights))]
        backend, _ = choose(inputs.device.type, dtype=dtype)
        fused = backend.fused_exchange
        refusal = "" if fused is None else fused.refusal(link.size, local, dtype, tuple(widths))

    counts = Counts(tuple(sent), tuple(received)) if exchange_first else Counts(tuple(received), tuple(sent))
    header = Header(
        operator=OPERATORS.index(name),
        experts=link.size * local,
        hidden=widths[0],
        output_width=widths[1],
        input_dtype=FLOATS.index(dtype),
        grad_enabled=torch.is_grad_enabled(),
        needs_grad=torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors),
        fusable=fused is not None and not refusal,
        release=fused.release() if fused else 0,
    )
    headers, table = gather_counts(link, header, to_device(np.array(counts, np.int32).ravel(), inputs.device))
    agreement = agree(link, headers)
    pairs = _rows_between_ranks(link, table)
    if fused is not None:
        least, row_bytes = agreement.least, [width * dtype.itemsize for width in widths]
        if not least.fusable:
            refusal = refusal or "another rank cannot use the fused operators"
        if refusal := refusal or fused.volume_refusal(least.release, link.size, pairs.min(), pairs.max(), row_bytes):
            Fallback(f"{name} runs unfused", refusal, "docs/ascend.md gives the fused operators' limits").log()
            fused = None

    sizes = np.reshape(counts.expert, (link.size, local)).sum(axis=0).tolist()
    with link.committed():
        crossing = Crossing(backend, link, counts, Groups.from_host(sizes, inputs.device), fused)
        arguments = (*tensors, None, None)[:4]
        output, shared_output = ExchangeMatmul.apply(crossing, exchange_first, False, agreement.anchor(), *arguments)
    return output if shared_output is None else (output, shared_output)


def _shared(inputs: Tensor | None, weight: Tensor | None, weights: Tensor) -> tuple[Tensor, ...]:
    if inputs is None and weight is None:
        return ()
    if inputs is None or weight is None:
        raise ValueError("shared_inputs and shared_weight go together. Pass both or neither.")
    check_shape("shared_weight", weight, "in", "out")
    check_shape("shared_inputs", inputs, "S", weight.shape[0])
    compute_dtype(inputs, weight)
    compute_dtype(inputs, weights)
    return inputs, weight


def _rows_between_ranks(link: Link, table: np.ndarray) -> np.ndarray:
    """[W, W] from every rank's `Counts`, once it is sure that both ends of each transfer expect the same."""
    table = table.reshape(link.size, 2, link.size, -1)
    sources, experts = table[:, 0], table[:, 1].transpose(1, 0, 2)
    if len(wrong := np.argwhere(sources != experts)):
        source, owner, expert = wrong[0]
        raise ValueError(
            f"{link.label}: the counts do not match. Rank {link.global_rank(source)} counts "
            f"{sources[source, owner, expert]} rows for expert {expert} of rank {link.global_rank(owner)}, "
            f"which counts {experts[source, owner, expert]}."
        )
    return sources.sum(axis=2)
