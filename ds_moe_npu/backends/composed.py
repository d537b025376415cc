"""The experts' MLP, forward and backward, composed from a back end's single kernels.

The routing weights are applied as the rows are summed, and differentiated as that sum is. So they cost no pass of
their own, and nothing is computed twice. The price is that the experts' outputs are saved.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.backends.values import MLP, Groups, Layout, MLPBackward, Piece, Projection, Stack, Stages


class _Kept(NamedTuple):
    piece: Piece
    layout: Layout
    groups: Groups
    stages: Stages


class _Term(NamedTuple):
    """What some rows contribute to the gradients of one projection."""

    grad: Tensor  # [N, out]
    inputs: Callable[[], Tensor]  # [N, in]; tokens are copied to their rows again only if that is needed
    groups: Groups
    thin: Sequence[Tensor]  # [N, r] for each low-rank update
    grad_thin: Sequence[Tensor]


def forward(backend: Any, piece: Piece, mlp: MLP) -> tuple[Tensor, _Kept]:
    groups = Groups.from_host(piece.sizes, piece.tokens.device)
    rows, layout = backend.permute(piece.tokens, piece.keys, piece.sizes)
    stages = mlp.run(rows, groups, backend.grouped_matmul, backend.activate)
    return backend.sum_rows(stages.rows, layout, piece.weights), _Kept(piece, layout, groups, stages)


class Backward(MLPBackward):
    """A weight's gradient is a sum over the pieces. (CANN's accumulating matmul would need it in fp32.)

    For the up projections the pieces are joined, which costs one copy of a gradient, since the tokens are gathered
    anew either way. For `down` they are joined or their products are added, whichever moves fewer bytes.
    """

    def __init__(self, backend: Any, kept: Sequence[_Kept], mlp: MLP, wanted: Sequence[bool]) -> None:
        self._backend, self._kept, self._mlp = backend, kept, mlp
        wants, self._untaken = iter(wanted), iter(kept)
        self._wanted = [[next(wants) for _ in projection.stacks()] for projection in mlp.projections]
        self._terms: list[list[_Term]] = [[] for _ in mlp.projections]
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._joins_ups = all(self._may_join(index) for index in range(len(mlp.ups)))

    def take(self, grad: Tensor) -> list[tuple[Tensor, Tensor]]:
        backend, (piece, layout, groups, stages) = self._backend, next(self._untaken)
        grad_rows, grad_weights = backend.sum_rows_backward(grad, stages.rows, layout, piece.weights)
        grad_hidden = self._through(-1, grad_rows, lambda: stages.hidden, groups, stages.thin[-1])
        grad_pre = backend.activate_backward(grad_hidden, stages.pre, self._mlp.activation)
        if not self._joins_ups:
            rows = functools.cache(lambda: backend.gather_rows(piece.tokens, layout))
            return [(backend.sum_rows(self._through_ups(grad_pre, rows, groups, stages.thin), layout), grad_weights)]
        self._waiting.append((grad_pre, grad_weights))
        return self._take_joined() if len(self._waiting) == len(self._kept) else []

    def weight_grads(self) -> list[Stack | None]:
        down, terms = self._mlp.down.weight, self._terms[-1]
        copied = 2 * sum(down[0].shape) * sum(len(term.grad) for term in terms)
        added = 4 * (len(terms) - 1) * len(down) * down[0].numel()  # written once, and then read and added
        if self._may_join(-1) and copied < added:
            grad, hidden = self._by_group([term.grad for term in terms]), self._by_group([t.inputs() for t in terms])
            terms[:] = [_Term(grad, lambda: hidden, self._all_groups, (), ())]
        grads: list[Stack | None] = []
        for projection, terms, wanted in zip(self._mlp.projections, self._terms, self._wanted, strict=True):
            sums = self._products(projection, terms.pop(), wanted) if terms else [None] * len(wanted)
            while terms:
                for total, part in zip(sums, self._products(projection, terms.pop(), wanted), strict=True):
                    if total is not None:
                        total.add_(part)
            grads += sums
        return grads

    def _take_joined(self) -> list[tuple[Tensor, Tensor]]:
        backend, groups, pieces = self._backend, self._all_groups, [kept.piece for kept in self._kept]
        grad_pre, grad_weights = self._by_group([pre for pre, _ in self._waiting]), [w for _, w in self._waiting]
        self._waiting.clear()
        tokens, keys = _end_to_end([piece.tokens for piece in pieces]), _end_to_end([piece.keys for piece in pieces])
        rows, layout = backend.permute(tokens, keys, groups.sizes)
        grad_rows = self._through_ups(grad_pre, lambda: rows, groups, [()] * len(self._mlp.ups))
        grad_tokens = backend.sum_rows(grad_rows, layout).split([len(piece.tokens) for piece in pieces])
        return list(zip(grad_tokens, grad_weights, strict=True))

    def _through_ups(
        self, grad_pre: Tensor, rows: Callable[[], Tensor], groups: Groups, thin: Sequence[Sequence[Tensor]]
    ) -> Tensor:
        halves = enumerate(grad_pre.chunk(len(self._mlp.ups), dim=1))
        return functools.reduce(Tensor.add_, (self._through(i, half, rows, groups, thin[i]) for i, half in halves))

    def _through(
        self, index: int, grad: Tensor, inputs: Callable[[], Tensor], groups: Groups, thin: Sequence[Tensor]
    ) -> Tensor:
        """The gradient of a projection's input. Its term is noted for `weight_grads`."""
        projection, grad_thin = self._mlp.projections[index], []
        multiply = functools.partial(self._backend.grouped_matmul, backward=True)
        grad_inputs = multiply(grad, groups, projection.weight)
        for update in projection.updates:
            grad_thin.append(update.scaled(multiply(grad, groups, update.second)))
            grad_inputs.add_(multiply(grad_thin[-1], groups, update.first))
        if any(self._wanted[index]):
            self._terms[index].append(_Term(grad, inputs, groups, thin, grad_thin))
        return grad_inputs

    def _products(self, projection: Projection, term: _Term, wanted: Sequence[bool]) -> list[Any]:
        """In the order of `projection.stacks()`."""
        wants, product, groups = iter(wanted), self._backend.grouped_weight_grad, term.groups
        grads = [product(term.grad, term.inputs(), groups) if next(wants) else None]
        if projection.bias is not None:
            grads.append(self._backend.grouped_bias_grad(term.grad, groups) if next(wants) else None)
        for thin, grad_thin in zip(term.thin, term.grad_thin, strict=True):
            grads.append(product(grad_thin, term.inputs(), groups) if next(wants) else None)
            grads.append(product(term.grad, thin, groups) if next(wants) else None)
        return grads

    def _may_join(self, index: int) -> bool:
        """Low-rank factors are so small that adding their gradients costs nothing."""
        return len(self._kept) > 1 and self._wanted[index][0] and not self._mlp.projections[index].updates

    @functools.cached_property
    def _all_groups(self) -> Groups:
        sizes = [sum(group) for group in zip(*(kept.groups.sizes for kept in self._kept), strict=True)]
        return Groups.from_host(sizes, self._kept[0].groups.counts.device)

    def _by_group(self, matrices: Sequence[Tensor]) -> Tensor:
        """The pieces' rows as one matrix, sorted by group and then by piece, in a single copy."""
        runs = (matrix.split(kept.groups.sizes) for matrix, kept in zip(matrices, self._kept, strict=True))
        return torch.cat([run for group in zip(*runs, strict=True) for run in group if len(run)] or [matrices[0]])


def _end_to_end(matrices: Sequence[Tensor]) -> Tensor:
    """As `torch.cat`, but without a copy for neighbours in one buffer, which is how chunks arrive."""
    first = matrices[0]
    neighbours = all(
        left.is_contiguous()
        and right.is_contiguous()
        and left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()
        and left.storage_offset() + left.numel() == right.storage_offset()
        for left, right in itertools.pairwise(matrices)
    )
    if not neighbours:
        return torch.cat(list(matrices))
    return first.as_strided((sum(map(len, matrices)), first.shape[1]), (first.shape[1], 1))
