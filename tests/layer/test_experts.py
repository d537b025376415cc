"""Usual experts take the grouped path. Anything else is run as it is. Both are compared with stock."""

import math
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from deepspeed.moe.layer import MoE
from torch import nn
from torch.nn import functional as F

from ds_moe_npu import NPUMoE
from ds_moe_npu.experts import SwiGLU
from tests.support.layers import (
    HIDDEN,
    PLAIN,
    WIDTH,
    Gated,
    assert_gradients_hold_nothing_else,
    assert_like_stock,
    assert_same,
    build,
    experts_of,
    steer,
    step,
    tokens,
    two_layer,
)


class Fused(nn.Module):
    def __init__(self, middle, bias=False):
        super().__init__()
        self.a, self.b, self.middle = nn.Linear(HIDDEN, 2 * WIDTH, bias), nn.Linear(WIDTH, HIDDEN, bias), middle

    def forward(self, x):
        return self.b(self.middle(self.a(x)))


class Written(Gated):
    """A gated expert whose forward is the given function of itself and its input."""

    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.seen = function, 0, []

    def forward(self, x):
        return self.function(self, x)

    def plain(self, x):
        return super().forward(x)


class RawWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.p, self.q = nn.Parameter(torch.randn(HIDDEN, WIDTH)), nn.Parameter(torch.randn(WIDTH, HIDDEN))

    def forward(self, x):
        return F.linear(F.linear(x, self.q).relu(), self.p), None


class DoubledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a = base, nn.Parameter(torch.full((base.out_features, base.in_features), 0.05))

    def forward(self, x):
        return self.base(x) + F.linear(x, self.a.to(x.device))


def written_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def by_slices(y):
    half = y.shape[-1] // 2
    return F.silu(y[..., :half].float()).to(y.dtype) * y[..., half:]


def gate_last(y):
    up, gate = y.split(WIDTH, dim=-1)
    return up * F.gelu(gate)


def counting(self, x):
    self.calls += 1
    return self.plain(x)


def keeping(self, x):
    self.seen.append(x.detach)
    return self.plain(x)


USUAL = {
    "two-layer MLP, gelu, with bias": two_layer,
    "two-layer MLP, relu": partial(two_layer, bias=False, act=partial(nn.ReLU, inplace=True)),
    "two-layer MLP, gelu_tanh, with bias": partial(two_layer, act=partial(nn.GELU, "tanh")),
    "two-layer MLP, silu, with bias": lambda: nn.Sequential(*two_layer(act=nn.SiLU), nn.Dropout(0.0)),
    "two-layer MLP, relu)": RawWeights,
    "split gated MLP, silu": Gated,
    "split gated MLP, gelu_tanh, with bias": partial(Gated, bias=True, act=written_gelu),
    "split gated MLP, relu_squared": partial(Gated, act=lambda x: torch.square(F.relu(x))),
    "split gated MLP, silu)": partial(Gated, act=lambda x: x * torch.sigmoid(x)),
    "fused gated MLP, silu": partial(SwiGLU, HIDDEN, WIDTH),
    "fused gated MLP, silu, with bias": partial(Fused, by_slices, bias=True),
    "fused gated MLP, gelu": partial(Fused, gate_last),
}
UNUSUAL = {
    "uses clamp outside": partial(Written, lambda self, x: self.plain(x).clamp(-0.3, 0.3)),
    "uses layer_norm": lambda: nn.Sequential(nn.LayerNorm(HIDDEN), two_layer()),
    "uses add outside": partial(Written, lambda self, x: x + self.plain(x)),
    "uses mul outside": partial(Written, lambda self, x: self.plain(x) * x),
    "uses mul": partial(Written, lambda self, x: self.plain(2 * x)),
    "has more linear layers": lambda: nn.Sequential(two_layer(), nn.Linear(HIDDEN, HIDDEN)),
    "is not two linear layers": partial(nn.Linear, HIDDEN, HIDDEN),
    "depends on the shape": partial(Written, lambda self, x: self.plain(x) if x.shape[2] < 10**6 else x),
    "has an autograd.Function, DoubledGradient, whose backward": partial(
        Written, lambda self, x: self.plain(DoubledGradient.apply(x))
    ),
    "depends on its dtype": partial(Gated, act=lambda x: F.silu(x.clamp(-9, 9) if x.dtype == torch.float16 else x)),
    "depends on its dtype or": partial(Gated, act=lambda x: F.silu(x) if torch.is_grad_enabled() else F.relu(x)),
    "uses device": partial(Gated, act=lambda x: F.relu(x) if x.device.type == "meta" else F.silu(x)),
    "sets autocast": partial(Written, lambda self, x: torch.autocast("cpu", enabled=False)(self.plain)(x)),
    "turns gradients off": partial(Gated, act=lambda x: F.silu(x) + torch.no_grad()(torch.relu)(x)),
    "turns gradients off, or detaches": partial(Gated, act=lambda x: x * torch.sigmoid(x.detach())),
    "uses detach": partial(Gated, act=lambda x: x * torch.sigmoid(x).clone().detach_()),
    "uses numel": partial(Gated, act=lambda x: F.silu(x) if torch.numel(x) < 10**9 else x),
    "uses getitem in a way": partial(Gated, act=lambda x: F.silu(x[:, :, :1000])),
    "changes its weights": partial(Written, lambda self, x: (self.w1.weight.data.mul_(1), self.plain(x))[1]),
    "changes its own attributes": partial(Written, counting),
    "keeps its activations": partial(Written, keeping),
    "draws random numbers": partial(Written, lambda self, x: self.plain(x) if random.random() < 2 else x),
    "uses weight_norm": lambda: nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(HIDDEN, HIDDEN)), two_layer()
    ),
}


