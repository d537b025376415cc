"""Experts as pre-training code writes them take the grouped path, and those that only look like them do not."""

from functools import partial

import pytest
import torch
from deepspeed.moe.layer import MoE
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from torch import nn
from torch.nn import functional as F

from ds_moe_npu import NPUExperts, NPUMoE
from tests.support.layers import (
    HIDDEN,
    PLAIN,
    WIDTH,
    Gated,
    assert_like_stock,
    assert_same,
    build,
    chunked,
    experts_of,
    step,
    tokens,
    two_layer,
)
from tests.support.megatron import InputMajor, MegatronMLP, scripted
from tests.support.training import Model, ds_config, outcome, start, train


class Written(nn.Module):
    """`function` takes the input, the two linear layers, and nothing else."""

    def __init__(self, function, halves=1):
        super().__init__()
        self.up, self.down, self.function = nn.Linear(HIDDEN, halves * WIDTH), nn.Linear(WIDTH, HIDDEN), function

    def forward(self, x):
        return self.function(x, self.up, self.down)


def around(activation, halves=1):
    return partial(Written, lambda x, up, down: down(activation(up(x))), halves)


def function(forward, backward):
    """The `apply` of an `autograd.Function`. `backward` takes the gradient and the inputs."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(*inputs):
            return forward(*inputs)

        @staticmethod
        def setup_context(ctx, inputs, _output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Custom.apply


def projecting(backward):
    project = function(F.linear, backward)
    return partial(Written, lambda x, up, down: down(F.gelu(project(x, up.weight) + up.bias)))


def weight_grad(grad, x):
    return grad.flatten(0, -2).T @ x.flatten(0, -2)


def silu_slope(x):
    return torch.sigmoid(x) * (1 + x * (1 - torch.sigmoid(x)))


def swiglu(pre):
    return F.silu(pre[..., :WIDTH]) * pre[..., WIDTH:]


def swiglu_backward(grad, pre):
    gate, up = pre.chunk(2, -1)
    return torch.cat([grad * up * silu_slope(gate), grad * F.silu(gate)], -1)


def flattened(x, up, down):
    first, second, third, hidden = x.shape
    pre = x.reshape(first * second * third, hidden) @ up.weight.T
    pre += up.bias
    return down(pre.relu_()).view(x.shape)


def clamped_halves(pre):
    gate, up = pre[..., ::2].clamp(max=0.7), pre[..., 1::2].clamp(-0.7, 0.7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def changed_through_a_view(pre):
    pre[..., :3].mul_(2)
    return F.silu(pre)


def branching(x):
    return F.silu(x) if x.size(2) < 10**6 else x


def unseen(pre):
    with torch._C.DisableTorchFunction():  # as a C++ extension would be
        pre.clamp_(-0.3, 0.3)
    return F.silu(pre)


OWN = "MLP, its own activation"
GROUPED = {
    "bias-GELU": (MegatronMLP, "two-layer MLP, gelu_tanh, with bias"),
    "SwiGLU": (partial(MegatronMLP, swiglu=True, bias=False), "fused gated MLP, silu)"),
    "SwiGLU with bias": (partial(MegatronMLP, swiglu=True), "fused gated MLP, silu, with bias"),
    "flattened, in place": (partial(Written, flattened), "two-layer MLP, relu, with bias"),
    "linear function": (projecting(lambda g, x, w: (g @ w, weight_grad(g, x))), "two-layer MLP, gelu, with bias"),
    "gated function": (around(function(swiglu, swiglu_backward), 2), "fused gated MLP, silu, with bias"),
    "quick-GELU": (partial(Gated, act=lambda x: x * torch.sigmoid(1.702 * x)), OWN),
    "clamp": (partial(Gated, act=lambda x: F.silu(x.clamp(max=0.3))), OWN),
    "clamp beyond all values": (around(lambda x: F.silu(F.hardtanh(x, -1e35, 1e35))), OWN),
    "nearly SiLU": (partial(Gated, act=lambda x: F.silu(1e6 * torch.tanh(x / 1e6))), OWN),
    "interleaved and clamped": (around(clamped_halves, 2), OWN),
    "reflected operators": (around(lambda x: (1 - x) * (2 / (3 + x**2)) - x / 4), OWN),
    "changed below Python": (around(unseen), OWN),
    "whole slices": (around(lambda x: F.silu(x[:, :, :, :WIDTH]) * x[:, :, :, WIDTH:], 2), "fused gated MLP, silu"),
    "no activation": (around(lambda x: x), OWN),
}
NOT_SHOWN = "whose backward is not shown to be the derivative"
ONE_BY_ONE = {
    "straight-through": (around(function(F.silu, lambda g, x: g)), NOT_SHOWN),
    "clipped gradient": (around(function(F.silu, lambda g, x: g.clamp(-1e30, 1e30) * silu_slope(x))), NOT_SHOWN),
    "softly clipped": (around(function(F.silu, lambda g, x: 1e9 * torch.tanh(g / 1e9) * silu_slope(x))), NOT_SHOWN),
    "scaled weight gradient": (projecting(lambda g, x, w: (g @ w, weight_grad(g, x) * 1.001)), NOT_SHOWN),
    "weight decay": (projecting(lambda g, x, w: (g @ w, weight_grad(g, x) + 0.1 * w)), NOT_SHOWN),
    "no weight gradient": (projecting(lambda g, x, w: (g @ w, None)), "gives an argument no gradient"),
    "main_grad": (
        projecting(lambda g, x, w: (g @ w, None if hasattr(w, "main_grad") else weight_grad(g, x))),
        "asks a tensor for main_grad",
    ),
    "weight that is no argument": (
        partial(Written, lambda x, up, down: down(F.gelu(function(up, lambda g, _: g @ up.weight)(x)))),
        "not among its arguments",
    ),
    "scripted branch": (around(scripted(branching)), "has a scripted function that is more than arithmetic"),
    "changed through a view": (around(changed_through_a_view), "changed through a view"),
    "scaled by the rows": (around(lambda x: F.silu(x) * (x.shape[2] > 0)), "depends on the shape of its input"),
    "split along the rows": (around(lambda x: F.silu(x.chunk(1, dim=2)[0])), "uses chunk in a way"),
    "view across rows": (around(lambda x: F.silu(x.view(-1, WIDTH // 2)).view(x.shape)), "uses view in a way"),
    "bias after the activation": (
        partial(Written, lambda x, up, down: down(F.gelu(F.linear(x, up.weight)) + up.bias)),
        "has a Parameter in its activation",
    ),
    "scaled bias": (
        partial(Written, lambda x, up, down: down(F.gelu(torch.add(F.linear(x, up.weight), up.bias, alpha=2)))),
        "has a Parameter in its activation",
    ),
    "bias for one of two uses": (
        partial(Written, lambda x, up, down: down((pre := F.linear(x, up.weight)) * F.silu(pre + up.bias))),
        "one weight in several places",
    ),
}


def with_zeros(result, like):
    """A Parameter that takes no part gets nothing from stock, and zeros from us."""
    return {name: torch.zeros_like(like[name]) if value is None else value for name, value in result.items()}


@pytest.mark.parametrize("name", GROUPED)
def test_expert_takes_the_grouped_path(backend_name, name):
    expert, form = GROUPED[name]
    ours = assert_like_stock(tokens(21), {"backend": backend_name}, expert=expert, k=2)
    assert f"experts: grouped matmul ({form}" in ours.explain()


@pytest.mark.parametrize("name", ONE_BY_ONE)
def test_lookalike_runs_as_it_is(name):
    expert, cause = ONE_BY_ONE[name]
    ours = build(expert=expert, k=2, **PLAIN)
    assert "one by one" in ours.explain()
    assert cause in ours.explain()
    result = step(ours, tokens(21))
    assert_same(result, with_zeros(step(build(MoE, expert=expert, k=2, **PLAIN), tokens(21)), result))


@pytest.mark.parametrize("expert", [partial(MegatronMLP, returns_bias=True), InputMajor])
@pytest.mark.parametrize("hooked", [False, True])
def test_returned_bias_is_not_added_and_gets_a_zero_gradient(backend_name, expert, hooked):
    ours, stock = build(section={"backend": backend_name}, expert=expert, k=2), build(MoE, expert=expert, k=2)
    assert "experts: grouped matmul" in ours.explain()
    if hooked:
        ours.deepspeed_moe.experts.register_forward_hook(lambda *_: None)
    for _ in range(2):
        result, expected = step(ours, tokens(21)), step(stock, tokens(21))
        assert sum(value is None for value in expected.values()) == 4
        assert_same(result, with_zeros(expected, result))
        for weight in (*experts_of(ours).parameters(), *experts_of(stock).parameters()):
            weight.data = weight.data * 0.5  # as ZeRO moves it


def test_own_activation_keeps_its_fp32():
    """In bf16, adding 256 would round the rest away."""
    layer = build(expert=around(lambda x: ((x.float() + 256) - 256).type_as(x)), num_experts=1, **PLAIN)
    expected = layer(tokens(21))[0]
    assert OWN in layer.bfloat16().explain()
    assert_same({"output": layer(tokens(21).bfloat16())[0].float()}, {"output": expected.detach()}, 2e-2)


DEFERRED = []


def test_weight_gradient_that_is_put_off_does_not_reach_the_weights_from_the_probe():
    """Megatron-DeepSpeed's zero-bubble pipeline queues it."""
    layer = build(expert=projecting(lambda g, x, w: (g @ w, DEFERRED.append((g, x, w)))))
    assert "gives an argument no gradient" in layer.explain()
    assert DEFERRED
    while DEFERRED:
        grad, x, weight = DEFERRED.pop()
        weight.grad = weight_grad(grad, x)
    assert all(weight.grad is None for weight in layer.parameters())


