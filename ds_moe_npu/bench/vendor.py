"""The sequence that MindSpeed and Megatron-Core run by default, as a rival: one row travels for each choice.

It calls the back end's kernels directly, so on Ascend each step is one CANN operator. Nothing is checked or overlapped.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_moe_npu.dispatch import ExpertGroup, ExpertPlacement
from ds_moe_npu.kernels import backend_for
from ds_moe_npu.kernels.autograd.matmul import GroupedMatmul
from ds_moe_npu.kernels.autograd.permute import Permute, Unpermute
from ds_moe_npu.kernels.autograd.unfused import Activate
from ds_moe_npu.kernels.indices import TokensPerExpert, count_bins, expert_of_row
from ds_moe_npu.kernels.mlp import MLP, Activation, Projection

_SWIGLU = Activation("silu", gated=True)


def vendor_sequence(
    tokens: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, group: ProcessGroup | None = None
) -> Tensor:
    """Each token's weighted sum of its experts' outputs, [T, H]. Several ranks exchange their counts, and wait once.

    Args:
        tokens: [T, H].
        ids: [T, K] global expert ids. None may be dropped.
        weights: [T, K].
        gate_up: this rank's e experts, [e, 2F, H], gate first.
        down: [e, H, F].
        group: the expert-parallel group, or None if all experts are here.
    """
    backend = backend_for(tokens)
    ep_group = ExpertGroup(group, "the vendor's sequence") if group is not None and group.size() > 1 else None
    ranks, rank = (ep_group.size, ep_group.rank) if ep_group else (1, 0)
    placement = ExpertPlacement(ranks * len(down), ranks)
    counts = count_bins(ids.long(), placement.experts)
    if ep_group is None and backend.counts_on_device(MLP((Projection(gate_up),), Projection(down), _SWIGLU), ids.shape):
        by_source: TokensPerExpert = counts
        groups = backend.groups(counts, tokens.device)
    else:
        # [source rank, destination rank, expert there]
        table = (ep_group.gather(counts) if ep_group else counts).view(ranks, ranks, placement.per_rank).cpu().numpy()
        by_source, groups = (
            table[rank].ravel().tolist(),
            backend.groups(table[:, rank].sum(axis=0).tolist(), tokens.device),
        )

    def experts(rows: Tensor) -> Tensor:
        pre = GroupedMatmul.apply(backend, groups, rows, None, gate_up)
        return GroupedMatmul.apply(backend, groups, Activate.apply(backend, _SWIGLU, pre), None, down)

    def experts_on_arrivals(rows: Tensor) -> Tensor:
        """The rows arrive sorted by source rank first, and have to leave so."""
        if placement.per_rank == 1:
            return experts(rows)
        local_ids = placement.local_id(expert_of_row(table[:, rank].ravel().tolist(), rows.device).int())
        rows, by_expert = Permute.apply(backend, rows, local_ids[:, None], groups.tokens_per_expert)
        return Unpermute.apply(backend, by_expert, experts(rows), None)

    rows, permutation = Permute.apply(backend, tokens, ids, by_source)
    if ep_group is None:
        rows = experts(rows)
    else:
        sent, received = table[rank].sum(axis=1).tolist(), table[:, rank].sum(axis=1).tolist()
        rows = experts_on_arrivals(_AllToAll.apply(ep_group, rows, sent, received))
        rows = _AllToAll.apply(ep_group, rows, received, sent)
    return Unpermute.apply(backend, permutation, rows, weights.float())


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ep_group: ExpertGroup, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.ep_group, ctx.way_back = ep_group, (received, sent)
        return ep_group.exchange(rows, sent, received).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.ep_group.exchange(grad, *ctx.way_back).wait(), None, None
