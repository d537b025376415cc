"""Converted experts on the shared dispatcher: the same schedules, statistics and gradient order as `NPUMoE`."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ds_moe_npu import convert, explain, routing_stats
from ds_moe_npu.dispatch import dispatchers
from tests.hf.models import batch, build, close, own_shard
from tests.support.layers import cut, lending_from, rank


def _with_lora(model):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=6, target_modules=[], target_parameters=targets))
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    return model.train()


def _adapter_grads(model):
    model(**batch(0, rank())).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def _pipelined_lora(family, own_first):
    ours = convert(_with_lora(build(family)), {"moe_npu": {"ep_size": 2, "chunks": 2}})
    expected = _adapter_grads(_with_lora(build(family)))
    for name, gradient in expected.items():
        torch.distributed.all_reduce(gradient)
        expected[name] = own_shard(name, gradient)
    with cut(own_first):
        close(_adapter_grads(ours), expected)
    return explain(ours)


@pytest.mark.parametrize(("family", "own_first"), [("qwen3_moe", True), ("gpt_oss", False)])
def test_lora_is_overlapped_and_has_the_gradients_of_peft(ranks, family, own_first):
    for text in ranks(2, _pipelined_lora, family, own_first):
        assert text.count("with LoRA") == text.count("schedule: pipelined") == 2


def _lending(family, lora):
    def model():
        return _with_lora(build(family)) if lora else build(family).train()

    ours, plain = (convert(model(), {"moe_npu": {"ep_size": 2, "spare_experts": spare}}) for spare in (2, 0))
    with lending_from(1):
        close(_adapter_grads(ours), _adapter_grads(plain))
    stats = routing_stats(ours).values()
    assert any(max(layer.rank_load_after_lending) < max(layer.rank_load) for layer in stats)


@pytest.mark.parametrize(("family", "lora"), [("qwen3_moe", True), ("gpt_oss", True), ("gpt_oss", False)])
def test_lent_experts_and_their_adapters_get_the_same_gradients(ranks, family, lora):
    ranks(2, _lending, family, lora)


def _gradient_order(family, hooked):
    model, order = convert(build(family), {"moe_npu": {"ep_size": 1}}).train(), []
    for _, block, _ in dispatchers(model):
        if hooked:
            block.watched = torch.nn.Identity()
            block.watched.register_forward_hook(lambda *_: None)
            getattr(block, "act_fn", block.watched).register_forward_hook(lambda *_: None)
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    model(**batch(0, 0)).loss.backward()
    assert ("separate grouped matmuls" in explain(model)) == hooked
    return order


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_gradients_arrive_in_one_order_on_the_fast_and_the_slow_path(family):
    assert _gradient_order(family, hooked=True) == _gradient_order(family, hooked=False)