def written_silu(x):
    return x * torch.sigmoid(x)


def test_scripted_function_that_torch_has_optimised_takes_the_grouped_path():
    activation = scripted(written_silu)
    for _ in range(5):
        activation(tokens(3).requires_grad_()).sum().backward()
    assert (
        "split gated MLP, silu"
        in assert_like_stock(tokens(21), expert=lambda: Gated(act=lambda x: activation(x))).explain()
    )


@pytest.mark.parametrize("expert", [Gated, partial(two_layer, act=partial(nn.ReLU, inplace=True))])
def test_linear_function_of_zero3_takes_the_grouped_path(monkeypatch, expert):
    """An engine puts it in place for the whole process."""
    expected = step(build(MoE, expert=expert, k=2), tokens(21))
    monkeypatch.setattr(F, "linear", zero3_linear_wrap)
    layer = build(expert=expert, k=2)
    assert "grouped matmul" in layer.explain()
    assert_same(step(layer, tokens(21)), expected)


TRAINED = {"bias-GELU": MegatronMLP, "SwiGLU": partial(MegatronMLP, swiglu=True), "input-major": InputMajor}


def train_both(name):
    results = []
    for cls in (MoE, NPUMoE):
        engine = start(Model(cls, expert=TRAINED[name], ep_size=2), ds_config(2))
        with chunked(2):
            results.append(outcome(engine, train(engine)))
    assert_same(results[1], results[0])
    return engine.module.blocks[0].moe.explain()


