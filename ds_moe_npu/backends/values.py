"""The values that kernels take.

Letters: T tokens, K choices per token, H hidden size, F expert width, G groups (experts), N rows.
A *slot* is one choice of one token, numbered `t * K + k`. A *row* is a kept slot, in the order of the groups.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# One tensor per group: a list of them, or one tensor whose first dimension counts the groups. Any strides.
Stack = Tensor | Sequence[Tensor]

ELEMENTWISE: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu_squared": lambda x: functional.relu(x).square(),
}


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy that does not wait for the device, as one from memory that is not pinned would."""
    tensor = torch.from_numpy(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Groups(NamedTuple):
    """How many consecutive rows each group has, known on the host and on the device, so no kernel has to wait."""

    sizes: tuple[int, ...]
    counts: Tensor  # [G] int64, equal to `sizes`, on the rows' device

    @classmethod
    def from_host(cls, sizes: Sequence[int], device: torch.device) -> "Groups":
        return cls(tuple(sizes), to_device(np.array(sizes, np.int64), device))


class Layout(NamedTuple):
    """Slots sorted stably by group. Forward and backward are both gathers, so neither needs atomics."""

    rows: int  # N
    row_of_slot: Tensor  # [T, K] int32, a permutation of the slots; N or more marks a dropped slot
    inverse: Tensor | None = None  # of that permutation, as far as N. A back end that can do without it leaves it out

    @property
    def slot_of_row(self) -> Tensor:
        """[N] int32."""
        if self.inverse is not None:
            return self.inverse
        slots = torch.arange(self.row_of_slot.numel(), dtype=torch.int32, device=self.row_of_slot.device)
        return torch.empty_like(slots).scatter_(0, self.row_of_slot.flatten().long(), slots)[: self.rows]


class Activation(NamedTuple):
    """What turns a pre-activation [N, P] into the hidden rows [N, F].

    `function` is a key of `ELEMENTWISE`, or any pure row-wise function. If `gated`, P is 2F: the function is
    applied to one half, the gate, and multiplies the other. The gate is the first half unless `gate_last`.
    """

    function: str | Callable[[Tensor], Tensor]
    gated: bool = False
    gate_last: bool = False

    def __call__(self, pre: Tensor) -> Tensor:
        function = ELEMENTWISE[self.function] if isinstance(self.function, str) else self.function
        if not self.gated:
            return function(pre)
        first, second = pre.chunk(2, dim=-1)
        return function(second) * first if self.gate_last else function(first) * second


# `Backend.grouped_matmul`, or a differentiable one: rows, groups, weight and bias.
Multiply = Callable[[Tensor, Groups, Stack, Stack | None], Tensor]


class Update(NamedTuple):
    """A low-rank term `scale * second @ first` of each expert's weight. It takes two thin matmuls."""

    first: Tensor  # [G, r, in]
    second: Tensor  # [G, out, r]
    scale: float

    def scaled(self, thin: Tensor) -> Tensor:
        return thin if self.scale == 1 else thin * self.scale


class Projection(NamedTuple):
    """One linear layer of every expert."""

    weight: Stack  # G matrices [out, in]
    bias: Stack | None = None  # G vectors [out]
    updates: tuple[Update, ...] = ()

    def stacks(self) -> list[Stack]:
        factors = (factor for update in self.updates for factor in (update.first, update.second))
        return [self.weight, *([] if self.bias is None else [self.bias]), *factors]

    def with_stacks(self, stacks: Iterator) -> "Projection":
        weight, bias = next(stacks), None if self.bias is None else next(stacks)
        return Projection(weight, bias, tuple(Update(next(stacks), next(stacks), old.scale) for old in self.updates))

    def run(self, rows: Tensor, groups: Groups, multiply: Multiply) -> tuple[Tensor, list[Tensor]]:
        """The output [N, out], and what lies between the factors of each update, [N, r]."""
        output = multiply(rows, groups, self.weight, self.bias)
        thin = [update.scaled(multiply(rows, groups, update.first, None)) for update in self.updates]
        for update, between in zip(self.updates, thin, strict=True):
            output = output + multiply(between, groups, update.second, None)
        return output, thin


class Stages(NamedTuple):
    """What an `MLP` makes of its rows."""

    pre: Tensor  # [N, P]
    hidden: Tensor  # [N, F]
    rows: Tensor  # [N, H], the output
    thin: list[list[Tensor]]  # for each projection, as `Projection.run` gives it


class MLP(NamedTuple):
    """The experts `down(activation(cat([up(x) for up in ups])))`. Two `ups` are a gate and its partner."""

    ups: tuple[Projection, ...]
    down: Projection
    activation: Activation

    @property
    def projections(self) -> tuple[Projection, ...]:
        return *self.ups, self.down

    def stacks(self) -> list[Stack]:
        """Each projection's weight, bias and low-rank factors; `down` last. Weight gradients use this order."""
        return [stack for projection in self.projections for stack in projection.stacks()]

    def with_stacks(self, stacks: Iterable[Stack]) -> "MLP":
        """The same form with other values, given in the order of `stacks()`."""
        rest = iter(stacks)
        *ups, down = (projection.with_stacks(rest) for projection in self.projections)
        return MLP(tuple(ups), down, self.activation)

    def run(
        self, rows: Tensor, groups: Groups, multiply: Multiply, activate: Callable[[Tensor, Activation], Tensor]
    ) -> Stages:
        """The one definition of the MLP as separate steps, for rows that are sorted by expert."""
        parts, thin = zip(*(up.run(rows, groups, multiply) for up in self.ups), strict=True)
        pre = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        hidden = activate(pre, self.activation)
        output, thin_down = self.down.run(hidden, groups, multiply)
        return Stages(pre, hidden, output, [*thin, thin_down])


class Piece(NamedTuple):
    """Tokens that a rank's experts compute in one go."""

    tokens: Tensor  # [T, H]
    keys: Tensor  # [T, K] int32 local expert ids; G or more marks a slot that is dropped, or another rank's
    weights: Tensor  # [T, K] fp32
    sizes: Sequence[int]  # how many slots each of the G experts has


class MLPBackward(ABC):
    """The backward pass of an `MLP` over its pieces, whose gradients arrive one after another."""

    @abstractmethod
    def take(self, grad: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Take the gradient of the next piece's output.

        Returns the gradients of the tokens and of the routing weights, for each piece that is finished by this call.
        Pieces finish in order, with the last call at the latest.
        """

    @abstractmethod
    def weight_grads(self) -> list[Stack | None]:
        """After the last piece: the gradient of each of `MLP.stacks()` that is wanted."""


def stacked(stack: Stack) -> Tensor:
    """The stack as one tensor. Copies a list."""
    return stack if isinstance(stack, Tensor) else torch.stack(list(stack))


def count_bins(bins: Tensor, size: int) -> Tensor:
    """How often each of 0 .. size - 1 occurs in int64 `bins`, as int32. Unlike `bincount`, it never waits."""
    # Ascend adds int32 on its vector cores, but int64 on a slow auxiliary CPU.
    totals, ones = bins.new_zeros(size, dtype=torch.int32), bins.new_ones(bins.numel(), dtype=torch.int32)
    return totals.scatter_add_(0, bins.reshape(-1), ones)


def count_ids(ids: Tensor, size: int) -> Tensor:
    """The same for expert ids, as int64; -1 is ignored."""
    return count_bins(ids.long() + 1, size + 1)[1:].long()


def keys_of(ids: Tensor, groups: int) -> Tensor:
    """int32 `ids` as the kernels take them: a dropped slot's key lies past the groups, and is not negative."""
    return ids.masked_fill(ids < 0, groups)


def ids_of_rows(groups: Groups) -> Tensor:
    """Each row's group, [N]."""
    # Older torch_npu has no kernel for the form with counts alone, and takes an output size of 0 for "unknown".
    ids, rows = torch.arange(len(groups.sizes), device=groups.counts.device), sum(groups.sizes)
    return ids.repeat_interleave(groups.counts, output_size=rows) if rows else ids[:0]


def bias_rows(bias: Stack, groups: Groups) -> Tensor:
    """Each row's bias, [N, out]."""
    return stacked(bias).index_select(0, ids_of_rows(groups))
