"""Experts that are given as weights and not as modules: those of `ops` and of transformers."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ds_moe_npu.autograd.mlp import GroupedExperts
from ds_moe_npu.autograd.order import hold_gradients
from ds_moe_npu.autograd.unfused import unfused_mlp
from ds_moe_npu.backends.values import ELEMENTWISE, MLP
from ds_moe_npu.dispatch import Batch, LocalExperts
from ds_moe_npu.log import Fallback

USUAL_ACTIVATIONS = f"The fast path takes {', '.join(ELEMENTWISE)}, without hooks or parameters"


def activation_notice(mlp: MLP) -> Fallback | None:
    if isinstance(mlp.activation.function, str):
        return None
    return Fallback("the activation runs as separate PyTorch operators", "no kernel has it", USUAL_ACTIVATIONS)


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
    count, grouped = len(mlp.down.weight), GroupedExperts.expert_by_expert(mlp)
    if not cause:
        return LocalExperts(count, grouped.leaves, grouped, None, activation_notice(mlp), mlp)

    def loop(batch: Batch, rows: Tensor, sizes: Sequence[int]) -> Tensor:
        rows = hold_gradients(rows, others, zeros=True) if others else rows  # some of them may take no part
        return after(unfused_mlp(batch.backend, mlp, rows.to(batch.experts.dtype), sizes), sizes)

    slow = Fallback("the experts run as separate grouped matmuls, without overlap", cause, cure)
    return LocalExperts(count, [*grouped.leaves, *others], None, loop, slow, mlp)
