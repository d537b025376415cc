"""Experts that are stacks of weights, not modules: those of `ops` and of transformers (without importing it)."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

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


def is_from_transformers(module: nn.Module) -> bool:
    """Whether these are experts with transformers' experts interface, converted or not."""
    return {"is_transposed", "has_gate", "has_bias"} <= vars(module).keys()


def outermost_path(path: str) -> str:
    """The path of the outermost wrapper that PEFT has put around the experts at `path`, or else `path`."""
    return f"{path}.".partition(".base_layer.")[0].removesuffix(".")
