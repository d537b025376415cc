"""Experts whose `forward` a tool has replaced."""

import types

import pytest
import torch
from torch.nn.functional import dropout, silu
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from ds_moe_npu import convert, explain, hf
from ds_moe_npu.hf.block import blocks
from tests.hf.models import build, close, logits, section


def _gathering(self, tokens, ids, weights, activation=silu):
    gate, up = torch.einsum("tkfh,th->tkf", self.gate_up_proj[ids], tokens).chunk(2, dim=-1)
    return torch.einsum("tkhf,tkf,tk->th", self.down_proj[ids], activation(gate) * up, weights)


def _with_capacity(self, tokens, ids, weights):
    place = torch.nn.functional.one_hot(ids.flatten()).cumsum(0).gather(1, ids.view(-1, 1)).view_as(ids)
    return _gathering(self, tokens, ids, weights * (place <= 2 * ids.numel() // self.num_experts))


OTHERS = {
    "scaled": lambda self, *args: 1.01 * _gathering(self, *args),
    "clamped": lambda self, *args: _gathering(self, *args, activation=lambda gate: silu(gate.clamp(max=7))),
    "dropout": lambda self, *args: dropout(_gathering(self, *args), 0.1, self.training),
    "no gradient for the router": lambda self, tokens, ids, weights: _gathering(self, tokens, ids, weights.detach()),
    "last expert off": lambda self, tokens, ids, weights: _gathering(self, tokens, ids, weights * (ids < 7)),
    "capacity": _with_capacity,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_patch_of_the_class_that_computes_the_same_is_no_obstacle(monkeypatch, tmp_path, device, dtype):
    build().save_pretrained(tmp_path)
    expected = logits(hf.from_pretrained(tmp_path, section(1), dtype=dtype).to(device))
    monkeypatch.setattr(Qwen3MoeExperts, "forward", _gathering)
    state = torch.get_rng_state()
    model = hf.from_pretrained(tmp_path, section(1), dtype=dtype).to(device)
    assert torch.equal(state, torch.get_rng_state())
    close(logits(model), expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_patch_of_the_module_gives_way(family):
    model = build(family)
    experts = model.model.layers[0].mlp.experts
    experts.forward = types.MethodType(type(experts).forward.__wrapped__, experts)
    close(logits(convert(model, section(1))), logits(build(family)))
    assert experts.forward.__func__ is type(experts).forward


def test_a_patch_that_is_bound_after_the_conversion_gives_way_or_is_refused():
    model = convert(build(), section(1))
    experts = model.model.layers[0].mlp.experts
    experts.forward = types.MethodType(_gathering, experts)
    convert(model, section(1))
    assert experts.forward.__func__ is type(experts).forward
    experts.forward = types.MethodType(OTHERS["scaled"], experts)
    with pytest.raises(ValueError, match="computes something else"):
        convert(model, section(1))


def test_under_zero3_our_kernels_run_in_place_of_the_patch(monkeypatch):
    expected, calls = logits(build()), []
    monkeypatch.setattr(Qwen3MoeExperts, "forward", lambda *args: calls.append(1) or _gathering(*args))
    model = convert(build(), section(1, stage=3))
    calls.clear()
    close(logits(model), expected)
    assert not calls
    assert "not on ds_moe_npu" not in explain(model)


@pytest.mark.parametrize("name", OTHERS)
def test_a_patch_that_computes_something_else_is_refused_before_or_after_loading(monkeypatch, name):
    loaded, model = convert(build(), section(1)), build()
    monkeypatch.setattr(Qwen3MoeExperts, "forward", OTHERS[name])
    for each in (model, loaded):
        with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts.*computes something else"):
            convert(each, section(1))
    assert not blocks(model)


def test_a_patch_that_cannot_be_tried_is_refused_with_its_error(monkeypatch):
    monkeypatch.setattr(Qwen3MoeExperts, "forward", lambda *_: torch.ops.npu.absent())
    with pytest.raises(ValueError, match=r"a trial of .* raised .*absent"):
        convert(build(), section(1))
