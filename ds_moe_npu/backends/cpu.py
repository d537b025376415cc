"""The `cpu` back end: the C++ extension in `op_builder/csrc/cpu`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ds_moe_npu.backends.interface import Backend, Cut
from ds_moe_npu.backends.values import MLP, Activation, Groups, Layout, MLPBackward, Piece, Stack
from ds_moe_npu.op_builder.cpu import CpuBuilder


class CpuBackend(Backend):
    """Arguments that do not fit together raise `ValueError`. An activation given as a callable runs in PyTorch."""

    name = "cpu"
    least_loan = 256  # for 400 GFLOP/s and gloo's 1 GB/s

    def __init__(self) -> None:
        self.kernels = CpuBuilder().load()

    def permute(self, tokens: Tensor, keys: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Layout]:
        layout = Layout(sum(sizes), *self.kernels.sort_slots(keys, sizes))
        return self.gather_rows(tokens, layout), layout

    def gather_rows(self, tokens: Tensor, layout: Layout) -> Tensor:
        return self.kernels.gather_rows(tokens, layout.slot_of_row, layout.row_of_slot.shape[1])

    def sum_rows(self, rows: Tensor, layout: Layout, slot_weights: Tensor | None = None) -> Tensor:
        return self.kernels.sum_rows(rows, layout.row_of_slot, slot_weights)

    def sum_rows_backward(
        self, grad: Tensor, rows: Tensor, layout: Layout, slot_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.kernels.sum_rows_backward(grad, rows, layout.slot_of_row, slot_weights)

    def grouped_matmul(
        self, rows: Tensor, groups: Groups, weight: Stack, bias: Stack | None = None, *, backward: bool = False
    ) -> Tensor:
        return self.kernels.grouped_matmul(rows, groups.sizes, weight, bias, backward)

    def grouped_weight_grad(self, grad: Tensor, rows: Tensor, groups: Groups) -> Tensor:
        return self.kernels.weight_grad([(grad, rows, groups.sizes)], False, False)

    def activate(self, pre: Tensor, activation: Activation) -> Tensor:
        if callable(activation.function):
            return super().activate(pre, activation)
        return self.kernels.activate(pre, *activation)

    def activate_backward(self, grad: Tensor, pre: Tensor, activation: Activation) -> Tensor:
        if callable(activation.function):
            return super().activate_backward(grad, pre, activation)
        return self.kernels.activate_backward(grad, pre, *activation)

    def mlp_forward(self, piece: Piece, mlp: MLP, *, keep: bool) -> tuple[Tensor, Any]:
        if not _can_fuse(mlp):
            return super().mlp_forward(piece, mlp, keep=keep)
        _, slots = self.kernels.sort_slots(piece.keys, piece.sizes)
        output, pre, thin = self.kernels.mlp_forward(piece.tokens, piece.weights, slots, piece.sizes, mlp, keep)
        return output, _Kept(piece.tokens, piece.weights, slots, piece.sizes, pre, thin) if keep else None

    def mlp_backward(self, kept: Sequence[Any], mlp: MLP, wanted: Sequence[bool]) -> MLPBackward:
        return _Backward(self.kernels, kept, mlp, wanted) if _can_fuse(mlp) else super().mlp_backward(kept, mlp, wanted)

    def cut(self, ranks: int) -> Cut:
        """A piece costs little here: one call, and one kernel sums the weight gradients over all pieces."""
        return Cut(4, own_first=True)


def _can_fuse(mlp: MLP) -> bool:
    return isinstance(mlp.activation.function, str) and len(mlp.ups) <= 1 + mlp.activation.gated


class _Kept(NamedTuple):
    """The fused kernels apply the routing weights at the activation, so they never need the experts' outputs."""

    tokens: Tensor
    weights: Tensor
    slot_of_row: Tensor
    sizes: Sequence[int]
    pre: Tensor
    thin: Sequence[Tensor]  # [N, r] for each low-rank update; those of `down` are times the routing weights


class _Taken(NamedTuple):
    """What a piece's backward pass leaves for the weight gradients."""

    grad: Tensor  # [T, H], of the output
    grad_pre: Tensor
    hidden: Tensor  # [N, F], times the routing weights
    grad_thin: Sequence[Tensor]  # [N, r] for each low-rank update


class _Factor(NamedTuple):
    """One side of a weight gradient: each piece's rows or, if `gathered`, the tokens that they come from."""

    pieces: Sequence[Tensor]
    gathered: bool = False


class _Backward(MLPBackward):
    def __init__(self, kernels: Any, kept: Sequence[_Kept], mlp: MLP, wanted: Sequence[bool]) -> None:
        self._kernels, self._kept, self._mlp, self._wanted = kernels, kept, mlp, wanted
        self._taken: list[_Taken] = []

    def take(self, grad: Tensor) -> list[tuple[Tensor, Tensor]]:
        _, weights, slots, sizes, pre, _ = self._kept[len(self._taken)]
        grad_tokens, grad_weights, *rest = self._kernels.mlp_backward(grad, pre, weights, slots, sizes, self._mlp)
        self._taken.append(_Taken(grad, *rest))
        return [(grad_tokens, grad_weights)]

    def weight_grads(self) -> list[Stack | None]:
        mlp, kept, wants = self._mlp, self._kept, iter(self._wanted)
        grad_outputs, grad_pres, hiddens, grad_thins = zip(*self._taken, strict=True)
        thin, grad_thin = zip(*(k.thin for k in kept), strict=True), zip(*grad_thins, strict=True)
        grad_parts = zip(*(grad.chunk(len(mlp.ups), dim=1) for grad in grad_pres), strict=True)
        tokens = _Factor([k.tokens for k in kept], gathered=True)
        sides = [(_Factor(part), tokens) for part in grad_parts]
        sides.append((_Factor(grad_outputs, gathered=True), _Factor(hiddens)))
        results: list[Stack | None] = []
        for projection, (grads, inputs) in zip(mlp.projections, sides, strict=True):
            results.append(self._summed(grads, inputs) if next(wants) else None)
            if projection.bias is not None:
                results.append(self._bias_grad(grads) if next(wants) else None)
            for _ in projection.updates:
                between, grad_between = _Factor(next(thin)), _Factor(next(grad_thin))
                results.append(self._summed(grad_between, inputs) if next(wants) else None)
                # The kernel transposes its first factor, which had better be the thin one.
                results.append(self._summed(between, grads).mT if next(wants) else None)
        return results

    def _bias_grad(self, grads: _Factor) -> Tensor:
        """A bias is a weight whose input is one column: of ones, or for `down` of the routing weights."""
        if grads.gathered:
            columns = [k.weights.reshape(-1, 1).index_select(0, k.slot_of_row).to(k.pre.dtype) for k in self._kept]
        else:
            columns = [grad.new_ones(len(grad), 1) for grad in grads.pieces]
        return self._summed(grads, _Factor(columns)).squeeze(2)

    def _summed(self, left: _Factor, right: _Factor) -> Tensor:
        """Each group's `left.T @ right`, over all pieces."""
        terms = [
            (one, other, kept.sizes, kept.slot_of_row, kept.weights.shape[1])
            for one, other, kept in zip(left.pieces, right.pieces, self._kept, strict=True)
        ]
        return self._kernels.weight_grad(terms, left.gathered, right.gathered)
