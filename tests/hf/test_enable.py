"""`hf.enable`. It lasts for the process, so these ranks serve no other file."""

import copy
import json
import logging
import os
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
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    Trainer,
    TrainingArguments,
)
from transformers.integrations import HfDeepSpeedConfig

from ds_moe_npu import MoEConfig, NPUMoE, hf, initialize
from ds_moe_npu.enabling import calls
from ds_moe_npu.hf.block import blocks
from ds_moe_npu.utils.log import inform_once
from ds_moe_npu.utils.patching import replaced
from tests.hf.folders import whole_state, write_layouts
from tests.hf.models import VOCABULARY, build, close, logits, section, train, train_plainly
from tests.hf.test_lora import with_lora
from tests.hf.test_savers import Renaming
from tests.hf.test_trainer import _isolated, _losses, _trainer
from tests.support import accelerator
from tests.support.ranks import Pool, forget_groups
from tests.support.training import start


@pytest.fixture(scope="module")
def enabled(tmp_path_factory):
    folder, pool = tmp_path_factory.mktemp("models"), Pool(2)
    build().save_pretrained(folder / "moe")
    build("llama").save_pretrained(folder / "dense")
    try:
        pool.run(hf.enable, section(2))
        yield lambda function, *args: pool.run(_isolated, function, folder, *args)
    finally:
        pool.close()


def _without_section():
    return {key: value for key, value in section(2).items() if key != "moe_npu"}


def _nothing_converted(folder):
    calls._converted = False
    dense = AutoModelForCausalLM.from_pretrained(folder / "dense")
    type(dense).from_pretrained(None, config=dense.config, state_dict=dense.state_dict())  # It is left alone.
    pipeline = deepspeed.PipelineModule([torch.nn.Linear(4, 4)], num_stages=1, loss_fn=torch.nn.functional.mse_loss)
    plain_arguments = TrainingArguments(str(folder / "out"), use_cpu=accelerator.device().type == "cpu")
    for training in (
        lambda: Trainer(build("llama"), plain_arguments).train(),
        lambda: _trainer(build("llama"), folder / "out", section(2), ours=False).train(),
        lambda: train(start(dense, section(2), deepspeed.initialize)),
        lambda: start(pipeline, section(2, 0), deepspeed.initialize).train_batch(iter([(torch.ones(4, 4),) * 2])),
    ):
        with pytest.raises(ValueError, match=r"ep_size is 2, but nothing was converted: (Llama|Pipeline)"):
            training()
    forget_groups()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(start(build("llama"), section(1), deepspeed.initialize))  # The tool's ep_size counts.
    with pytest.raises(ValueError, match="moe_npu is False"):
        start(build("llama"), section(1) | {"moe_npu": False}, deepspeed.initialize)
    said = [str(each.message) for each in caught if "nothing was converted: LlamaForCausalLM" in str(each.message)]
    assert len(said) == (torch.distributed.get_rank() == 0)


def test_training_with_nothing_converted_is_an_error_and_at_ep_size_1_a_warning(enabled):
    enabled(_nothing_converted)


def _dense_models_first(folder):
    calls._converted = False
    critic = start(build("llama"), section(2), deepspeed.initialize)
    logits(critic.module)
    student = _trainer(build("llama"), folder / "out", section(2), ours=False, max_steps=1, save_strategy="no")
    AutoModelForCausalLM.from_pretrained(folder / "moe")
    close(train(critic), train_plainly(build("llama")))
    student.train()


def test_dense_models_may_start_before_the_converted_one_and_train_beside_it(enabled):
    enabled(_dense_models_first)


_REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class RemoteConfig(LlamaConfig):
    pass

class RemoteModel(LlamaForCausalLM):
    config_class = RemoteConfig
