"""The kernels under autograd: a node for each, and how the experts' weights go into any of our nodes.

These nodes serve the public operators and the slower schedules. `dispatch/pipeline.py` has one node for a whole pass.

A *stack* is one weight of all local experts. The *leaves* are the Parameters that the stacks consist of. ZeRO asks two
things of a node that takes them:

- ZeRO-3 frees a gathered Parameter after the forward pass, but a saved view or cast of it would keep the memory in use.
  So `save` keeps the Parameter in its place, and `load` makes the view or cast again.
- ZeRO-2 packs gradients into its buckets as they arrive, and adds up the replicas' buckets unchecked. So
  `deliver_in_order` gives them one order on all ranks. Autograd leaves it to the state of its queue, and replicas can
  be on different paths, for instance while the flops profiler has hooks on rank 0.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.kernels.backward import wanted_parts
from ds_moe_npu.kernels.indices import Groups, Permutation, TokensPerExpert, shape_of
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.kernels.mlp import MLP, Activation, Stack, stacked
from ds_moe_npu.kernels.packed import Packed
from ds_moe_npu.utils.private import TORCH
from ds_moe_npu.utils.validation import check_eager

_SOURCE = "_moe_npu_source"
_FIRST = 2**64 - 1  # autograd runs higher numbers first, and gives this one to every parameter


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a weight, so that `save` can trace the copy back to its Parameter."""
    copy = weight.to(dtype)
    if copy is not weight and _gathered_behind(weight) is not None:
        setattr(copy, _SOURCE, weight)
    return copy


def save(ctx: Any, tensors: Sequence[Tensor | None], weights: Sequence[Tensor] = ()) -> None:
    """Save through autograd, so that checkpointing and offload hooks see everything."""
    ctx.first_weight, ctx.views = len(tensors), {}
    weights = list(weights)
    for index, weight in enumerate(weights):
        if type(weight) is Tensor:  # and not a Parameter
            source = getattr(weight, _SOURCE, weight)
            if (parameter := _gathered_behind(source)) is not None and parameter is not weight:
                offset = source.storage_offset() - parameter.storage_offset()
                weights[index], ctx.views[index] = parameter, (source.shape, source.stride(), offset, weight.dtype)
    ctx.save_for_backward(*tensors, *weights)


def load(ctx: Any) -> tuple[Sequence[Any], list[Tensor]]:
    """The tensors and the weights that `save` was given."""
    check_backward()
    saved = ctx.saved_tensors
    weights = list(saved[ctx.first_weight :])
    for index, (shape, strides, offset, dtype) in ctx.views.items():
        weights[index] = weights[index].as_strided(shape, strides, weights[index].storage_offset() + offset).to(dtype)
    return saved[: ctx.first_weight], weights


def check_backward() -> None:
    """Refuse a backward pass that is itself recorded. Every backward starts with this, or with `load`."""
    check_eager()
    if torch.is_grad_enabled():
        raise NotImplementedError("ds_moe_npu has no gradients of gradients. Run backward without create_graph=True.")


def _gathered_behind(tensor: Tensor) -> Tensor | None:
    """The ZeRO-3 Parameter that this tensor is, or is a view of; otherwise None."""
    base = tensor if type(tensor) is not Tensor or (viewed := TORCH.get("_base", tensor)) is None else viewed
    return base if hasattr(base, "ds_id") else None