@pytest.mark.parametrize("name", TRAINED)
def test_three_steps_on_four_ranks_match_stock(ranks, name):
    for text in ranks(4, train_both, name):
        assert "experts: grouped matmul" in text
        assert "schedule: pipelined" in text


def test_expert_that_asks_a_weight_for_a_private_attribute_follows_stock():
    expert = partial(Written, lambda x, up, down: down(F.gelu(up(x)) * getattr(up.weight, "_multiplier", 1.0)))
    layers = [build(cls, expert=expert, k=2, **PLAIN) for cls in (NPUMoE, MoE)]
    for each in (*experts_of(layers[0]), *experts_of(layers[1])):
        each.up.weight._multiplier = 2.0
    torch.testing.assert_close(*(layer(tokens(21))[0] for layer in layers))


def test_weight_is_a_parameter_in_the_trace():
    expert = partial(Written, lambda x, up, down: down(F.gelu(up(x)) * (1 + isinstance(up.weight, nn.Parameter))))
    assert "grouped matmul" in assert_like_stock(tokens(21), expert=expert, k=2).explain()


@pytest.mark.filterwarnings("ignore:.*float64")
@pytest.mark.parametrize(
    "is_special",
    [lambda _: torch.is_inference_mode_enabled(), lambda x: x.dtype == torch.float64],
    ids=["mode", "dtype"],
)
def test_expert_that_differs_in_inference_mode_or_float64_computes_what_it_says(is_special):
    experts = NPUExperts(around(lambda x: F.relu(x) if is_special(x) else F.silu(x))()).double()
    rows = torch.randn(5, HIDDEN, dtype=torch.float64)
    with torch.inference_mode():
        torch.testing.assert_close(experts(rows, [5]), experts.deepspeed_experts[0](rows))


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, up, down: down(F.gelu(up(x))).float(),
        lambda x, up, down: down(F.gelu(up(x)) * (2 if type(x) is torch.Tensor else 1)),
    ],
    ids=["returns fp32", "compares a class"],
)
def test_expert_whose_trace_would_mislead_computes_what_it_says(compute):
    experts, rows = NPUExperts(Written(compute)).bfloat16(), torch.randn(5, HIDDEN).bfloat16()
    torch.testing.assert_close(experts(rows, [5]), experts.deepspeed_experts[0](rows))