@pytest.mark.parametrize("form", USUAL)
def test_usual_expert_takes_the_grouped_path(backend_name, form, monkeypatch):
    ours = assert_like_stock(tokens(21), {"backend": backend_name}, expert=USUAL[form], k=2)
    assert f"experts: grouped matmul ({form}" in ours.explain()
    monkeypatch.setattr("ds_moe_npu.experts.module.call_each_expert", lambda *_: pytest.fail("an expert was called"))
    assert ours(tokens(21))[0].shape == (21, HIDDEN)


@pytest.mark.parametrize("reason", UNUSUAL)
def test_other_expert_runs_as_it_is(reason):
    ours = assert_like_stock(tokens(21), expert=UNUSUAL[reason], k=2)
    assert f"experts: one by one (expert 0 {reason}" in ours.explain()


def test_transformers_mlps_take_the_grouped_path():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    for act in ("silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "relu2"):
        config = SimpleNamespace(hidden_size=HIDDEN, intermediate_size=WIDTH, mlp_bias=False, hidden_act=act)
        assert "grouped matmul" in assert_like_stock(tokens(9), expert=partial(llama.LlamaMLP, config)).explain()


@pytest.mark.parametrize("bias", [False, True])
def test_scaled_output_takes_the_grouped_path_unless_a_bias_is_scaled_too(bias):
    falcon = pytest.importorskip("transformers.models.falcon_h1.modeling_falcon_h1")
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH}
    config = SimpleNamespace(**sizes, mlp_bias=bias, hidden_act="silu", mlp_multipliers=(0.7, 0.3))
    ours = assert_like_stock(tokens(21), expert=partial(falcon.FalconH1MLP, config), k=2)
    assert ("one by one (expert 0 uses mul outside" if bias else "its own activation") in ours.explain()


def replace_weight(layer):
    linear = experts_of(layer)[1].w2
    linear.weight = nn.Parameter(linear.weight.detach() * 3)


