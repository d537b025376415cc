"""`hf.named_weights` against the unconverted model's `named_parameters()`."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ds_moe_npu import convert, hf, initialize
from ds_moe_npu.utils.private import PEFT
from tests.hf.models import batch, build, close, restoring_linear, section, train, train_plainly
from tests.support.training import start


def _adapted(model):
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    copied = [] if PEFT.is_before("0.19") else ["lm_head"]  # Older releases cannot train those under ZeRO-3.
    config = LoraConfig(target_modules=["q_proj"], target_parameters=experts, modules_to_save=copied)
    return get_peft_model(model, config)


@restoring_linear()
def _handing_over(stage, lora):
    plain = _adapted(build()) if lora else build("gpt_oss", tie_word_embeddings=True)
    engine = start(copy.deepcopy(plain), section(1 if stage == 3 else 2, stage), initialize)
    expected_losses, losses = train_plainly(plain, steps=3), train(engine, steps=3)
    close(losses, expected_losses)
    engine.module.generate(input_ids=batch(0, 0)["input_ids"], max_new_tokens=2, output_router_logits=False)
    with torch.no_grad():
        before = engine(**batch(9, 0)).loss
    with torch.autocast(engine.device.type, torch.bfloat16):
        found = list(hf.named_weights(engine))
    expected = dict((plain.merge_and_unload() if lora else plain).named_parameters())
    assert [name for name, _ in found] == list(expected)
    assert not any(weight.requires_grad for _, weight in found)
    close(dict(found), expected, atol=1e-3)
    assert engine(**batch(9, 0)).loss == before
    engine.destroy()


@pytest.mark.parametrize(("stage", "lora"), [(0, False), (2, True), (3, False), (3, True)])
def test_every_rank_gets_the_trained_weights_whole(ranks, stage, lora):
    ranks(4 if stage == 2 else 2, _handing_over, stage, lora)


def _lazily():
    plain = build()
    model = convert(copy.deepcopy(plain), section(2))
    weights = hf.named_weights(model)
    for parameter in (*model.parameters(), *plain.parameters()):
        parameter.data += 1
    close(dict(weights), dict(plain.named_parameters()), atol=0, rtol=0)


def test_nothing_is_gathered_before_it_is_yielded_and_no_engine_is_needed(ranks):
    ranks(2, _lazily)


def test_an_adapter_on_a_tied_head_is_not_lost_in_silence():
    config = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    with pytest.warns(RuntimeWarning, match="Do not tie them again"):
        weights = dict(hf.named_weights(get_peft_model(build(tie_word_embeddings=True), config)))
    assert not weights["lm_head.weight"].equal(weights["model.embed_tokens.weight"])


def test_another_kind_of_model_is_refused_at_the_call():
    with pytest.raises(TypeError, match="named_weights takes a transformers model"):
        hf.named_weights(torch.nn.Linear(1, 1))
