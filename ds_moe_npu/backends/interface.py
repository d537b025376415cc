"""The kernel interface: all that a device has to supply. Nothing here records gradients or communicates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.backends import composed
from ds_moe_npu.backends.fused import FusedExchange
from ds_moe_npu.backends.values import MLP, Activation, Groups, Layout, MLPBackward, Piece, Stack


class Cut(NamedTuple):
    """How a back end would have the pipeline cut."""

    most_chunks: int  # 1, 2 or 4, for batches that are large enough
    own_first: bool  # whether the rows for a rank's own experts are a piece of their own, computed before any arrive


class Backend(ABC):
    """Arithmetic for one kind of device. The letters are those of `values.py`.

    Rows, weights and biases of one call share a dtype (fp32, bf16 or fp16) and may have any strides. Routing weights
    are fp32. A kernel takes its sums in fp32. Any of T, N and a group's size may be 0. No method waits for the device,
    changes its arguments or keeps a copy of the weights, which ZeRO overwrites without notice. Results are repeatable.

    A device needs the six abstract kernels. The other methods are composed from them, and it may fuse those.
    """

    name: str
    fused_exchange: FusedExchange | None = None
    # The rows from which lending an expert pays: 2/3 of the matmuls' FLOP/s over the link's bytes/s. This one is an
    # estimate, for 200 TFLOP/s and 32 GB/s.
    least_loan = 4096

    @abstractmethod
    def permute(self, tokens: Tensor, keys: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Layout]:
        """Sort the slots by `keys` and copy each one's token: the rows [N, H], and their layout.

        Args:
            keys: [T, K] int32 or int64, none negative. A key of G or more drops its slot.
            sizes: G numbers: how many keys are 0, 1 and so on.
        """

    @abstractmethod
    def gather_rows(self, tokens: Tensor, layout: Layout) -> Tensor:
        """Copy each row's token, in a layout that `permute` has made: [T, H] to [N, H]."""

    @abstractmethod
    def sum_rows(self, rows: Tensor, layout: Layout, slot_weights: Tensor | None = None) -> Tensor:
        """Add up each token's rows, times `slot_weights` [T, K] if given: [N, H] to [T, H].

        Without weights this is the gradient of `gather_rows`. A dropped slot adds nothing, whatever its weight.
        """

    @abstractmethod
    def sum_rows_backward(
        self, grad: Tensor, rows: Tensor, layout: Layout, slot_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Gradients of a weighted `sum_rows`: of the rows [N, H], and of the weights [T, K] (0 where dropped)."""

    @abstractmethod
    def grouped_matmul(
        self, rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None = None, *, backward: bool = False
    ) -> Tensor:
        """`rows @ weight[g].T + bias[g]` for each group's rows; `rows @ weight[g]` if `backward`.

        Each weight is [out, in], and the groups cover all N rows.
        """

    @abstractmethod
    def grouped_weight_grad(self, grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
        """`grad.T @ rows` for each group: [N, out] and [N, in] to [G, out, in], exactly 0 for an empty group."""

    def grouped_bias_grad(self, grad: Tensor, groups: Groups) -> Tensor:
        """Each group's sum of `grad` [N, out]: [G, out]."""
        return self.grouped_weight_grad(grad, grad.new_ones(grad.shape[0], 1), groups).squeeze(2)

    def activate(self, pre: Tensor, activation: Activation) -> Tensor:
        """[N, P] to [N, F]."""
        return activation(pre).to(pre.dtype)

    def activate_backward(self, grad: Tensor, pre: Tensor, activation: Activation) -> Tensor:
        """The gradient of `activate`: [N, F] to [N, P]."""
        with torch.enable_grad():
            pre = pre.detach().requires_grad_()
            hidden = activation(pre)
        return torch.autograd.grad(hidden, pre, grad.to(hidden.dtype))[0]

    def mlp_rows(self, rows: Tensor, groups: Groups, mlp: MLP) -> Tensor:
        """Each row's expert output, unweighted, for rows that are sorted already: [N, H] to [N, H]."""
        return mlp.run(rows, groups, self.grouped_matmul, self.activate).rows

    def mlp_forward(self, piece: Piece, mlp: MLP, *, keep: bool) -> tuple[Tensor, Any]:
        """Each token's weighted sum of its experts' outputs [T, H] and, if `keep`, a tuple for `mlp_backward`."""
        output, kept = composed.forward(self, piece, mlp)
        return output, kept if keep else None

    def mlp_backward(self, kept: Sequence[Any], mlp: MLP, wanted: Sequence[bool]) -> MLPBackward:
        """Begin the backward pass of one or more pieces. `wanted` says which of `mlp.stacks()` need a gradient."""
        return composed.Backward(self, kept, mlp, wanted)

    def cut(self, ranks: int) -> Cut:
        """Two pieces, since on an accelerator each one costs twenty launches and another pass over the weights.

        In a small group, a rank's own rows are enough work to hide the others' journey behind.
        """
        return Cut(1, own_first=True) if ranks <= 4 else Cut(2, own_first=False)