CHANGES = {
    "forward hook": lambda layer: experts_of(layer)[2].w1.register_forward_hook(lambda _, __, out: out * 2),
    "pre-hook": lambda layer: experts_of(layer)[1].register_forward_pre_hook(lambda _, args: args[0] * 2),
    "backward hook": lambda layer: experts_of(layer)[0].w2.register_full_backward_hook(lambda _, g, __: (g[0] * 2,)),
    "hook on all experts": lambda layer: layer.deepspeed_moe.experts.register_forward_hook(lambda _, __, out: -out),
    "adapter": lambda layer: setattr(experts_of(layer)[3], "w1", Adapter(experts_of(layer)[3].w1)),
    "other activation": lambda layer: setattr(experts_of(layer)[3], "act", F.relu),
    "patched forward": lambda layer: setattr(experts_of(layer)[0].w1, "forward", experts_of(layer)[0].w3.forward),
    "new weight": replace_weight,
    "overwritten weight": lambda layer: experts_of(layer)[1].w2.weight.data.mul_(3),
    "gradient hook": lambda layer: experts_of(layer)[1].w2.weight.register_hook(lambda grad: grad * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_after_the_first_step_is_honoured(change):
    results = []
    for cls in (MoE, NPUMoE):
        layer = build(cls, k=2, **PLAIN)
        before = step(layer, tokens(21))
        CHANGES[change](layer)
        result = step(layer, tokens(21))
        # A weight that a change leaves unused gets zeros from us, and nothing from stock.
        results.append({name: value for name, value in result.items() if value is not None and value.any()})
    assert_same(*results)
    with pytest.raises(AssertionError):
        assert_same(result, before)


def test_removing_a_hook_restores_the_grouped_path():
    layer = build()
    with experts_of(layer)[1].register_forward_hook(lambda *_: None):
        assert "expert 1 has a hook" in layer.explain()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "a hook is registered for all modules" in layer.explain()
    assert "grouped matmul" in layer.explain()


def test_dropout_runs_one_by_one_in_training_only():
    layer = build(expert=lambda: nn.Sequential(two_layer(), nn.Dropout(0.5)), **PLAIN)
    assert "uses dropout" in layer.explain()
    assert 0.3 < (layer(tokens(64))[0] == 0).float().mean() < 0.7
    assert "grouped matmul" in layer.eval().explain()
    assert (layer(tokens(64))[0] != 0).all()


def test_an_unusual_expert_gets_its_unpadded_rows_once():
    layer, shapes = build(k=2, **PLAIN), []
    for expert in experts_of(layer):
        expert.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    counts = layer(tokens(21))[2].tolist()
    assert shapes == [(1, 1, count, HIDDEN) for count in counts if count]


def test_examining_an_expert_leaves_no_trace():
    layer = build(expert=partial(Written, lambda self, x: counting(self, x) if random.random() < 2 else x))
    state = random.getstate(), torch.get_rng_state()
    layer.explain()
    assert experts_of(layer)[0].calls == 0
    assert random.getstate() == state[0]
    assert torch.equal(torch.get_rng_state(), state[1])


def test_frozen_weights_get_no_gradient(backend_name):
    layers = build(MoE, k=2), build(section={"backend": backend_name}, k=2)
    for layer in layers:
        experts_of(layer)[1].requires_grad_(False)
        for expert in experts_of(layer):
            expert.w2.requires_grad_(False)
    assert_same(step(layers[1], tokens(21)), step(layers[0], tokens(21)))
    assert_gradients_hold_nothing_else(layers[1])

    experts = layers[1].deepspeed_moe.experts
    experts.zero_grad()
    experts(tokens(10), [1, 2, 3, 4]).sum().backward()
    assert_gradients_hold_nothing_else(experts)


@pytest.mark.parametrize("change", ["forward hook", "adapter", "other activation", "new weight", "patched forward"])
def test_change_is_honoured_when_decoding_one_token_at_a_time(change):
    outputs = []
    for cls in (MoE, NPUMoE):
        layer = build(cls, min_capacity=0, **PLAIN).eval().requires_grad_(False)
        rows = steer(layer, tokens(4), [0, 1, 2, 3]).split(1)
        with torch.no_grad():
            before = torch.cat([layer(row)[0] for row in rows])
            CHANGES[change](layer)
            outputs.append(torch.cat([layer(row)[0] for row in rows]))
    torch.testing.assert_close(*outputs)
    assert not torch.allclose(outputs[1], before)


@pytest.mark.parametrize("owner", [type, lambda expert: expert.config.mlp, lambda expert: expert.w1])
def test_change_of_a_setting_is_honoured_wherever_it_is_kept(owner):
    class Scaled(Gated):
        scale = 1.0

        def __init__(self):
            super().__init__()
            self.config, self.w1.scale = SimpleNamespace(mlp=SimpleNamespace(scale=1.0)), 1.0

        def forward(self, x):
            return self.w2(self.w3(x) * F.silu(self.w1(x)) * (self.scale * self.config.mlp.scale * self.w1.scale))

    layer = build(expert=Scaled, **PLAIN)
    before = layer(tokens(9))[0]
    assert "grouped matmul" in layer.explain()
    for expert in experts_of(layer):
        owner(expert).scale = 2.0
    torch.testing.assert_close(layer(tokens(9))[0], 2 * before)
