"""Trainer with `MoECallback`, against Trainer without our package."""

import csv
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from peft import PeftModel
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from ds_moe_npu import hf
from ds_moe_npu.checkpoint.export import export
from ds_moe_npu.checkpoint.reshard import reshard
from tests.hf.models import VOCABULARY, build, close, logits, reopen, restoring_linear, section
from tests.hf.test_lora import with_lora
from tests.support import accelerator
from tests.support.ranks import forget_groups
from tests.support.training import Model

DATA = [
    {"input_ids": ids, "labels": ids}
    for ids in torch.randint(VOCABULARY, (64, 7), generator=torch.Generator().manual_seed(0))
]


def _isolated(function, *args):
    """Trainer keeps its DeepSpeed settings in globals, and these ranks go on to serve other tests."""
    try:
        with mock.patch.dict(os.environ), restoring_linear():
            return function(*args)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        unset_hf_deepspeed_config()


def _trainer(model, folder, config, ours=True, data=DATA, **more):
    forget_groups()
    AcceleratorState._reset_state(reset_partial_state=True)
    options = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "adam_epsilon": 1e-4}
    arguments = TrainingArguments(
        str(folder),
        deepspeed={**config, "gradient_accumulation_steps": 2},
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        use_cpu=accelerator.device().type == "cpu",
        disable_tqdm=True,
        report_to=[],
        **{**options, **more},
    )
    return Trainer(model, arguments, train_dataset=data, callbacks=[hf.MoECallback()] if ours else [])


def _losses(trainer, **more):
    trainer.train(**more)
    dist.barrier()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def _whole_model(folder, own_optimizer):
    config = section(2)
    if own_optimizer:
        del config["optimizer"]
    plain = _trainer(build("deepseek_v3"), folder / "plain", config, ours=False, save_strategy="no")
    expected = _losses(plain)

    monitor = {"steps_per_print": 2, "csv_monitor": {"enabled": True, "output_path": str(folder), "job_name": "csv"}}
    trainer = _trainer(build("deepseek_v3"), folder / "ours", {**config, **monitor})
    losses = _losses(trainer)
    close(losses, expected)
    trainer.save_model(str(folder / "final"))
    for saved in ("final", "ours/checkpoint-4"):
        close(logits(reopen(folder / saved)), logits(plain.model), atol=2e-3, rtol=0)

    (table,) = folder.glob("csv/*layers.1*experts_imbalance.csv")
    rows = list(csv.reader(table.read_text().splitlines()))[1:]
    assert [int(samples) for samples, _ in rows] == [32, 64]
    assert all(1 < float(imbalance) <= 4 for _, imbalance in rows)

    if dist.get_rank() == 0:
        with mock.patch("ds_moe_npu.engine.save_guards.ROLL_CALL_S", 0.1):  # noqa: SIM117
            with pytest.raises(RuntimeError, match=r"hf\.save_pretrained"):
                trainer.save_model(str(folder / "alone"))
        assert not (folder / "alone").exists()
    dist.barrier()

    resumed = _trainer(build("deepseek_v3"), folder / "resumed", config)
    assert _losses(resumed, resume_from_checkpoint=str(folder / "ours" / "checkpoint-2")) == losses


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_trainer_trains_saves_reports_and_resumes(ranks, tmp_path, own_optimizer):
    ranks(2, _isolated, _whole_model, tmp_path, own_optimizer)


def _lora(folder):
    plain = _trainer(with_lora(build()), folder / "plain", section(2), ours=False, save_strategy="no")
    expected = _losses(plain)
    losses = _losses(_trainer(with_lora(build()), folder / "ours", section(2)))
    close(losses, expected)
    assert not list(folder.glob("ours/*/model*"))
    adapted = PeftModel.from_pretrained(build(), folder / "ours" / "checkpoint-4")
    close(logits(adapted), logits(plain.model), atol=2e-3, rtol=0)
    resumed = _trainer(with_lora(build()), folder / "resumed", section(2))
    assert _losses(resumed, resume_from_checkpoint=str(folder / "ours" / "checkpoint-2")) == losses


def test_trainer_with_lora_saves_only_adapters_and_resumes(ranks, tmp_path):
    ranks(2, _isolated, _lora, tmp_path)


def _resharded(folder, lora):
    def model():
        return with_lora(build()) if lora else build()

    def config(ep_size):
        return {key: value for key, value in section(ep_size).items() if key != "optimizer"}

    losses = _losses(_trainer(model(), folder / "first", config(2)))
    if dist.get_rank() == 0:
        reshard(folder / "first" / "checkpoint-2", folder / "moved", ep_size=1, world_size=2)
    dist.barrier()
    names = [{path.name for path in (folder / name).iterdir()} for name in ("first/checkpoint-2", "moved")]
    assert names[0] - names[1] == {"zero_to_fp32.py"}
    close(_losses(_trainer(model(), folder / "on", config(1)), resume_from_checkpoint=str(folder / "moved")), losses)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_trainer_resumes_its_checkpoint_after_reshard(ranks, tmp_path, lora):
    ranks(2, _isolated, _resharded, tmp_path, lora)


def _zero3(folder):
    config = section(1, 3)
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    expected = _losses(_trainer(reopen(folder), folder / "plain", section(1), ours=False, save_strategy="no"))
    # With a stage 3 config alive, transformers partitions the model as it loads it.
    alive = _trainer(build(), folder / "unused", config)
    model = hf.from_pretrained(folder, config)
    assert hasattr(model.lm_head.weight, "ds_id"), alive.args.deepspeed
    close(_losses(_trainer(model, folder / "ours", config)), expected)


def test_trainer_under_zero3(ranks, tmp_path):
    build().save_pretrained(tmp_path)
    ranks(2, _isolated, _zero3, tmp_path)


class _OwnModel(Model):
    def forward(self, x):
        return (super().forward(x),)


def _own_layers(folder):
    data = [{"x": x} for x in torch.randn(64, 6, 8)]
    config = {**section(2), "moe_npu": {"ep_size": 2, "router": {"balance": "bias"}}}
    trainer = _trainer(_OwnModel(config=config), folder, config, data=data)
    _losses(trainer)
    assert trainer.model.blocks[0].moe.deepspeed_moe.gate.e_score_correction_bias.abs().max() > 0
    assert list(folder.glob("checkpoint-4/global_step4/layer_1_expert_3_*"))
    trainer.save_model()
    dist.barrier()
    export(folder / "checkpoint-4", folder / f"exported by {dist.get_rank()}")
    exported = load_file(folder / f"exported by {dist.get_rank()}" / "model.safetensors")
    for saved in (folder, folder / "checkpoint-4"):
        close(load_file(saved / "model.safetensors"), exported)


def test_trainer_steps_npumoe_layers_and_saves_all_their_experts(ranks, tmp_path):
    ranks(2, _isolated, _own_layers, tmp_path)


def _no_deepspeed(folder):
    with pytest.raises(ValueError, match="needs DeepSpeed"):
        Trainer(build(), TrainingArguments(str(folder), use_cpu=True), callbacks=[hf.MoECallback()])


def test_the_callback_needs_a_ds_config(ranks, tmp_path):
    ranks(2, _isolated, _no_deepspeed, tmp_path)
