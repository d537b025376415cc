"""`hf.enable`. It lasts for the process, so these ranks serve no other file."""

import copy
import json
import logging
import sys
import types
import warnings
from unittest import mock

import deepspeed
import pytest
import torch
import transformers
from deepspeed.moe.layer import MoE
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer, TrainingArguments

from ds_moe_npu import NPUMoE, hf, initialize
from ds_moe_npu.hf.block import blocks
from ds_moe_npu.utils.log import inform_once
from ds_moe_npu.utils.patching import replaced
from tests.hf.folders import whole_state, write_layouts
from tests.hf.models import VOCABULARY, build, close, logits, section, train, train_plainly
from tests.hf.test_lora import with_lora
from tests.hf.test_savers import Renaming
from tests.hf.test_trainer import _isolated, _losses, _trainer
from tests.support import accelerator
from tests.support.ranks import Pool
from tests.support.training import start


@pytest.fixture(scope="module")
def enabled(tmp_path_factory):
    folder, pool = tmp_path_factory.mktemp("models"), Pool(2)
    build().save_pretrained(folder / "moe")
    build("llama").save_pretrained(folder / "dense")
    try:
        pool.run(_first_a_dense_model, folder)
        yield lambda function, *args: pool.run(_isolated, function, folder, *args)
    finally:
        pool.close()


def _without_section():
    return {key: value for key, value in section(2).items() if key != "moe_npu"}


def _first_a_dense_model(folder):
    """It is left alone, whatever it is loaded with; and while it is the only model, that earns a warning."""
    hf.enable(section(2))
    dense = AutoModelForCausalLM.from_pretrained(folder / "dense")
    type(dense).from_pretrained(None, config=dense.config, state_dict=dense.state_dict())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start(dense, section(2), deepspeed.initialize)
    said = [str(each.message) for each in caught if "nothing was converted: LlamaForCausalLM" in str(each.message)]
    assert len(said) == (torch.distributed.get_rank() == 0)


def _loading(folder):
    inform_once.cache_clear()
    expected, path = logits(build()), folder / "moe"
    with mock.patch.object(logging.getLogger("ds_moe_npu"), "info") as said:
        model, report = transformers.Qwen3MoeForCausalLM.from_pretrained(
            pretrained_model_name_or_path=path, output_loading_info=True
        )
        others = [
            AutoModelForSequenceClassification.from_pretrained(path),
            transformers.AutoModel.from_pretrained(path),
        ]
    assert not any(report.values())
    close(logits(model.to(accelerator.device())), expected)
    for each in (model, *others):
        assert [block.num_local_experts for block in blocks(each).values()] == [4, 4]
    lines = [mock.call("converted 2 MoE layers: each rank holds 4 of 8 experts")]
    assert said.call_args_list == lines[torch.distributed.get_rank() :]
    assert [block.ep_size for block in blocks(hf.from_pretrained(path, section(1))).values()] == [1, 1]
    with pytest.raises(ValueError, match="cannot be sharded while loading with state_dict"):
        type(model).from_pretrained(None, config=model.config, state_dict=build().state_dict())


def test_every_class_loads_its_shard_and_our_own_call_keeps_its_config(enabled):
    enabled(_loading)


def _loading_layouts(_folder, layouts):
    for folder, options in layouts:
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        assert blocks(model)
        close(whole_state(model), whole_state(build()), atol=0, rtol=0)


def test_the_experts_come_from_the_files_that_transformers_reads(enabled, tmp_path):
    enabled(_loading_layouts, write_layouts(tmp_path, "qwen3_moe"))


def _engines(folder, ours):
    expected = train_plainly(build())
    model = build()
    engine = start(model, section(2), initialize) if ours else start(model, _without_section(), deepspeed.initialize)
    close(train(engine), expected)
    assert [block.ep_size for block in blocks(model).values()] == [2, 2]
    layer = MoE(8, torch.nn.Linear(8, 8), num_experts=4, ep_size=2)
    start(torch.nn.Sequential(torch.nn.Linear(8, 8), layer), section(2), deepspeed.initialize)
    assert isinstance(layer, NPUMoE)


@pytest.mark.parametrize("ours", [False, True], ids=["deepspeed.initialize", "ds_moe_npu.initialize"])
def test_an_engine_converts_a_model_that_was_built_in_memory(enabled, ours):
    enabled(_engines, ours)


