"""The backward pass of the experts' MLP, composed from a back end's single kernels.

A token's output is the sum of `weight * down(hidden)` over its choices. As `down` is linear, the routing weight may as
well multiply the hidden rows. So its gradient comes from F-wide values, and the experts' outputs are never needed. The
hidden rows are computed again from the pre-activation.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.kernels.indices import Groups, Permutation, interleave
from ds_moe_npu.kernels.mlp import MLP, Projection, Saved, Stack, matrix_shape, stacked


class MLPBackward(ABC):
    """The backward pass of an `MLP` over its chunks, whose gradients arrive one after another."""

    @abstractmethod
    def input_grads(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """From the gradient of the next chunk's output to those of its tokens and of its routing weights."""

    @abstractmethod
    def weight_grads(self) -> list[Stack | None]:
        """After the last chunk: the gradient of each of `MLP.stacks()` that is wanted."""


class _Term(NamedTuple):
    """What one chunk contributes to the weight gradients of one projection."""

    groups: Groups
    grad: Tensor  # [N, out]
    grad_lora_hidden: Sequence[Tensor]  # [N, r] for each LoRA
    lora_hidden: Sequence[Tensor] = ()
    inputs: Any = None  # [N, in], if a gradient needs them
    bias_inputs: Tensor | None = None  # [N, 1]; None stands for ones


