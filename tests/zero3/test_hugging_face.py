"""Loading, Trainer, saving and generating, with experts that are sharded under ZeRO-3."""

import copy
import itertools
from contextlib import closing, nullcontext
from unittest import mock

import pytest
import torch
from deepspeed.runtime.zero import GatheredParameters, Init
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback
from transformers.integrations import HfDeepSpeedConfig, is_deepspeed_zero3_enabled

from ds_moe_npu import convert, hf
from ds_moe_npu.hf.layout import ExpertReader
from tests.hf import models
from tests.hf.folders import ERNIE, whole_state
from tests.hf.models import close, logits, reopen
from tests.hf.test_lora import with_lora
from tests.hf.test_trainer import _isolated, _losses, _trainer
from tests.support.layers import rank
from tests.support.ranks import Pool, forget_groups
from tests.zero3.jobs import build, config, engine_of, train, train_plainly


def _loading_and_saving(folder, family, lora):
    plain, alive = reopen(folder), HfDeepSpeedConfig(config(2))
    forget_groups()
    with mock.patch.object(ExpertReader, "read", autospec=True, side_effect=ExpertReader.read) as read:
        model = hf.from_pretrained(folder, config(2), attn_implementation="eager")
    assert {call.args[2] for call in read.mock_calls} == set(range(rank() % 2 * 4, rank() % 2 * 4 + 4))
    assert is_deepspeed_zero3_enabled()
    pieces = sum(weight.ds_tensor.numel() for weight in model.parameters())
    assert pieces == pytest.approx(plain.num_parameters() / 4, rel=0.01)
    del alive
    if lora:
        model, plain = with_lora(model), with_lora(plain)
    engine = engine_of(model, 2)
    close(train(engine), train_plainly(plain))

    plain = plain.merge_and_unload() if lora else plain
    close(dict(hf.named_weights(engine)), dict(plain.named_parameters()), atol=1e-3)
    hf.save_pretrained(engine, folder / "tuned")
    close(reopen(folder / "tuned").state_dict(), plain.state_dict(), atol=1e-3)
    assert not any(weight.numel() for weight in engine.parameters())


@pytest.mark.parametrize(("family", "lora"), [("granitemoe", False), ("gpt_oss", False), ("qwen3_moe", True)])
def test_a_rank_loads_its_shard_and_the_whole_model_is_saved(ranks, tmp_path, family, lora):
    build(family).save_pretrained(tmp_path)
    ranks(4, _isolated, _loading_and_saving, tmp_path, family, lora)


_BF16 = {"bf16": {"enabled": True}}
# The dtype that is asked for, and the ds_config's settings, which overrule it.
PRECISIONS = [
    (torch.bfloat16, _BF16),
    (torch.float32, _BF16),
    (torch.float16, _BF16),
    (torch.bfloat16, {}),
    (torch.bfloat16, _BF16 | {"data_types": {"keep_in_fp32_modules": ["q_proj", "experts", "e_score"]}}),
    (torch.bfloat16, _BF16 | {"zero": {"offload_param": {"device": "cpu"}}}),
]


def _loading_in_each_precision(folders):
    def states(load):
        for folder, (dtype, settings) in itertools.product(folders, PRECISIONS):
            alive = HfDeepSpeedConfig(section := config(2, **settings))
            yield whole_state(load(folder, section, dtype=dtype))
            del alive

    def stock(folder, _section, **options):
        return AutoModelForCausalLM.from_pretrained(folder, **options)

    expected = list(states(stock))
    close(list(states(hf.from_pretrained)), expected, atol=0, rtol=0)
    hf.enable(config(2))
    close(list(states(stock)), expected, atol=0, rtol=0)


def test_loading_gives_the_values_and_dtypes_of_plain_transformers(tmp_path):
    for family, sizes in {"ernie4_5_moe": ERNIE, "deepseek_v3": {}}.items():
        model = models.build(family, **sizes)
        for value in model.state_dict().values():
            value.normal_()
        model.save_pretrained(tmp_path / family)
    with closing(Pool(2)) as pool:  # `hf.enable` lasts for the process.
        pool.run(_loading_in_each_precision, sorted(tmp_path.iterdir()))


def _buffers(folder):
    """The Parameters go where they belong, and the meta device stands for an accelerator for everything else."""
    alive, init = HfDeepSpeedConfig(config(2)), Init.__init__

    def elsewhere(self, *args, **kwargs):
        init(self, *args, **kwargs)
        self.local_device = torch.device("meta")

    with mock.patch.multiple(Init, __init__=elsewhere, __enter__=lambda _: None, __exit__=lambda *_: None):
        model = hf.from_pretrained(folder, config(2))
    del alive
    return {buffer.device.type for buffer in model.buffers()}


def test_loading_moves_the_buffers_to_the_device_since_the_engine_will_not(ranks, tmp_path):
    models.build("deepseek_v3").save_pretrained(tmp_path)
    assert ranks(2, _isolated, _buffers, tmp_path) == [{"meta"}] * 2