class Permute(torch.autograd.Function):
    """`Backend.sort_and_permute`. With `max_rows`, only that many of the sorted rows are kept."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        tokens: Tensor,
        expert_ids: Tensor,
        tokens_per_expert: TokensPerExpert,
        max_rows: int | None = None,
    ) -> tuple[Tensor, Permutation]:
        if max_rows is None:
            rows, permutation = backend.sort_and_permute(tokens, expert_ids, tokens_per_expert)
        else:
            narrow = tokens.new_zeros(len(tokens), 1)
            _, (_, row_of_slot, slot_of_row) = backend.sort_and_permute(narrow, expert_ids, tokens_per_expert)
            permutation = Permutation(max_rows, row_of_slot, None if slot_of_row is None else slot_of_row[:max_rows])
            rows = backend.permute(tokens, permutation)
        ctx.backend = backend
        save(ctx, [permutation.row_of_slot])
        return rows, permutation

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _permutation: None) -> tuple[Tensor | None, ...]:
        (row_of_slot,), _ = load(ctx)
        return None, ctx.backend.unpermute(grad, Permutation(len(grad), row_of_slot)), None, None, None


class Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, permutation: Permutation, rows: Tensor, weights: Tensor | None) -> Tensor:
        ctx.backend, ctx.rows = backend, permutation.rows
        save(ctx, [None if weights is None else rows, weights, *permutation[1:]])
        return backend.unpermute(rows, permutation, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights, *indices), _ = load(ctx)
        permutation = Permutation(ctx.rows, *indices)
        if weights is None:
            return None, None, ctx.backend.permute(grad, permutation), None
        return None, None, *ctx.backend.unpermute_backward(grad, rows, permutation, weights)


class GroupedMatmul(torch.autograd.Function):
    """`weights` is one [G, out, in] tensor, G matrices, or a `Packed`'s two tensors. `bias` is [G, out] or None."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, groups: Groups, rows: Tensor, bias: Tensor | None, *weights: Tensor
    ) -> Tensor:
        ctx.backend, ctx.groups, ctx.is_stacked = backend, groups, weights[0].dim() == 3
        save(ctx, [rows], weights)
        return backend.grouped_matmul(rows, groups, _as_stack(backend, weights, rows.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, groups, ((rows,), weights) = ctx.backend, ctx.groups, load(ctx)
        _, _, wants_rows, wants_bias, *wants_weights = ctx.needs_input_grad
        grad_rows = grad_bias = None
        grad_weights: Sequence[Tensor | None] = [None] * len(weights)
        if wants_rows:
            grad_rows = backend.grouped_matmul(grad, groups, _as_stack(backend, weights, grad.dtype), backward=True)
        if wants_bias:
            grad_bias = backend.grouped_weight_grad(grad, grad.new_ones(len(grad), 1), groups).squeeze(2)
        if any(wants_weights):
            whole = backend.grouped_weight_grad(grad, rows, groups)
            grad_weights = [whole] if ctx.is_stacked else wanted_parts(whole, wants_weights)
        return None, None, grad_rows, grad_bias, *grad_weights


def _as_stack(backend: Backend, weights: Sequence[Tensor], dtype: torch.dtype) -> Stack:
    if weights[0].dtype == torch.uint8:
        return backend.unpack(Packed(*weights), dtype)
    return weights[0] if weights[0].dim() == 3 else weights


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, activation: Activation, pre: Tensor) -> Tensor:
        ctx.backend, ctx.activation = backend, activation
        save(ctx, [pre])
        return backend.activate(pre, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (pre,), _ = load(ctx)
        return None, None, ctx.backend.differentiate(pre, ctx.activation)[1](grad)


def unfused_mlp(backend: Backend, mlp: MLP, rows: Tensor, tokens_per_expert: Sequence[int]) -> Tensor:
    """Run the MLP on sorted rows [N, H], with a node for each kernel. An activation without one runs once, as it is."""

    def multiply(inputs: Tensor, groups: Groups, weight: Stack, bias: Stack | None) -> Tensor:
        matrices = [weight] if isinstance(weight, Tensor) else weight
        if not isinstance(weight, Packed):
            matrices = [cast_weight(matrix, rows.dtype) for matrix in matrices]
        return GroupedMatmul.apply(
            backend, groups, inputs, None if bias is None else stacked(bias).to(rows.dtype), *matrices
        )

    groups, activation = backend.groups(tokens_per_expert, rows.device), mlp.activation
    pre, _ = mlp.project_up(rows, groups, multiply)
    if backend.has_kernel(activation):
        return mlp.down(Activate.apply(backend, activation, pre), groups, multiply)[0]
    return mlp.down(activation(pre).to(rows.dtype), groups, multiply)[0]


@functools.cache
def _accumulator() -> tuple[type, Callable[[Any, int], None]]:
    """The class of the nodes that take the parameters' gradients, and its method that sets a node's number."""
    accumulator = TORCH.get("_functions").AccumulateGrad
    return accumulator, TORCH.get("_set_sequence_nr", accumulator)


def deliver_in_order(output: Tensor) -> Tensor:
    """Make the Parameters of the node behind `output` get their gradients in the order of its inputs."""
    if output.grad_fn is not None:
        accumulator, set_number = _accumulator()
        leaves = [node for node, _ in output.grad_fn.next_functions if type(node) is accumulator]
        for node, number in zip(leaves, range(_FIRST, 0, -1), strict=False):
            set_number(node, number)
    return output


class _Hold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, zeros: bool, rows: Tensor, *parameters: Tensor) -> Tensor:
        ctx.kinds = [(tensor.shape, tensor.dtype, tensor.device) if zeros else None for tensor in parameters]
        return rows.detach()  # and not a view, which nobody could change in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        zeros = (kind and torch.zeros((), dtype=kind[1], device=kind[2]).expand(kind[0]) for kind in ctx.kinds)
        return None, grad, *zeros


def hold_gradients(rows: Tensor, parameters: Iterable[Tensor], *, zeros: bool = False) -> Tensor:
    """Return `rows`, the experts' input, and hold back the `parameters`' gradients until that input has its own.

    Experts that are many autograd nodes then deliver their gradients at once and in order, as one node does. With
    `zeros`, a parameter that was not used gets a gradient too, as ZeRO needs of every replica.
    """
    return deliver_in_order(_Hold.apply(zeros, rows, *(tensor for tensor in parameters if tensor.requires_grad)))


class LeafMap(NamedTuple):
    """Where each of `MLP.stacks()` is among a node's inputs, the leaves. It holds none of the stacks."""

    template: MLP  # with empty stacks
    stacks: tuple[int | Sequence[int], ...]  # the index of a stack that is one tensor, or those of a listed one
    transposed: frozenset[int] = frozenset()  # the leaves that store a weight as [in, out]
    unused: tuple[tuple[int, Tensor], ...] = ()  # the leaves in no stack, such as a bias that is only returned

    def mlp(self, leaves: Sequence[Tensor]) -> MLP:
        """With every weight as [out, in]. The views must not outlive the pass, since ZeRO moves the weights."""
        if self.transposed:
            leaves = [leaf.t() if index in self.transposed else leaf for index, leaf in enumerate(leaves)]
        take = leaves.__getitem__
        return self.template.with_stacks([take(at) if isinstance(at, int) else [*map(take, at)] for at in self.stacks])

    def wanted(self, wants: Sequence[bool]) -> list[bool]:
        """Which stacks need a gradient, given which leaves do."""
        return [wants[at] if isinstance(at, int) else any(map(wants.__getitem__, at)) for at in self.stacks]

    def leaf_grads(self, stacks: Sequence[Stack | None], wants: Sequence[bool]) -> list[Tensor | None]:
        """From one gradient for each stack to one for each leaf. An idle or unused one's is zero, never None."""
        grads: list[Tensor | None] = [None] * len(wants)
        for at, stack in zip(self.stacks, stacks, strict=True):
            if stack is None:
                continue
            if isinstance(at, int):
                grads[at] = stacked(stack)
            else:
                for index, grad in zip(at, wanted_parts(stack, [*map(wants.__getitem__, at)]), strict=True):
                    grads[index] = grad
        for index in self.transposed:
            if (grad := grads[index]) is not None:
                grads[index] = grad.t()
        for index, leaf in self.unused:
            grads[index] = leaf.new_zeros(()).expand(shape_of(leaf))
        return grads


class GroupedExperts(NamedTuple):
    """An `MLP`, and its tensors as the inputs of an autograd node.

    `leaves` keeps the modules' order, so that their gradients arrive as those of experts that run one by one do.
    """

    mlp: MLP
    leaves: tuple[Tensor, ...]
    known_map: LeafMap | None = None  # None if the leaves are `mlp.stacks()` themselves

    @classmethod
    def of(cls, mlp: MLP, leaves: Sequence[Tensor], transposed: Sequence[Tensor] = ()) -> "GroupedExperts":
        """If some of the listed weights are `transposed`, call `oriented` before each use."""
        at = {id(leaf): index for index, leaf in enumerate(leaves)}
        stacks = tuple(at[id(s)] if isinstance(s, Tensor) else tuple(at[id(t)] for t in s) for s in mlp.stacks())
        used = {index for where in stacks for index in ([where] if isinstance(where, int) else where)}
        unused = tuple((index, leaves[index]) for index in at.values() if index not in used)
        leaf_map = LeafMap(
            mlp.with_stacks(itertools.repeat(())), stacks, frozenset(at[id(t)] for t in transposed), unused
        )
        return cls(mlp, tuple(leaves), leaf_map)

    @classmethod
    def of_stacks(cls, mlp: MLP) -> "GroupedExperts":
        """For an MLP each of whose stacks is one tensor."""
        return cls(mlp, tuple(mlp.stacks()))  # type: ignore[arg-type]

    def leaf_map(self) -> LeafMap:
        """Only a backward pass needs it."""
        return self.known_map or LeafMap(self.mlp.with_stacks(itertools.repeat(())), tuple(range(len(self.leaves))))

    def oriented(self) -> "GroupedExperts":
        """With every weight as [out, in]."""
        leaf_map = self.leaf_map()
        return self._replace(mlp=leaf_map.mlp(self.leaves)) if leaf_map.transposed else self
