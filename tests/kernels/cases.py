"""Random arguments for the kernels, and float64 loops that say what the results should be."""

import math
from dataclasses import dataclass, field

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from ds_moe_npu.kernels.mlp import MLP, Activation, LoRA, Projection

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Shares of the largest expected value.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}

FUNCTIONS = {
    "silu": lambda x: x * torch.sigmoid(x),
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: torch.where(x > 0, x, 0),
    "relu_squared": lambda x: torch.where(x > 0, x * x, 0),
    torch.sin: torch.sin,
}
MATRIX_LAYOUTS = ["plain", "transposed", "padded", "every other"]

dtypes = st.sampled_from(DTYPES)
seeds = st.integers(0, 2**16)
layouts = st.sampled_from(MATRIX_LAYOUTS)
# Around the widths of vectors and panels.
widths = st.sampled_from([7, 1, 2, 16, 31, 33, 48, 64, 70, 129, 200])
token_counts = st.sampled_from([5, 0, 1, 2, 19, 70, 150])
group_sizes = st.lists(st.sampled_from([3, 0, 1, 6, 7, 13, 32, 33, 37, 44, 51]), min_size=1, max_size=5)
activations = st.builds(Activation, st.sampled_from(list(FUNCTIONS)), st.booleans(), st.booleans())


def examples(count):
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


class Source:
    """Seeded tensors on a device. Whatever lies between the elements of a strided one is NaN."""

    def __init__(self, seed, dtype, device):
        self.generator, self.dtype, self.device = torch.Generator().manual_seed(seed), dtype, device

    def normal(self, *shape, layout="plain", scale=1.0):
        values = (torch.randn(shape, generator=self.generator) * scale).to(self.device, self.dtype)
        if layout == "plain":
            return values
        if layout == "transposed" and len(shape) > 1:
            return values.mT.contiguous().mT
        room = values.new_full((*shape[:-1], 2 * shape[-1] + 1), math.nan)
        return (room[..., 1 : shape[-1] + 1] if layout == "padded" else room[..., 1::2]).copy_(values)

    def stack(self, count, *shape, listed, **options):
        if listed:
            return [torch.nn.Parameter(self.normal(*shape, **options), requires_grad=False) for _ in range(count)]
        return self.normal(count, *shape, **options)

    def weights(self, *shape):
        return (torch.rand(shape, generator=self.generator) + 0.25).to(self.device)

    def ids(self, tokens, choices, groups, dropping=True):
        """Skewed ids that may repeat within a token, and how often each occurs. Of three or more, group 1 is idle."""
        odds = torch.tensor([0.3 * dropping] + [(g != 1 or groups < 3) / (g + 1) for g in range(groups)])
        drawn = torch.multinomial(odds, tokens * choices + 1, replacement=True, generator=self.generator)[1:] - 1
        return drawn.view(tokens, choices).to(self.device), [int((drawn == g).sum()) for g in range(groups)]


@dataclass(frozen=True)
class Form:
    """The shape of a set of experts."""

    hidden: int = 40
    width: int = 24
    experts: int = 4
    activation: Activation = field(default=Activation("silu", gated=True))
    split: bool = True
    biases: tuple = (False, False, False)
    listed: bool = True
    ranks: tuple = ()  # of the LoRAs of every projection
    layout: str = "plain"

    def build(self, source):
        def projection(outputs, inputs, biased):
            options = {"listed": self.listed, "layout": self.layout}
            weight = source.stack(self.experts, outputs, inputs, scale=inputs**-0.5, **options)
            loras = tuple(
                LoRA(
                    source.normal(self.experts, rank, inputs, scale=inputs**-0.5),
                    source.normal(self.experts, outputs, rank, scale=0.3),
                    rank / 2,
                )
                for rank in self.ranks
            )
            return Projection(weight, source.stack(self.experts, outputs, **options) if biased else None, loras)

        halves = 1 + self.activation.gated
        outputs = [self.width] * halves if self.split else [self.width * halves]
        ups = tuple(projection(size, self.hidden, biased) for size, biased in zip(outputs, self.biases, strict=False))
        return MLP(ups, projection(self.hidden, self.width, self.biases[2]), self.activation)


