"""The experts' weights as the inputs of one autograd node, and the way from its gradients back to them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ds_moe_npu.kernels.backward import wanted_parts
from ds_moe_npu.kernels.mlp import MLP, Stack, stacked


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
            grads[index] = leaf.new_zeros(()).expand(getattr(leaf, "ds_shape", leaf.shape))
        return grads


class GroupedExperts(NamedTuple):
    """An `MLP`, and its tensors as the inputs of an autograd node.

    `leaves` keeps the modules' order, as experts that run one by one do; `order.py` says why.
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
