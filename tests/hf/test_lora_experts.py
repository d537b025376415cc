"""`lora_experts`, against PEFT's own `target_parameters` on the unconverted model."""

import pytest
import torch
from peft import AdaLoraConfig, LoraConfig, OFTConfig, PeftModel, get_peft_model

from ds_moe_npu import convert, initialize
from tests.hf.models import build, close, logits, section, train, train_plainly
from tests.hf.test_lora import with_lora
from tests.support.training import start

ON = {"moe_npu": {"lora_experts": True}}


def _adapted_experts(model, adapter="default"):
    return [name for name, _ in model.named_parameters() if ".experts." in name and f".lora_A.{adapter}." in name]


def _life_cycle(folder, family):
    config = section(2)
    config["moe_npu"]["lora_experts"] = True
    engine = start(with_lora(convert(build(family), config), target_parameters=None), config, initialize)
    plain = with_lora(build(family))
    close(train(engine), train_plainly(plain))
    engine.module.save_pretrained(folder)
    close(logits(PeftModel.from_pretrained(build(family), folder).merge_and_unload()), logits(engine.module))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_trains_like_target_parameters_and_plain_peft_merges_it(ranks, tmp_path, family):
    ranks(2, _life_cycle, tmp_path, family)


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": "all-linear"},
        {"target_modules": r".*\.q_proj"},
        {"target_modules": ["q_proj"], "target_parameters": ["down_proj"]},
    ],
)
def test_each_projection_is_adapted_once_and_the_users_config_is_kept(targets):
    config = LoraConfig(r=2, **targets)
    model = get_peft_model(convert(build(), ON), config)
    assert len(_adapted_experts(model)) == 2 * 2
    assert config.target_parameters == targets.get("target_parameters")


def test_a_further_adapter_and_transformers_own_call_adapt_the_experts_too():
    model = convert(build(), ON)
    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
    model.add_adapter(LoraConfig(r=4, target_modules=["v_proj"]), "second")
    assert len(_adapted_experts(model)) == len(_adapted_experts(model, "second")) == 2 * 2


def test_other_models_are_left_alone():
    convert(build(), ON)
    for model in (build(), convert(build(), {})):
        assert not _adapted_experts(with_lora(model, target_parameters=None))


def test_a_loaded_adapter_stays_as_it_was_saved(tmp_path):
    plain = with_lora(build(), target_parameters=None, init_lora_weights=False)
    plain.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(convert(build(), ON), tmp_path)
    close(logits(convert(loaded, ON)), logits(plain))
    with pytest.raises(ValueError, match="lora_experts is true, but the adapter that is trained does not adapt"):
        convert(PeftModel.from_pretrained(convert(build(), ON), tmp_path, is_trainable=True), ON)


def test_an_adapter_from_before_the_key_is_refused():
    model = with_lora(build(), target_parameters=None)
    with pytest.raises(ValueError, match="made before the model was converted"):
        convert(model, ON)
    convert(with_lora(build()), ON)


def test_other_kinds_of_adapter_are_refused():
    with pytest.raises(ValueError, match="Set peft_type to LORA"):
        get_peft_model(convert(build(), ON), AdaLoraConfig(target_modules=["q_proj"], total_step=9))
    model = get_peft_model(convert(build(), ON), OFTConfig(target_modules=["q_proj"], oft_block_size=4))
    with pytest.raises(ValueError, match="It is no LoRA"):
        convert(model, ON)


@pytest.mark.parametrize(
    ("key", "value", "cure"),
    [("lora_dropout", 0.05, "0.0"), ("use_dora", True, "False"), ("init_lora_weights", "pissa", "True")],
)
def test_what_peft_cannot_do_on_experts_is_refused_by_name(key, value, cure):
    model = convert(build(), ON)
    before = logits(model)
    with pytest.raises(ValueError, match=f"lora_experts is true, .* Set {key} to {cure}"):
        with_lora(model, target_parameters=None, **{key: value})
    assert torch.equal(logits(model), before)
