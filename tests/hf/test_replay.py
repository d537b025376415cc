"""Replaying the routes of transformers' routers. tests/tools/test_replay_types.py goes through all model types."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

from ds_moe_npu import convert, initialize, recording_routes, replaying_routes
from tests.hf.models import FAMILIES, batch, build, close, restoring_linear, section
from tests.layer.test_replay import any_routes, hooks_on
from tests.support.training import start

_GROUPS = {**FAMILIES["deepseek_v3"], "topk_method": "group_limited_greedy"}
# What each family's weights are, from its router's logits and the ids.
RULES = {
    "qwen3_moe": ({"norm_topk_prob": False}, lambda logits, ids: logits.softmax(1).gather(1, ids)),
    "mixtral": ({}, lambda logits, ids: logits.gather(1, ids).softmax(1)),
    "deepseek_v2": (_GROUPS, lambda logits, ids: logits.softmax(1).gather(1, ids)),
    "deepseek_v3": ({}, lambda logits, ids: 2.5 * logits.sigmoid().log().gather(1, ids).softmax(1)),
}


@pytest.mark.parametrize("family", RULES)
def test_foreign_routes_get_the_weights_and_gradients_of_the_familys_rule(family):
    changes, rule = RULES[family]
    block = build(family, **changes).model.layers[0].mlp
    x, ids = torch.randn(1, 9, 16).to(block.gate.weight.device), any_routes(9, 1, 2, experts=8)
    with replaying_routes(block, ids):
        found = block(x)
    expected = block.experts(x[0], ids[:, 0], rule(x[0] @ block.gate.weight.T, ids[:, 0]))[None]
    if hasattr(block, "shared_experts"):
        expected = expected + block.shared_experts(x)
    close(found, expected)
    close(*(torch.autograd.grad(output.square().sum(), block.gate.weight) for output in (found, expected)))


def _losses(model, step):
    losses = []
    for number in range(3):
        data = batch(number, dist.get_rank())
        with replaying_routes(model, any_routes(28, 2, 2, experts=8, seed=number), data["input_ids"] > 10):
            loss = model(**data).loss
        step(loss)
        losses.append(loss.item())
    return losses


@restoring_linear()
def _training(stage, reentrant, lora):
    plain = build(output_router_logits=False).train()
    if lora:
        adapter = LoraConfig(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
        plain = get_peft_model(plain, adapter)
    model, optimizer = copy.deepcopy(plain), torch.optim.AdamW(plain.parameters(), lr=0.01, eps=1e-4)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    engine = start(model, section(1 if stage == 3 else 2, stage, gradient_clipping=0), initialize)
    before = hooks_on(engine)

    def step_plainly(loss):
        optimizer.zero_grad()
        (loss / 2).backward()
        for weight in (weight for weight in plain.parameters() if weight.requires_grad):
            dist.all_reduce(weight.grad)
        optimizer.step()

    close(_losses(engine, lambda loss: (engine.backward(loss), engine.step())), _losses(plain, step_plainly))
    assert hooks_on(engine) == before
    engine.destroy()


@pytest.mark.parametrize(
    ("stage", "reentrant", "lora"), [(2, False, False), (2, True, False), (1, False, True), (3, True, False)]
)
def test_an_engine_that_recomputes_after_the_block_trains_like_the_plain_model(ranks, stage, reentrant, lora):
    ranks(2, _training, stage, reentrant, lora)


def _refusing():
    data, ids = batch(0, 0), any_routes(28, 2, 2, experts=8)
    for family, count, message in [("phimoe", 28, "cannot replay routes"), ("mixtral", 27, "has 27 tokens")]:
        model = convert(build(family, num_local_experts=8).eval(), section(2))
        with recording_routes(model) as own:
            expected = model(**data).loss
        raises = pytest.raises(ValueError, match=message) if dist.get_rank() else pytest.raises(RuntimeError)
        with raises, replaying_routes(model, ids[:count] if dist.get_rank() else own.ids):
            model(**data)
        assert model(**data).loss == expected


def test_ids_that_do_not_arrive_on_one_rank_raise_on_all(ranks):
    ranks(2, _refusing)


def test_an_interrupted_router_leaves_topk_as_it_was():
    model, ids = build(), any_routes(28, 2, 2, experts=8)

    def interrupt(*_):
        raise KeyboardInterrupt

    model.model.layers[0].mlp.gate.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt), replaying_routes(model, ids):
        model(**batch(0, 0))
    assert torch.arange(8).repeat(28, 1).topk(2).indices.tolist() == [[7, 6]] * 28
