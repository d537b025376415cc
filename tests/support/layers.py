"""Experts, pairs of layers with equal weights, and one forward and backward pass."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import nn
from torch.nn import functional as F

from ds_moe_npu import NPUMoE
from ds_moe_npu.dispatch import choice
from ds_moe_npu.kernels.cpu import CpuBackend
from ds_moe_npu.kernels.interface import Backend, ChunkPolicy
from tests.support import accelerator

HIDDEN, WIDTH = 8, 12
# With these, neither layer draws random numbers that matter, or drops a token.
PLAIN = {"drop_tokens": False, "use_rts": False, "top2_2nd_expert_sampling": False}


class Gated(nn.Module):
    def __init__(self, hidden=HIDDEN, width=WIDTH, bias=False, act=F.silu):
        super().__init__()
        self.w3, self.w2 = nn.Linear(hidden, width, bias=bias), nn.Linear(width, hidden, bias=bias)
        self.w1, self.act = nn.Linear(hidden, width, bias=bias), act

    def forward(self, x):
        return self.w2(self.w3(x) * self.act(self.w1(x)))


class Clamped(Gated):
    """It asks for its device, so it runs one by one. The clamp shows whether its own forward ran."""

    def forward(self, x):
        x = x.to(x.device)
        return self.w2(self.w3(x).clamp(-0.3, 0.3) * self.act(self.w1(x)))


def two_layer(hidden=HIDDEN, width=WIDTH, bias=True, act=nn.GELU):
    return nn.Sequential(nn.Linear(hidden, width, bias=bias), act(), nn.Linear(width, hidden, bias=bias))


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def experts_of(layer):
    return layer.deepspeed_moe.experts.deepspeed_experts


def spread(layer, first=None):
    """Give expert g weights that depend on g alone, wherever it lives, and the router a skew."""
    first = rank() % layer.ep_size * layer.num_local_experts if first is None else first
    with torch.no_grad():
        for number, module in [(-1, layer.deepspeed_moe.gate), *enumerate(experts_of(layer), start=first)]:
            generator = torch.Generator().manual_seed(1000 + number)
            for parameter in module.parameters():
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.4)
        layer.deepspeed_moe.gate.wg.weight[0] += 0.3
    return layer


def build(cls=NPUMoE, expert=Gated, section=None, hidden=HIDDEN, **arguments):
    torch.manual_seed(0)
    if cls is NPUMoE:
        arguments["config"] = {"moe_npu": section or {}}
    layer = spread(cls(hidden, expert(), **{"num_experts": 4, **arguments})).to(accelerator.device())
    if dist.is_initialized():
        layer.set_deepspeed_parallelism()
    return layer


def tokens(*shape, seed=None):
    generator = torch.Generator().manual_seed(rank() if seed is None else seed)
    return (torch.randn(*shape, HIDDEN, generator=generator) + 0.5).to(accelerator.device())


def steer(layer, x, choices):
    """Tokens like `x` that choose the given experts, under a router that reads the first E features."""
    with torch.no_grad():
        weight = layer.deepspeed_moe.gate.wg.weight
        weight.copy_(torch.eye(*weight.shape))
    x = x.clamp(-1, 1)
    x[torch.arange(len(choices)), choices] = 5
    return x


def bytes_held(tensors):
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


def assert_gradients_hold_nothing_else(module):
    grads = [weight.grad for weight in module.parameters() if weight.grad is not None]
    assert bytes_held(grads) == sum(grad.nbytes for grad in grads) > 0


def step(layer, x, *mask, call=None, input_grad=True, aux=0.3):
    """Everything that one seeded forward and backward pass gives, on the CPU."""
    layer.zero_grad()
    x = x.clone().requires_grad_(input_grad)
    torch.manual_seed(7 + rank())
    output, l_aux, counts = (call or layer)(x, *mask)
    ((output.float() + 1).square().sum() + aux * l_aux).backward()
    grads = {name: parameter.grad for name, parameter in layer.named_parameters()}
    result = {"output": output, "l_aux": l_aux, "counts": counts, "input": x.grad, **grads}
    return {name: None if value is None else value.detach().cpu() for name, value in result.items()}


def assert_same(actual, expected, tolerance=2e-5):
    """Each tensor agrees to within `tolerance` of its largest value."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        scale = float(wanted.abs().max()) if wanted is not None and wanted.numel() else 0
        torch.testing.assert_close(
            actual[name], wanted, rtol=0, atol=tolerance * max(scale, 1), msg=lambda text, name=name: f"{name}: {text}"
        )


def assert_like_stock(x, section=None, **arguments):
    ours = build(section=section, **arguments)
    assert_same(step(ours, x), step(build(MoE, **arguments), x))
    return ours


def on_one_rank(inputs, ep_size, aux=0.3, **arguments):
    """What this rank of `ep_size` should get, worked out without any exchange. `inputs` has every rank's tokens."""
    whole = build(**arguments)
    results = [step(whole, x, aux=aux) for x in inputs]
    prefix, local = "deepspeed_moe.experts.deepspeed_experts.", whole.num_experts // ep_size
    expected = {name: value for name, value in results[rank()].items() if not name.startswith(prefix)}
    for index in range(local):
        for name, _ in experts_of(whole)[0].named_parameters():
            key = f"{prefix}{rank() * local + index}.{name}"
            expected[f"{prefix}{index}.{name}"] = sum(result[key] for result in results)
    return expected


@contextlib.contextmanager
def chunked(chunks):
    """Pipeline in this many chunks, which small batches would not earn."""
    with mock.patch.object(choice, "_affordable_chunks", return_value=chunks):
        yield


@contextlib.contextmanager
def cut(own_first):
    """Every back end computes a rank's own tokens first, or sends them with the others."""
    with (
        mock.patch.object(Backend, "chunk_policy", return_value=ChunkPolicy(2, own_first)),
        mock.patch.object(CpuBackend, "chunk_policy", Backend.chunk_policy),
    ):
        yield


@contextlib.contextmanager
def lending_from(rows):
    """Every back end lends an expert for this many rows, which small batches would not earn."""
    with mock.patch.object(Backend, "min_loan", rows), mock.patch.object(CpuBackend, "min_loan", rows):
        yield