"""


def add_remote_code(folder, **changes):
    """Its model has no experts to convert."""
    (folder / "remote.py").write_text(_REMOTE_CODE)
    auto_map = {"AutoConfig": "remote.RemoteConfig", "AutoModelForCausalLM": "remote.RemoteModel"}
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"auto_map": auto_map} | changes))


def _remote_code(_folder, remote):
    trust = {"trust_remote_code": True}
    with mock.patch.object(logging.getLogger("ds_moe_npu"), "info") as said:
        config = AutoConfig.from_pretrained(remote / "moe", **trust)
        model = AutoModelForCausalLM.from_pretrained(remote / "moe", **trust)
    assert sum("has remote code" in call.args[0] for call in said.call_args_list) == (torch.distributed.get_rank() == 0)
    assert type(config) is transformers.Qwen3MoeConfig
    assert type(AutoModelForCausalLM.from_config(config, **trust)) is transformers.Qwen3MoeForCausalLM
    assert blocks(model)
    close(logits(model.to(accelerator.device())), logits(build()))
    assert AutoConfig.from_pretrained(remote / "processor").auto_map == {"AutoProcessor": "remote.Processor"}
    assert AutoConfig.from_pretrained(remote / "second head").auto_map == {"AutoModelForMultipleChoice": "remote.Head"}
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(remote / f"{os.getpid()}")):
        for name in ("dense", "other head", "other type"):
            assert type(AutoConfig.from_pretrained(remote / name, **trust)).__name__ == "RemoteConfig"


def test_transformers_own_moe_class_takes_the_place_of_remote_code(enabled, tmp_path):
    folders = {
        "moe": {},
        "processor": {"auto_map": {"AutoModel": "remote.RemoteModel", "AutoProcessor": "remote.Processor"}},
        "second head": {"auto_map": {"AutoModel": "remote.RemoteModel", "AutoModelForMultipleChoice": "remote.Head"}},
        "dense": {"model_type": "llama"},
        "other head": {"architectures": ["Qwen3MoeForRewardModel"]},
        "other type": {"model_type": "unheard_of"},
    }
    for name, changes in folders.items():
        build().save_pretrained(tmp_path / name)
        add_remote_code(tmp_path / name, **changes)
    enabled(_remote_code, tmp_path)


def _stage_of_the_tool(folder):
    for enabled_stage, own_stage, ep_size in [(2, 3, 2), (2, 3, 1), (3, 2, 1)]:
        forget_groups()
        hf.enable(section(ep_size, enabled_stage))
        own = {key: value for key, value in section(ep_size, own_stage).items() if key != "moe_npu"}
        alive = HfDeepSpeedConfig(own)
        model = AutoModelForCausalLM.from_pretrained(folder / "moe")
        del alive
        assert all(hasattr(weight, "ds_id") == (own_stage == 3) for weight in model.parameters())
        assert all(block.is_dense == (own_stage == 3 and ep_size == 1) for block in blocks(model).values())
        close(train(start(model, own, deepspeed.initialize)), train_plainly(build()))
    hf.enable(section(1, 3))
    alive = HfDeepSpeedConfig({"train_batch_size": 2, "moe_npu": {"expert_bits": 8}})
    model = AutoModelForCausalLM.from_pretrained(folder / "moe")
    assert {(block.is_dense, block.bits) for block in blocks(model).values()} == {(False, 8)}
    del alive
    hf.enable(section(2))


def test_the_tools_own_ds_config_decides_the_zero_stage_and_may_add_keys(enabled):
    enabled(_stage_of_the_tool)


def _two_sections(folder):
    hf.enable(MoEConfig(ep_size=2, chunks=2, overlap=False))
    own = section(2) | {"moe_npu": {"chunks": 3, "skip_padding": False}}
    alive = HfDeepSpeedConfig(own)
    with mock.patch.object(calls, "inform_once") as said:
        loaded = AutoModelForCausalLM.from_pretrained(folder / "moe")
    del alive
    said.assert_any_call("the tool's ds_config has moe_npu.chunks=3, which overrides 2")
    for model in (loaded, start(build(), own, deepspeed.initialize).module):
        for settings in (block.dispatcher.settings for block in blocks(model).values()):
            assert (settings.ep_size, settings.chunks, settings.overlap, settings.skip_padding) == (2, 3, False, False)
    hf.enable(section(2))


def test_the_tools_own_section_and_the_enabled_one_are_joined_alike_in_loading_and_in_training(enabled):
    enabled(_two_sections)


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
    under_run = mock.patch.object(calls, "config_from_run", return_value="a ds_config")
    with under_run, pytest.raises(ValueError, match=r"state_dict\. Turn off the tool's option that sets it\.$"):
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
        self.engine = start(model, config, deepspeed.initialize)


def _ray_ppo(_folder):
    launcher = types.SimpleNamespace(BaseModelActor=_RayActor)
    with replaced(sys.modules, "openrlhf.trainer.ray.launcher", launcher):
        with pytest.raises(ValueError, match="OpenRLHF would send vLLM only one rank's experts"):
            _RayActor(build(), section(2), vllm_engines=["an engine"])
        _RayActor(build(), section(1), vllm_engines=["an engine"])
        _RayActor(build(), section(2))  # a critic
        calls._converted = False  # Each actor has a process of its own.
        train(_RayActor(build("llama"), section(2)).engine)
        with pytest.raises(ValueError, match="nothing was converted"):
            train(_RayActor(build("llama"), section(2), vllm_engines=None).engine)


def test_openrlhf_may_have_a_dense_critic_but_may_not_send_shards_to_vllm(enabled):
    enabled(_ray_ppo)
