"""The sequence that MindSpeed and Megatron-Core run by default, as a rival: one row travels for each choice.

It calls the back end's kernels directly, so on Ascend each step is one CANN operator. Nothing is checked or overlapped.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_moe_npu.autograd.matmul import GroupedMatmul
from ds_moe_npu.autograd.permute import Permute, SumRows
from ds_moe_npu.autograd.unfused import Activate
from ds_moe_npu.backends import backend_for
from ds_moe_npu.backends.values import Activation, Groups, count_bins, ids_of_rows
from ds_moe_npu.dispatch import ExpertPlacement, Link

_SWIGLU = Activation("silu", gated=True)


def vendor_sequence(
    tokens: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, group: ProcessGroup | None = None
) -> Tensor:
    """Each token's weighted sum of its experts' outputs, [T, H], with one exchange of counts and one host wait.

    Args:
        tokens: [T, H].
        ids: [T, K] global expert ids. None may be dropped.
        weights: [T, K].
        gate_up: this rank's e experts, [e, 2F, H], gate first.
        down: [e, H, F].
        group: the expert-parallel group, or None if all experts are here.
    """
    backend = backend_for(tokens)
    link = Link(group, "the vendor's sequence") if group is not None and group.size() > 1 else None
    ranks, rank = (link.size, link.rank) if link else (1, 0)
    placement = ExpertPlacement(ranks * len(down), ranks)
    counts = count_bins(ids.long(), placement.experts).long()
    # [source rank, destination rank, expert there]
    table = (link.gather(counts) if link else counts).view(ranks, ranks, placement.per_rank)
    on_host = table.cpu().numpy()
    groups = Groups(tuple(on_host[:, rank].sum(axis=0).tolist()), table[:, rank].sum(dim=0) if link else counts)

    def experts(rows: Tensor) -> Tensor:
        pre = GroupedMatmul.apply(backend, groups, rows, None, gate_up)
        return GroupedMatmul.apply(backend, groups, Activate.apply(backend, _SWIGLU, pre), None, down)

    def experts_on_arrivals(rows: Tensor) -> Tensor:
        """The rows arrive sorted by source rank first, and have to leave so."""
        if placement.per_rank == 1:
            return experts(rows)
        runs = Groups(tuple(on_host[:, rank].ravel().tolist()), table[:, rank].flatten())
        keys = placement.local_id(ids_of_rows(runs).int())
        rows, by_expert = Permute.apply(backend, rows, keys[:, None], groups.sizes)
        return SumRows.apply(backend, by_expert, experts(rows), None)

    rows, layout = Permute.apply(backend, tokens, ids, on_host[rank].ravel().tolist())
    if link is None:
        rows = experts(rows)
    else:
        sent, received = on_host[rank].sum(axis=1).tolist(), on_host[:, rank].sum(axis=1).tolist()
        rows = experts_on_arrivals(_AllToAll.apply(link, rows, sent, received))
        rows = _AllToAll.apply(link, rows, received, sent)
    return SumRows.apply(backend, layout, rows, weights.float())


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Link, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.link, ctx.way_back = link, (received, sent)
        return link.exchange(rows, sent, received).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.link.exchange(grad, *ctx.way_back).wait(), None, None