def _trainers(folder):
    given = _trainer(build(), folder / "given", section(2), save_strategy="no")
    expected = _losses(given)
    trainer = _trainer(build(), folder / "enabled", _without_section(), ours=False, save_strategy="no")
    close(_losses(trainer), expected)
    for each in (given, trainer):
        assert sum(isinstance(callback, hf.MoECallback) for callback in each.callback_handler.callbacks) == 1
    trainer.save_model(str(folder / "tuned"))
    close(logits(hf.from_pretrained(folder / "tuned", section(1)).to(accelerator.device())), logits(given.model))
    close(logits(copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder / "moe"))), logits(build()))


def test_every_trainer_has_the_callback_once_and_gets_the_section(enabled):
    enabled(_trainers)


class _ValueHead(torch.nn.Module):
    """As LLaMA-Factory wraps a reward model that has adapters."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.head = inner, torch.nn.Linear(VOCABULARY, 1)

    def forward(self, input_ids, labels):
        return {"loss": self.head(self.inner(input_ids).logits).square().mean()}

    def state_dict(self, *args, **kwargs):
        return self.head.state_dict()


def _value_head(folder):
    model = _ValueHead(with_lora(AutoModelForCausalLM.from_pretrained(folder / "moe")))
    trainer = _trainer(model, folder / "head", section(2), ours=False, max_steps=1, save_strategy="no")
    _losses(trainer)
    trainer.save_model()
    if torch.distributed.get_rank() == 0:  # as LLaMA-Factory does
        model.inner.save_pretrained(folder / "head adapter", state_dict=None)
    torch.distributed.barrier()
    saved = PeftModel.from_pretrained(build(), folder / "head adapter")
    close(logits(saved), logits(model.inner))

    # What Trainer gathered is not written once the adapters have changed.
    with torch.no_grad():
        for name, factor in model.inner.named_parameters():
            factor.mul_(3 if "lora_B" in name else 1)
    model.inner.save_pretrained(folder / "tripled")
    close(logits(PeftModel.from_pretrained(build(), folder / "tripled")), logits(model.inner))
    close(load_file(folder / "head" / "model.safetensors"), model.head.cpu().state_dict())


def test_a_value_head_around_adapters_is_saved_by_trainer_itself(enabled):
    enabled(_value_head)


def _misfits(folder):
    on_cpu = accelerator.device().type == "cpu"
    with pytest.raises(ValueError, match="does not use DeepSpeed"):
        Trainer(build(), TrainingArguments(str(folder / "out"), use_cpu=on_cpu))
    with pytest.raises(ValueError, match="already sharded with ep_size 2"):
        _trainer(AutoModelForCausalLM.from_pretrained(folder / "moe"), folder / "out", section(1), ours=False)
    with pytest.raises(ValueError, match="could not save this Sequential"):
        _trainer(torch.nn.Sequential(build()), folder / "out", section(2), ours=False)
    with pytest.raises(ValueError, match="could not save this Renaming"):
        _trainer(Renaming(build()), folder / "out", section(2), ours=False)
    for ours in (False, True):
        rolling_out = mock.patch.object(TrainingArguments, "use_vllm", True, create=True)
        with rolling_out, pytest.raises(ValueError, match="Turn use_vllm off"):
            _trainer(AutoModelForCausalLM.from_pretrained(folder / "moe"), folder / "out", section(2), ours=ours)
    with pytest.raises(ValueError, match="has no moe_npu section"):
        hf.enable(json.dumps(_without_section()))


def test_a_trainer_that_does_not_fit_is_refused_at_the_start(enabled):
    enabled(_misfits)


class _RayActor:
    """As OpenRLHF's actors, of which the policy's has `vllm_engines` by the time that it makes its engine."""

    def __init__(self, model, config, **attributes):
        vars(self).update(attributes)
        start(model, config, deepspeed.initialize)


def _ray_ppo(_folder):
    launcher = types.SimpleNamespace(BaseModelActor=_RayActor)
    with replaced(sys.modules, "openrlhf.trainer.ray.launcher", launcher):
        with pytest.raises(ValueError, match="OpenRLHF would send vLLM only one rank's experts"):
            _RayActor(build(), section(2), vllm_engines=["an engine"])
        _RayActor(build(), section(1), vllm_engines=["an engine"])
        _RayActor(build(), section(2))  # a critic


def test_openrlhf_may_not_send_shards_to_vllm(enabled):
    enabled(_ray_ppo)
