"""The kernel interface: all that a device has to supply. Nothing here records a gradient.

Start at `Backend`. A training step calls its `mlp_up`, `mlp_down` and `mlp_backward`, and they call the kernels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_moe_npu.kernels.backward import ComposedBackward, MLPBackward
from ds_moe_npu.kernels.indices import Groups, Permutation, TokensPerExpert, numbers
from ds_moe_npu.kernels.mlp import MLP, Activation, Chunk, Projection, Saved, Stack
from ds_moe_npu.kernels.packed import Packed


class Counts(NamedTuple):
    """W * e row counts each, indexed by peer and then by that expert's place on its rank."""

    source: tuple[int, ...]  # of this rank's rows, for each expert. Such rows lie in this order
    expert: tuple[int, ...]  # of each rank's rows, for this rank's experts. Such rows lie by expert, then by rank


class Product(NamedTuple):
    """`rows @ weight`, or `rows @ weight.mT` if `transposed`. The weight is [e, ., .] if grouped, else a matrix."""

    rows: Tensor
    weight: Tensor
    transposed: bool = False

    def plain(self) -> Tensor:
        """The product, if it is not grouped."""
        return self.rows @ (self.weight.t() if self.transposed else self.weight)


class FusedExchange(ABC):
    """A device's two operators that fuse an all-to-all with a grouped matmul, as `dispatch/fused.py` uses them.

    Both are collectives. They also compute an unrelated, local `shared` product while rows travel.
    """

    @abstractmethod
    def exists(self) -> bool:
        """Whether this chip has the operators at all."""

    @abstractmethod
    def refusal(self, ranks: int, local_experts: int, dtype: torch.dtype, widths: tuple[int, ...]) -> str:
        """Why this device cannot serve such a group and matrices of these sizes, or "" if it can."""

    @abstractmethod
    def release(self) -> int:
        """A number for this rank's operator library. A lower one has stricter limits, so a group goes by its least."""

    @abstractmethod
    def volume_refusal(self, release: int, ranks: int, fewest_rows: int, most_rows: int, row_bytes: list[int]) -> str:
        """Why it cannot serve one step, given the least and the most that any rank has for any rank, or "".

        `row_bytes` has an entry for each matrix that an operator takes as its input, in forward or in backward.
        """

    @abstractmethod
    def exchange_then_matmul(
        self, group: ProcessGroup, counts: Counts, routed: Product, shared: Product | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """From source rows to the expert rows' product, the shared product, and the expert rows themselves."""

    @abstractmethod
    def matmul_then_exchange(
        self, group: ProcessGroup, counts: Counts, routed: Product, shared: Product | None
    ) -> tuple[Tensor, Tensor | None]:
        """From expert rows to their product as source rows, and the shared product."""


class ChunkPolicy(NamedTuple):
    """Into how many chunks a back end wants the pipelined schedule to split the tokens."""

    max_chunks: int  # 1, 2 or 4, for batches that are large enough
    own_first: bool  # whether the rows for a rank's own experts stay off the wire, and are computed before any arrive


class Backend(ABC):
    """Arithmetic for one kind of device. The letters are those of `indices.py`.

    Rows, weights and biases of one call share a dtype (fp32, bf16 or fp16) and may have any strides. Routing weights
    are fp32. A kernel takes its sums in fp32. Any of T, N and a group's size may be 0. No method waits for the device,
    changes its arguments or keeps a copy of the weights, which ZeRO overwrites without notice. Results are repeatable.

    A device needs the six abstract kernels. The other methods are composed from them, and it may fuse those.
    """

    name: str
    fused_exchange: FusedExchange | None = None
    # The rows from which lending an expert pays: 2/3 of the matmuls' FLOP/s over the link's bytes/s. This one is an
    # estimate, for 200 TFLOP/s and 32 GB/s.
    min_loan = 4096

    @abstractmethod
    def sort_and_permute(
        self, tokens: Tensor, expert_ids: Tensor, tokens_per_expert: TokensPerExpert
    ) -> tuple[Tensor, Permutation]:
        """Sort the slots by expert, and copy each one's token: the rows [N, H], and their permutation.

        Args:
            expert_ids: [T, K] int32 or int64, none negative. An id of G or more drops its slot.
            tokens_per_expert: how many ids are 0, 1 and so on. N is their sum if they are on the host. Otherwise N is
                T * K, and the rows past the last group may hold anything, in this result and in all that follow.
        """

    @abstractmethod
    def permute(self, tokens: Tensor, permutation: Permutation) -> Tensor:
        """Copy each row's token: [T, H] to [N, H]."""

    @abstractmethod
    def unpermute(self, rows: Tensor, permutation: Permutation, weights: Tensor | None = None) -> Tensor:
        """Add up each token's rows, times `weights` [T, K] if given: [N, H] to [T, H].

        Without weights this is the gradient of `permute`. A dropped slot adds nothing, whatever its weight.
        """

    @abstractmethod
    def unpermute_backward(
        self, grad: Tensor, rows: Tensor, permutation: Permutation, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Gradients of a weighted `unpermute`: of the rows [N, H], and of the weights [T, K] (0 where dropped)."""

    @abstractmethod
    def grouped_matmul(
        self, rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None = None, *, backward: bool = False
    ) -> Tensor:
        """`rows @ weight[g].T + bias[g]` for each group's rows; `rows @ weight[g]` if `backward`.

        Each weight is [out, in].
        """

    @abstractmethod
    def grouped_weight_grad(self, grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
        """`grad.T @ rows` for each group: [N, out] and [N, in] to [G, out, in], exactly 0 for an empty group."""

    def counts_on_device(self, mlp: MLP, slots: Sequence[int]) -> bool:
        """Whether the kernels can run `mlp` on [T, K] slots while `tokens_per_expert` stays on the device."""
        return False

    def groups(self, tokens_per_expert: TokensPerExpert, device: torch.device) -> Groups:
        """The counts as the grouped matmuls take them."""
        assert not isinstance(tokens_per_expert, Tensor)
        return Groups(tokens_per_expert, None)

    def unpack(self, packed: Packed, dtype: torch.dtype, tokens_per_expert: Sequence[int] | None = None) -> Tensor:
        """The matrices [G, out, in]. Those of an expert without tokens may hold anything."""
        return packed.unpack(dtype)

    def multiplies_packed(self, packed: Packed, dtype: torch.dtype, tokens_per_expert: Sequence[int] | None) -> bool:
        """Whether the forward `grouped_matmul` should read these matrices packed."""
        return False

    def unpacked(
        self, mlp: MLP, dtype: torch.dtype, tokens_per_expert: Sequence[int] | None = None, *, forward: bool = False
    ) -> MLP:
        """The MLP with its matrices unpacked, for one pass. A `forward` pass keeps those that need no unpacking."""
        if not mlp.down.packed:
            return mlp

        def usable(projection: Projection) -> Projection:
            packed = projection.packed
            if packed is None or (forward and self.multiplies_packed(packed, dtype, tokens_per_expert)):
                return projection
            return projection._replace(weight=self.unpack(packed, dtype, tokens_per_expert), packed=None)

        return MLP(tuple(map(usable, mlp.ups)), usable(mlp.down), mlp.activation)

    def arrange(self, mlp: MLP, dtype: torch.dtype) -> MLP:
        """The weights in `dtype`, and as the grouped matmuls read them best. Two `ups` may become one."""
        return mlp.to(dtype, stack=True)

    def has_kernel(self, activation: Activation) -> bool:
        """Whether the activation is known by name, so that it runs at full speed."""
        return isinstance(activation.function, str)

    def activate(self, pre: Tensor, activation: Activation) -> Tensor:
        """[N, P] to [N, F]."""
        return activation(pre).to(pre.dtype)

    def differentiate(self, pre: Tensor, activation: Activation) -> tuple[Callable[[], Tensor], Callable]:
        """Return two functions: one gives `activate`'s result, and one turns its gradient into that of `pre`."""
        with torch.enable_grad():
            pre = pre.detach().requires_grad_()
            hidden = activation(pre).to(pre.dtype)
        return hidden.detach, lambda grad: torch.autograd.grad(hidden, pre, grad)[0]

    def weighted_activate_backward(
        self, grad: Tensor, pre: Tensor, activation: Activation, permutation: Permutation, weights: Tensor, wanted: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Gradients of the hidden rows times their routing weights, from that product's gradient `grad` [N, F].

        Returns:
            The gradients of `pre` [N, P] and of `weights` [T, K] (0 where dropped), and, if `wanted`, the product.
        """
        by_slot, in_order = permutation.slot_by_slot(), numbers(len(pre), pre.device)
        unsorted = Permutation(len(pre), in_order.view(-1, 1), in_order)
        row_weights = self.permute(weights.reshape(-1, 1), by_slot)
        activate, backward = self.differentiate(pre, activation)
        hidden = activate()
        # With one choice for each row, this scales the rows and takes their dot products in one pass.
        grad_hidden, dots = self.unpermute_backward(grad, hidden, unsorted, row_weights)
        weighted = self.unpermute(hidden, unsorted, row_weights) if wanted else None
        return backward(grad_hidden), self.unpermute(dots, by_slot).view(weights.shape), weighted

    def mlp_rows(self, rows: Tensor, groups: Groups, mlp: MLP) -> Tensor:
        """Each row's expert output, unweighted, for rows that are sorted already: [N, H] to [N, H]."""
        hidden = self.activate(mlp.project_up(rows, groups, self.grouped_matmul)[0], mlp.activation)
        return mlp.down(hidden, groups, self.grouped_matmul)[0]

    def mlp_up(self, chunk: Chunk, mlp: MLP, *, keep: bool) -> tuple[Tensor, Saved]:
        """Permute and project up. Returns the rows for `mlp_down`, and a `Saved` that serves backward if `keep`."""
        tokens, expert_ids, weights, tokens_per_expert = chunk
        on_host, on_device = groups = self.groups(tokens_per_expert, tokens.device)
        rows, (_, row_of_slot, slot_of_row) = self.sort_and_permute(tokens, expert_ids, tokens_per_expert)
        pre, lora_hidden = mlp.project_up(rows, groups, self.grouped_matmul)
        del rows
        saved = Saved(on_host, tokens, expert_ids, weights, on_device, row_of_slot, slot_of_row, pre, lora_hidden)
        return pre, saved

    def mlp_down(self, rows: Tensor, saved: Saved, mlp: MLP) -> Tensor:
        """Activate, project down and unpermute: each token's weighted sum of its experts' outputs, [T, H]."""
        hidden = self.activate(rows, mlp.activation)
        rows, _ = mlp.down(hidden, Groups(saved.tokens_per_expert, saved.groups_on_device), self.grouped_matmul)
        return self.unpermute(rows, Permutation(len(rows), saved.row_of_slot, saved.slot_of_row), saved.weights)

    def mlp_backward(self, saved: Sequence[Saved], mlp: MLP, wanted: Sequence[bool]) -> MLPBackward:
        """Begin the backward pass of one or more chunks. `wanted` says which of `mlp.stacks()` need a gradient."""
        return ComposedBackward(self, saved, mlp, wanted)

    def chunk_policy(self, ranks: int, one_host: bool) -> ChunkPolicy:
        """Two chunks in all, since on an accelerator each costs twenty launches and another pass over the weights.

        In a small group, a rank's own rows are enough work to hide the exchange of the others.
        """
        return ChunkPolicy(1, own_first=True) if ranks <= 4 else ChunkPolicy(2, own_first=False)
