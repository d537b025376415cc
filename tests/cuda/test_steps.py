"""Whole steps on one and two ranks, against the `torch` back end."""

import functools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.checkpoint import checkpoint

from ds_moe_npu import convert, kernels, ops, routing_stats
from ds_moe_npu.hf.block import blocks
from ds_moe_npu.kernels.portable import TorchBackend
from tests.cuda.interpreter import cuda_backend, needs_triton
from tests.hf import models
from tests.support.layers import (
    PLAIN,
    Clamped,
    Gated,
    assert_same,
    build,
    chunked,
    cut,
    lending_from,
    rank,
    steer,
    step,
    tokens,
    two_layer,
)
from tests.support.selective import assert_same_when_checkpointed

pytestmark = needs_triton
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 5e-2}
LAYERS = {
    "gated": (torch.float32, {"k": 2, **PLAIN}),
    "dropping": (torch.float32, {"k": 3, "capacity_factor": 0.5, "expert": two_layer}),
    "bf16": (torch.bfloat16, {"k": 2, "capacity_factor": 0.5, "expert": functools.partial(Gated, width=16, bias=True)}),
}


def _layer_steps(name, ep_size):
    dtype, arguments = LAYERS[name]
    x = tokens(21 + 6 * rank()).to(dtype)
    expected = step(build(section={"backend": "torch"}, ep_size=ep_size, **arguments).to(dtype), x)
    with cuda_backend():
        layer = build(ep_size=ep_size, **arguments).to(dtype)
        results = step(layer, x)
        assert layer.explain().startswith("back end: cuda\nexperts: grouped matmul")
        assert_same(results, expected, TOLERANCE[dtype])
        assert_same(step(layer, x, call=functools.partial(checkpoint, layer, use_reentrant=False)), results, 0)


@pytest.mark.parametrize(("name", "ep_size"), [("gated", 2), ("dropping", 1), ("bf16", 1), ("bf16", 2)])
def test_layer_with_and_without_checkpointing(ranks, name, ep_size):
    ranks(ep_size, _layer_steps, name, ep_size)


def _pipelined_steps(own_first):
    """As between hosts, with a rank that has no tokens."""
    x, arguments = tokens(40 * rank()), {"k": 2, "ep_size": 2, **PLAIN}
    expected = step(build(section={"backend": "torch"}, **arguments), x, aux=0)
    with cuda_backend() as backend, chunked(2), cut(own_first), pytest.MonkeyPatch.context() as patch:
        patch.delattr(type(backend), "chunk_policy")
        assert_same(step(build(**arguments), x, aux=0), expected)


@pytest.mark.parametrize("own_first", [False, True])
def test_layer_in_two_chunks(ranks, own_first):
    ranks(2, _pipelined_steps, own_first)


def _lending_steps():
    arguments = {"ep_size": 2, **PLAIN}
    plain = build(section={"backend": "torch"}, **arguments)
    x = steer(plain, tokens(30), [0] * 20 + [1] * 10)
    expected = step(plain, x)
    with cuda_backend(), lending_from(2):
        layer = build(section={"spare_experts": 1}, **arguments)
        steer(layer, x, [])
        assert_same(step(layer, x), expected)
    stats = routing_stats(layer)[""]
    assert max(stats.rank_load_after_lending) < max(stats.rank_load)


def test_layer_that_lends_an_expert(ranks):
    ranks(2, _lending_steps)


def test_experts_that_run_one_by_one():
    expected = step(build(expert=Clamped, section={"backend": "torch"}, k=2, **PLAIN), tokens(20))
    with cuda_backend():
        assert_same(step(build(expert=Clamped, k=2, **PLAIN), tokens(20)), expected)


def test_single_operators(device):
    def results():
        ids = torch.tensor([[0, 2], [2, 1], [0, 2]], device=device)
        x, weight, bias, probs = leaves = [tokens(3), tokens(3, 5), tokens(3)[:, :5], tokens(3)[:, :2]]
        for leaf in leaves:
            leaf.requires_grad_()
        rows, order = ops.npu_moe_token_permute(x, ids, 5)
        output = ops.npu_moe_token_unpermute(ops.grouped_matmul(rows, [2, 1, 2], weight, bias), order, probs)
        return output, torch.autograd.grad(output.square().sum(), leaves)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "choose", lambda *_: (TorchBackend(), ""))
        expected = results()
    with cuda_backend():
        torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("cuda")
def test_selective_checkpointing_adds_no_bias_twice():
    layer = build(expert=functools.partial(two_layer, width=16), **PLAIN).bfloat16()
    assert_same_when_checkpointed(layer, tokens(9).bfloat16())


def _model_step(family, lora, dtype, section):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "moe_intermediate_size": 8}
    model = convert(models.build(family, **sizes), {"moe_npu": section})
    if lora:
        targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
        get_peft_model(model, LoraConfig(r=8, lora_alpha=6, init_lora_weights=False, **targets))
    model.to(dtype).train().gradient_checkpointing_enable({"use_reentrant": False})
    loss = model(**models.batch(0, rank()), use_cache=False).loss
    loss.backward()
    (block,) = blocks(model).values()
    assert f"back end: {section['backend']}" in block.explain()
    assert "grouped matmul" in block.explain() or section["backend"] == "torch"
    grads = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    assert any(grad.any() for name, grad in grads.items() if ".experts." in name)
    return {"loss": loss.detach(), **grads}


def _model_steps(family, lora, dtype, ep_size):
    expected = _model_step(family, lora, dtype, {"backend": "torch", "ep_size": ep_size})
    with cuda_backend():
        assert_same(
            _model_step(family, lora, dtype, {"backend": "cuda", "ep_size": ep_size}), expected, TOLERANCE[dtype]
        )


# Each pair of values occurs together in some case.
@pytest.mark.parametrize(
    ("family", "lora", "dtype", "ep_size"),
    [
        ("qwen3_moe", False, torch.float32, 1),
        ("qwen3_moe", True, torch.bfloat16, 2),
        ("gpt_oss", False, torch.bfloat16, 2),
        ("gpt_oss", True, torch.float32, 2),
        ("gpt_oss", True, torch.bfloat16, 1),
    ],
    ids=str,
)
def test_converted_model_with_checkpointing(ranks, family, lora, dtype, ep_size):
    ranks(ep_size, _model_steps, family, lora, dtype, ep_size)