class ComposedBackward(MLPBackward):
    """The backward pass for any back end that has no fused one.

    A weight's gradient is a sum over the chunks, and CANN's accumulating matmul would need it in fp32. So the up
    projections join their chunks, which costs one copy of a gradient, since the tokens are permuted anew either way.
    `down` joins them or adds their products, whichever moves fewer bytes.
    """

    def __init__(self, backend: Any, saved: Sequence[Saved], mlp: MLP, wanted: Sequence[bool]) -> None:
        self._backend, self._saved, self._mlp = backend, saved, backend.arrange(mlp, saved[0].pre.dtype)
        # A gate and its partner that `arrange` has made one matrix have neither bias nor LoRA.
        self._wanted_halves = wanted[:2] if len(self._mlp.ups) < len(mlp.ups) else None
        wants = iter([any(self._wanted_halves), *wanted[2:]] if self._wanted_halves else wanted)
        self._wanted: list[list[bool]] = []
        for _, bias, loras, _ in self._mlp.projections:
            self._wanted.append(list(itertools.islice(wants, 1 + (bias is not None) + 2 * len(loras))))
        self._terms: list[list[_Term]] = [[] for _ in self._wanted]
        self._unfinished = iter(saved)

    def input_grads(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        backend, mlp, saved = self._backend, self._mlp, next(self._unfinished)
        groups = Groups(saved.tokens_per_expert, saved.groups_on_device)
        permutation = Permutation(len(saved.pre), saved.row_of_slot, saved.slot_of_row)
        grad_pre, routing_grad = self._down_backward(backend.permute(grad, permutation), saved, groups, permutation)

        grad_rows, lora_hidden = None, iter(saved.lora_hidden)
        for index, (up, part) in enumerate(zip(mlp.ups, grad_pre.chunk(len(mlp.ups), dim=1), strict=True)):
            grad_part, grad_lora_hidden = self._projection_backward(up, part, groups)
            grad_rows = grad_part if grad_rows is None else grad_rows.add_(grad_part)
            term = _Term(groups, part, grad_lora_hidden, list(itertools.islice(lora_hidden, len(up.loras))))
            if any(self._wanted[index]):
                self._terms[index].append(term)
        return backend.unpermute(grad_rows, permutation), routing_grad

    def weight_grads(self) -> list[Stack | None]:
        down = self._down_grads()  # first, since its terms take the most memory
        ups: Sequence[Any] = self._up_grads()
        if self._wanted_halves:
            ups = (
                wanted_parts(ups[0].chunk(2, dim=1), self._wanted_halves) if any(self._wanted_halves) else [None, None]
            )
        return [*ups, *down]

    def _down_backward(
        self, grad: Tensor, saved: Saved, groups: Groups, permutation: Permutation
    ) -> tuple[Tensor, Tensor]:
        """From the output's gradient, permuted, to those of the pre-activation and of the routing weights."""
        backend, down, wanted = self._backend, self._mlp.down, any(self._wanted[-1])
        grad_hidden, grad_lora_hidden = self._projection_backward(down, grad, groups)
        grad_pre, routing_grad, hidden = backend.weighted_activate_backward(
            grad_hidden, saved.pre, self._mlp.activation, permutation, saved.weights, wanted
        )
        row_weights = None
        if down.bias is not None:  # it is weighted too, so it acts as a matrix whose input is the routing weight
            by_slot = permutation.slot_by_slot()
            dots = backend.unpermute(backend.grouped_matmul(grad, groups, stacked(down.bias)[:, None]), by_slot)
            routing_grad = routing_grad + dots.view(routing_grad.shape)
            row_weights = backend.permute(saved.weights.reshape(-1, 1).to(grad.dtype), by_slot) if wanted else None
        if wanted:
            lora_hidden = [lora.scaled(backend.grouped_matmul(hidden, groups, lora.a)) for lora in down.loras]
            self._terms[-1].append(_Term(groups, grad, grad_lora_hidden, lora_hidden, hidden, row_weights))
        return grad_pre, routing_grad

    def _projection_backward(self, projection: Projection, grad: Tensor, groups: Groups) -> tuple[Tensor, list[Tensor]]:
        """From the gradient of a projection's output to those of its input and of each LoRA's hidden rows."""
        multiply, grad_lora_hidden = self._backend.grouped_matmul, []
        grad_inputs = multiply(grad, groups, projection.weight, backward=True)
        for lora in projection.loras:
            grad_lora_hidden.append(lora.scaled(multiply(grad, groups, lora.b, backward=True)))
            grad_inputs.add_(multiply(grad_lora_hidden[-1], groups, lora.a, backward=True))
        return grad_inputs, grad_lora_hidden

    def _down_grads(self) -> list[Tensor | None]:
        down, terms = self._mlp.down, self._terms[-1]
        if len(terms) > 1 and self._wanted[-1][0] and not down.loras:
            shape = matrix_shape(down.weight)
            copied = 2 * sum(shape) * sum([len(term.grad) for term in terms])
            added = 4 * (len(terms) - 1) * len(down.weight) * shape.numel()  # written once, and then read and added
            if copied < added:
                terms[:] = [self._joined(terms)]
        return self._summed(down, terms, self._wanted[-1])

    def _up_grads(self) -> list[Tensor | None]:
        backend, saved, ups = self._backend, self._saved, self._mlp.ups
        up_terms, up_wanted = self._terms[:-1], self._wanted[:-1]
        rows: Sequence[Tensor] = []
        if len(saved) > 1 and all(wanted[0] and not up.loras for up, wanted in zip(ups, up_wanted, strict=True)):
            for terms in up_terms:
                terms[:] = [self._joined(terms)]
            _, tokens, expert_ids, *_ = zip(*saved, strict=True)
            counts = up_terms[0][0].groups.tokens_per_expert
            rows = [backend.sort_and_permute(_concatenated(tokens), _concatenated(expert_ids), counts)[0]]
        elif any(up_terms):
            rows = [backend.permute(s.tokens, Permutation(len(s.pre), s.row_of_slot, s.slot_of_row)) for s in saved]
        grads = []
        for up, terms, wanted in zip(ups, up_terms, up_wanted, strict=True):
            terms[:] = [term._replace(inputs=inputs) for term, inputs in zip(terms, rows, strict=False)]
            grads += self._summed(up, terms, wanted)
        return grads

    def _summed(self, projection: Projection, terms: list[_Term], wanted: Sequence[bool]) -> list[Tensor | None]:
        """The gradients of a projection's stacks. It empties `terms`, so that their memory is free."""
        totals: list[Tensor | None] = [None] * len(wanted)
        while terms:
            term = terms.pop()
            for index, (left, right) in enumerate(_factors(projection, term)):
                if wanted[index]:
                    right = left.new_ones(len(left), 1) if right is None else right
                    product, total = self._backend.grouped_weight_grad(left, right, term.groups), totals[index]
                    totals[index] = product if total is None else total.add_(product)
        if projection.bias is not None and totals[1] is not None:
            totals[1] = totals[1].squeeze(2)
        return totals

    def _joined(self, terms: Sequence[_Term]) -> _Term:
        """The terms of a projection without LoRA as one, whose rows are sorted by expert and then by chunk."""
        groups, grads, _, _, inputs, bias_inputs = zip(*terms, strict=True)
        counts = [each.tokens_per_expert for each in groups]
        joined = [None if parts[0] is None else interleave(parts, counts) for parts in (inputs, bias_inputs)]
        totals = list(map(sum, zip(*counts, strict=True)))
        return _Term(self._backend.groups(totals, grads[0].device), interleave(grads, counts), (), (), *joined)


def wanted_parts(grads: Stack, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
    """Split gradients into views; or into copies if some parts are frozen, which a view would keep in memory."""
    if all(wanted):
        return list(grads)
    return [grads[index].clone() if wants else None for index, wants in enumerate(wanted)]


def _factors(projection: Projection, term: _Term) -> list[tuple[Tensor, Tensor | None]]:
    """For each of the projection's stacks, the two matrices whose product is its gradient."""
    factors: list[tuple[Tensor, Tensor | None]] = [(term.grad, term.inputs)]
    if projection.bias is not None:
        factors.append((term.grad, term.bias_inputs))
    for hidden, grad_hidden in zip(term.lora_hidden, term.grad_lora_hidden, strict=True):
        factors += (grad_hidden, term.inputs), (term.grad, hidden)
    return factors


def _concatenated(matrices: Sequence[Tensor]) -> Tensor:
    """As `torch.cat`, but without a copy for neighbours in one buffer, which is how chunks arrive."""
    for left, right in itertools.pairwise(matrices):
        in_one_buffer = left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()
        adjacent = left.storage_offset() + left.numel() == right.storage_offset()
        if not (in_one_buffer and adjacent and left.is_contiguous() and right.is_contiguous()):
            return torch.cat(list(matrices))
    width = matrices[0].shape[1]
    return matrices[0].as_strided((sum(map(len, matrices)), width), (width, 1))