def _with_trainer(folder, lora):
    def adapted(model):
        return with_lora(model) if lora else model

    section = models.section(2, 3)
    plain = _trainer(adapted(reopen(folder)), folder / "plain", models.section(1), ours=False, save_strategy="no")
    expected, outputs = _losses(plain), logits(plain.model)
    alive = HfDeepSpeedConfig(section)
    model = adapted(hf.from_pretrained(folder, section, attn_implementation="eager"))
    trainer = _trainer(model, folder / "ours", section)
    close(losses := _losses(trainer), expected)
    trainer.save_model(str(folder / "final"))
    trainer.accelerator.wait_for_everyone()
    resumed = _trainer(
        adapted(hf.from_pretrained(folder, section, attn_implementation="eager")), folder / "on", section
    )
    assert _losses(resumed, resume_from_checkpoint=str(folder / "ours" / "checkpoint-2")) == losses
    del alive
    return outputs.cpu()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_trainer_trains_resumes_and_saves(ranks, tmp_path, lora):
    build("qwen3_moe").save_pretrained(tmp_path)
    expected = ranks(2, _isolated, _with_trainer, tmp_path, lora)[0]
    for saved in (tmp_path / "final", tmp_path / "ours" / "checkpoint-4"):
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path), saved) if lora else None
        close(logits(model.to(reopen(tmp_path).device) if lora else reopen(saved)).cpu(), expected, atol=2e-3, rtol=0)


def _generating():
    plain = with_lora(models.build(output_router_logits=False)).eval()
    engine = engine_of(copy.deepcopy(plain), 2)
    engine.eval()
    convert(engine.module, {"moe_npu": {"decode": {}}})
    options = {"input_ids": models.batch(0, rank())["input_ids"], "max_new_tokens": 2 + rank()}
    assert torch.equal(engine.module.generate(**options), plain.generate(**options))


def test_generate_with_adapters_and_the_decode_buffer_keeps_the_whole_job_in_step(ranks):
    ranks(4, _generating)


def _adapter_with_embeddings(folder):
    plain = with_lora(models.build())
    model = engine_of(with_lora(convert(models.build(), config(2))), 2).module
    expected = {k: v.cpu() for k, v in get_peft_model_state_dict(plain, save_embedding_layers=True).items()}
    for name, around in {"alone": nullcontext(), "gathered": GatheredParameters(list(model.parameters()))}.items():
        with around:
            model.save_pretrained(folder / name, save_embedding_layers=True)
        close(load_file(folder / name / "adapter_model.safetensors"), expected)


def test_an_adapter_is_saved_with_its_embeddings_also_inside_the_callers_own_gather(ranks, tmp_path):
    ranks(2, _adapter_with_embeddings, tmp_path)


def _inside_a_gather(ep_size, folder):
    plain = with_lora(models.build())
    engine = engine_of(copy.deepcopy(plain), ep_size)
    expected = dict(plain.merge_and_unload().named_parameters())
    with GatheredParameters(list(engine.parameters())):
        close(dict(hf.named_weights(engine)), expected)
        hf.save_pretrained(engine, folder)
        close(dict(reopen(folder).named_parameters()), expected)
        assert all(weight.shape == weight.ds_shape for weight in engine.parameters())
    assert not any(weight.numel() for weight in engine.parameters())


@pytest.mark.parametrize("ep_size", [1, 2])
def test_the_weights_are_handed_over_and_saved_inside_the_callers_own_gather(ranks, tmp_path, ep_size):
    ranks(2, _inside_a_gather, ep_size, tmp_path)


class SyncRefModelCallback(TrainerCallback):
    """Named as TRL's, from which those of its self-distillation trainers derive."""


def _syncing(folder):
    def trainer(ep_size, stage, reference_ep_size):
        section = models.section(ep_size, stage)
        made = _trainer(build("qwen3_moe"), folder, section, max_steps=1, save_strategy="no")
        made.args.sync_ref_model, made.ref_model = True, build("qwen3_moe")
        if reference_ep_size:
            convert(made.ref_model, models.section(reference_ep_size, stage))
        return made

    trainer(2, 2, 2).train()
    with pytest.raises(ValueError, match=r"sync_ref_model.*not sharded.*hf\.enable"):
        trainer(2, 2, None).train()
    trainer(1, 3, None).train()
    with pytest.raises(ValueError, match=r"sync_ref_model.*only rank 0's experts.*stage 2"):
        trainer(2, 3, 2).train()
    teaching = trainer(2, 3, 2)
    teaching.args.sync_ref_model = False
    teaching.add_callback(type("Teacher", (SyncRefModelCallback,), {})())
    with pytest.raises(ValueError, match=r"Teacher.*only rank 0's experts"):
        teaching.train()


def test_a_reference_model_that_would_not_follow_the_policy_is_refused_at_the_start(ranks, tmp_path):
    ranks(2, _isolated, _syncing, tmp_path)
