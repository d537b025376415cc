"""Experts that are given as weights and not as modules: those of `ops` and of transformers."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ds_moe_npu.dispatch import Batch, LocalExperts
from ds_moe_npu.dispatch.dispatcher import USUAL_ACTIVATIONS
from ds_moe_npu.kernels.autograd import unfused_mlp
from ds_moe_npu.kernels.expert_weights import GroupedExperts, hold_gradients
from ds_moe_npu.kernels.mlp import MLP
from ds_moe_npu.utils.log import Fallback


def stacked_experts(
    mlp: MLP,
    cause: str = "",
    cure: str = USUAL_ACTIVATIONS,
    others: Sequence[Tensor] = (),
    after: Callable[[Tensor, Sequence[int]], Tensor] = lambda rows, _: rows,
) -> LocalExperts:
    """The experts as one autograd node or, if there is a `cause`, as a node for each step.

    Args:
        others: the parameters of the activation and of `after`.
        after: what follows the MLP on the slow path, given the rows and how many each expert has.
    """
    grouped = GroupedExperts.of_stacks(mlp)
    count = grouped.leaves[0].shape[0]
    if not cause:
        return LocalExperts(count, grouped.leaves, grouped, None, None, mlp)

    def loop(batch: Batch, rows: Tensor, tokens_per_expert: Sequence[int]) -> Tensor:
        rows = hold_gradients(rows, others, zeros=True) if others else rows  # some of them may take no part
        return after(unfused_mlp(batch.backend, mlp, rows.to(batch.dtype), tokens_per_expert), tokens_per_expert)

    slow = Fallback("the experts run as separate grouped matmuls, without overlap", cause, cure)
    return LocalExperts(count, [*grouped.leaves, *others], None, loop, slow, mlp)
