"""What the experts compute, as the kernels take it. The letters are those of `indices.py`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.kernels.indices import Groups, TokensPerExpert
from ds_moe_npu.kernels.packed import Packed

# One tensor per expert: a list of them, or one tensor whose first dimension counts the experts. Any strides.
Stack = Tensor | Sequence[Tensor]
# `Backend.grouped_matmul`, or a differentiable one: rows, groups, weight and bias.
Multiply = Callable[[Tensor, Groups, Stack, Stack | None], Tensor]

ELEMENTWISE: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu_squared": lambda x: functional.relu(x).square(),
}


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


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's activation and its relatives, from [N, 2F] to [N, F]. It does its own gating."""

    limit: float
    alpha: float = 1.0
    shift: float = 0.0
    interleaved: bool = field(default=False, kw_only=True)  # the gate is the even columns, and not the first half

    def __call__(self, pre: Tensor) -> Tensor:
        gate, up = (pre[..., ::2], pre[..., 1::2]) if self.interleaved else pre.chunk(2, dim=-1)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        activated = functional.silu(gate) if self.alpha == 1 else gate * torch.sigmoid(gate * self.alpha)
        return (up + self.shift if self.shift else up) * activated


class LoRA(NamedTuple):
    """Adds `scale * b @ a` to each expert's weight, by two thin matmuls. Between them lie its hidden rows [N, r]."""

    a: Tensor  # [G, r, in]
    b: Tensor  # [G, out, r]
    scale: float

    def scaled(self, hidden: Tensor) -> Tensor:
        return hidden if self.scale == 1 else hidden * self.scale


class Projection(NamedTuple):
    """One linear layer of every expert."""

    weight: Stack  # G matrices [out, in]
    bias: Stack | None = None  # G vectors [out]
    loras: tuple[LoRA, ...] = ()
    packed: Packed | None = None  # If given, these are the matrices, and `weight` has only their shape and dtype.

    def __call__(self, rows: Tensor, groups: Groups, multiply: Multiply) -> tuple[Tensor, list[Tensor]]:
        """The output [N, out], and the hidden rows of each LoRA."""
        output, lora_hidden = multiply(rows, groups, self.packed or self.weight, self.bias), []
        for lora in self.loras:
            lora_hidden.append(lora.scaled(multiply(rows, groups, lora.a, None)))
            output = output + multiply(lora_hidden[-1], groups, lora.b, None)
        return output, lora_hidden

    def with_stacks(self, stacks: Iterator) -> "Projection":
        weight, bias = next(stacks), None if self.bias is None else next(stacks)
        loras = self.loras and tuple([LoRA(next(stacks), next(stacks), old.scale) for old in self.loras])
        return Projection(weight, bias, loras, self.packed)


class MLP(NamedTuple):
    """The experts `down(activation(cat([up(x) for up in ups])))`. Two `ups` are a gate and its partner."""

    ups: tuple[Projection, ...]
    down: Projection
    activation: Activation

    @property
    def projections(self) -> tuple[Projection, ...]:
        return *self.ups, self.down

    def stacks(self) -> list[Stack]:
        """Each projection's weight, bias and LoRA factors; `down` last. Weight gradients use this order."""
        stacks: list[Stack] = []
        for weight, bias, loras, _ in (*self.ups, self.down):
            stacks += (weight,) if bias is None else (weight, bias)
            for lora in loras:
                stacks += lora.a, lora.b
        return stacks

    def with_stacks(self, stacks: Iterable[Stack]) -> "MLP":
        """The same MLP with other values, given in the order of `stacks()`."""
        rest = iter(stacks)
        return MLP(tuple([up.with_stacks(rest) for up in self.ups]), self.down.with_stacks(rest), self.activation)

    def to(self, dtype: torch.dtype, *, stack: bool = False) -> "MLP":
        """In the dtype of the tokens. That makes a copy only under autocast, and of wider adapters.

        With `stack`, a list is stacked before its cast. That takes two launches, and not one for each expert.
        """

        def cast(values: Stack) -> Stack:
            if (values if isinstance(values, Tensor) else values[0]).dtype == dtype:
                return values
            return stacked(values).to(dtype) if stack or isinstance(values, Tensor) else [t.to(dtype) for t in values]

        stacks = self.stacks()
        if {(values if isinstance(values, Tensor) else values[0]).dtype for values in stacks} == {dtype}:
            return self
        return self.with_stacks(map(cast, stacks))

    def project_up(self, rows: Tensor, groups: Groups, multiply: Multiply) -> tuple[Tensor, list[Tensor]]:
        """The pre-activation [N, P], and the hidden rows of each LoRA on the way."""
        pre, lora_hidden = self.ups[0](rows, groups, multiply)
        for up in self.ups[1:]:
            part, more = up(rows, groups, multiply)
            pre, lora_hidden = torch.cat([pre, part], dim=1), lora_hidden + more
        return pre, lora_hidden


class Chunk(NamedTuple):
    """Tokens that a rank's experts compute in one go."""

    tokens: Tensor  # [T, H]
    expert_ids: Tensor  # [T, K] local ids, int32 or int64; G or more marks a slot that is dropped, or another rank's
    weights: Tensor  # [T, K] fp32
    tokens_per_expert: TokensPerExpert


class Saved(NamedTuple):
    """What a chunk keeps for the backward pass: its input, its pre-activation, and where its rows lie."""

    tokens_per_expert: Sequence[int] | None  # as in `Groups`. All other fields are tensors
    tokens: Tensor
    expert_ids: Tensor
    weights: Tensor
    groups_on_device: Tensor | None
    row_of_slot: Tensor
    slot_of_row: Tensor | None
    pre: Tensor
    lora_hidden: Sequence[Tensor]  # [N, r] for each LoRA on the up projections


def stacked(stack: Stack) -> Tensor:
    """The stack as one tensor. Copies a list."""
    return stack if isinstance(stack, Tensor) else torch.stack(list(stack))


def matrix_shape(weight: Stack) -> torch.Size:
    """[out, in]."""
    return weight.shape[1:] if isinstance(weight, Tensor) else weight[0].shape