def forward(backend, chunk, mlp, *, keep):
    """The output, and what is saved for the backward pass."""
    mlp = backend.arrange(mlp, chunk.tokens.dtype)
    hidden, saved = backend.mlp_up(chunk, mlp, keep=keep)
    return backend.mlp_down(hidden, saved, mlp), saved


def exact(tensor):
    whole = tensor if isinstance(tensor, torch.Tensor) else torch.stack(list(tensor))
    return whole.detach().cpu().double()


def assert_near(actual, expected, dtype, roundings=1, floor=1e-2):
    """Compare with float64. `floor` is the size of the terms, for results that are small because these cancel."""
    assert actual.shape == expected.shape if isinstance(actual, torch.Tensor) else len(actual) == len(expected)
    assert actual.dtype == dtype if isinstance(actual, torch.Tensor) else all(part.dtype == dtype for part in actual)
    scale = max(float(expected.detach().abs().max()), floor) if expected.numel() else 0
    torch.testing.assert_close(exact(actual), expected.detach(), rtol=0, atol=roundings * TOLERANCE[dtype] * scale)


def soil_allocator(device, *byte_counts):
    """Leave NaN, in every dtype, in the memory that the next results are likely to get."""
    blocks = [torch.full((count,), 255, dtype=torch.uint8, device=device) for count in byte_counts for _ in range(8)]
    del blocks


def as_expert_ids(ids, sizes):
    """Kernels take any number past the groups for a dropped slot."""
    past = len(sizes) + torch.arange(ids.numel(), device=ids.device).view(ids.shape) % 3
    return torch.where(ids < 0, past, ids).int()


def slots_by_group(ids, groups):
    flat = ids.flatten().tolist()
    return [[slot for slot, value in enumerate(flat) if value == group] for group in range(groups)]


def activated(pre, activation):
    function, width = FUNCTIONS[activation.function], pre.shape[1] // 2
    if not activation.gated:
        return function(pre)
    first, second = pre[:, :width], pre[:, width:]
    return first * function(second) if activation.gate_last else function(first) * second


def expected_mlp(tokens, slot_weights, ids, mlp, grad_output, rounded_pre=None):
    """The output, the pre-activation, and the gradients of the tokens, routing weights and each stack.

    A slope that jumps, as ReLU's does, has to be taken at the back end's own `rounded_pre`.
    """
    tokens, slot_weights = exact(tokens).requires_grad_(), exact(slot_weights).requires_grad_()
    stacks = [exact(stack).requires_grad_() for stack in mlp.stacks()]
    layers = mlp.with_stacks(stacks).projections

    def apply(layer, group, rows):
        weight = layer.weight[group] + sum(scale * b[group] @ a[group] for a, b, scale in layer.loras)
        return rows @ weight.T + (0 if layer.bias is None else layer.bias[group])

    output, pres, start = torch.zeros_like(tokens), [], 0
    for group, slots in enumerate(slots_by_group(ids, len(layers[0][0]))):
        slots = torch.tensor(slots, dtype=torch.long)
        owners = slots // ids.shape[1]
        pre = torch.cat([apply(layer, group, tokens[owners]) for layer in layers[:-1]], dim=1)
        pres.append(pre)
        if rounded_pre is not None:
            pre = pre - pre.detach() + exact(rounded_pre[start : start + len(slots)])
        start += len(slots)
        rows = apply(layers[-1], group, activated(pre, mlp.activation))
        output = output.index_add(0, owners, rows * slot_weights.flatten()[slots, None])
    leaves = [tokens, slot_weights, *stacks]
    return output.detach(), torch.cat(pres).detach(), *torch.autograd.grad(output, leaves, exact(grad_output))
