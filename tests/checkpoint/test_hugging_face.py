"""A converted Hugging Face model's checkpoint is one like any other."""

import importlib
import json
import shutil
from unittest import mock

import pytest
import torch
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from safetensors.torch import load_file

import ds_moe_npu
from tests.checkpoint.jobs import DTYPES, FORMAT_1, succeed
from tests.checkpoint.test_commands import refusal
from tests.support.training import start

models = pytest.importorskip("tests.hf.models")
lora = importlib.import_module("tests.hf.test_lora")
hf = importlib.import_module("ds_moe_npu.hf")
SMALL_GROUP = 2500


def launch(ep_size):
    return start(models.build("granitemoe"), models.section(ep_size, gradient_clipping=0.0), ds_moe_npu.initialize)


def train_and_save(folder):
    engine = launch(2)
    models.train(engine, steps=2)
    engine.save_checkpoint(folder)
    return models.logits(engine.module).cpu(), models.train(engine, first=2)


def resume_and_load(folder):
    engine = launch(1)
    engine.load_checkpoint(folder / "resharded")
    losses = models.train(engine, first=2)
    engine.module.load_state_dict(load_file(folder / "exported/model.safetensors"))
    return models.logits(engine.module).cpu(), losses


def test_converted_model_is_exported_and_resharded(ranks, tmp_path):
    expected = ranks(2, train_and_save, tmp_path / "saved")
    succeed("export", tmp_path / "saved", tmp_path / "exported")
    succeed("reshard", tmp_path / "saved", tmp_path / "resharded", "--ep-size", 1, "--world-size", 2)
    torch.testing.assert_close(ranks(2, resume_and_load, tmp_path), expected, rtol=1e-4, atol=1e-5)


def with_small_groups(function, *args):
    """As in a real model, DeepSpeed then cuts the experts' group, and a stack may exceed its limit alone."""
    with mock.patch.object(split_params_into_different_moe_groups_for_optimizer, "__defaults__", (SMALL_GROUP,)):
        return function(*args)


def test_groups_of_stacks_are_cut_anew_for_another_ep_size(ranks, tmp_path, monkeypatch):
    monkeypatch.setattr("ds_moe_npu.checkpoint.resize.DEFAULT_LIMIT", SMALL_GROUP)
    expected = ranks(2, with_small_groups, train_and_save, tmp_path / "saved")
    succeed("export", tmp_path / "saved", tmp_path / "exported")
    succeed("reshard", tmp_path / "saved", tmp_path / "resharded", "--ep-size", 1, "--world-size", 2)
    states = (next((tmp_path / name).glob("*/mp_rank_00_model_states.pt")) for name in ("saved", "resharded"))
    assert [len(torch.load(path, weights_only=False)["param_shapes"]) for path in states] == [3, 5]
    torch.testing.assert_close(ranks(2, with_small_groups, resume_and_load, tmp_path), expected, rtol=1e-4, atol=1e-5)


def launch_adapted(ep_size, stage, dtype, seed):
    model = lora.with_lora(models.build("gpt_oss"), init_lora_weights=False)
    for weight in model.parameters():
        weight.data += seed * weight.requires_grad
    config = models.section(ep_size, stage, gradient_clipping=0.0, **DTYPES[dtype])
    return start(model, config, ds_moe_npu.initialize)


def save_adapted(folder, *job):
    engine = launch_adapted(2, *job, seed=0)
    models.train(engine, steps=2)
    engine.save_checkpoint(folder / "saved", exclude_frozen_parameters=True)
    engine.module.save_pretrained(folder / "adapter")
    return models.train(engine, first=2)


def resume_adapted(folder, ep_size, *job, **options):
    engine = launch_adapted(ep_size, *job, seed=1)
    engine.load_checkpoint(folder, load_module_strict=False, **options)
    return models.train(engine, first=2)


@pytest.mark.parametrize("job", [(0, "fp32"), (0, "bf16"), (2, "bf16")], ids=str)
def test_sharded_adapters_are_resharded_and_exported_whole(ranks, tmp_path, job):
    expected = ranks(2, save_adapted, tmp_path, *job)
    tolerance = dict.fromkeys(("atol", "rtol"), 1e-4 if job[1] == "fp32" else 5e-2)
    for source, target, ep_size, world in [("saved", "four", 4, 4), ("four", "one", 1, 2), ("one", "back", 2, 2)]:
        succeed("reshard", tmp_path / source, tmp_path / target, "--ep-size", ep_size, "--world-size", world)
    assert ranks(2, resume_adapted, tmp_path / "back", 2, *job) == expected
    torch.testing.assert_close(ranks(2, resume_adapted, tmp_path / "one", 1, *job), expected, **tolerance)
    for source, ep_size in [("four", 2), ("one", 2)]:
        losses = ranks(2, resume_adapted, tmp_path / source, ep_size, *job, load_module_only=True)
        assert [each[0] for each in losses] == [each[0] for each in expected]

    succeed("export", tmp_path / "four", tmp_path / "exported")
    exported = {name.replace(".default", ""): value for name, value in stored(tmp_path / "exported").items()}
    adapter = stored(tmp_path / "adapter")
    torch.testing.assert_close({name: exported[name].to(value.dtype) for name, value in adapter.items()}, adapter)


def load_misfits(folder, stage):
    config = models.section(2, stage)
    with models.restoring_linear():
        start(models.build(), config).save_checkpoint(folder / "without")
        with pytest.raises(ValueError, match=r"from a run without ds_moe_npu.*Start a new run from its weights"):
            start(models.build(), config, ds_moe_npu.initialize).load_checkpoint(folder / "without")

        def engine(order):
            model = models.build()
            return start(model, config, ds_moe_npu.initialize, model_parameters=list(model.parameters())[::order])

        engine(1).save_checkpoint(folder / "ours")
        with pytest.raises(ValueError, match="groups"):
            engine(-1).load_checkpoint(folder / "ours")


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_run_without_us_and_stacks_in_another_order_are_refused(ranks, tmp_path, stage):
    ranks(2, load_misfits, tmp_path, stage)
    assert "a run without ds_moe_npu" in refusal(("export",), tmp_path / "without")


def save_both_ways(folder, family, stage, dtype):
    config = models.section(2, stage, **DTYPES[dtype])
    if family == "deepseek_v3":  # Its bias stays fp32 in a bf16 job.
        config["moe_npu"]["router"] = {"balance": "bias"}
    with models.restoring_linear():
        engine = start(models.build(family), config, ds_moe_npu.initialize)
        models.train(engine, steps=1)
        engine.save_checkpoint(folder / "saved")
        hf.save_pretrained(engine, folder / "live")
    if engine.global_rank == 0:
        models.build(family).config.save_pretrained(folder / "original")


def stored(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


@pytest.mark.parametrize(
    ("family", "stage", "dtype"),
    [("mixtral", 0, "fp32"), ("deepseek_v3", 2, "bf16"), ("gpt_oss", 1, "fp32"), ("granitemoe", 3, "bf16")],
)
def test_export_hf_writes_what_the_job_would_have(ranks, tmp_path, family, stage, dtype):
    ranks(2, save_both_ways, tmp_path, family, stage, dtype)
    original, out = tmp_path / "original", tmp_path / "out"
    companions = {"tokenizer.json": "{}", "chat_template.jinja": "é", "generation_config.json": '{"max_length": 9}'}
    for name, text in (companions | {"model.safetensors": "old weights"}).items():
        (original / name).write_text(text, encoding="utf-8")
    succeed("export", tmp_path / "saved", out, "--hf", original)

    torch.testing.assert_close(stored(out), stored(tmp_path / "live"), rtol=0, atol=0)
    assert {name: (out / name).read_text(encoding="utf-8") for name in companions} == companions
    model = models.reopen(out)
    assert model.dtype == (torch.bfloat16 if dtype == "bf16" else torch.float32)
    assert torch.equal(models.logits(model), models.logits(models.reopen(tmp_path / "live")))


def test_export_hf_refuses_another_models_config(ranks, tmp_path):
    ranks(2, save_both_ways, tmp_path, "qwen3_moe", 1, "fp32")
    config = json.loads((tmp_path / "live/config.json").read_text())
    how = ("export", "--hf", tmp_path / "config.json")
    for change, reason in [
        ({"vocab_size": 51}, "model.embed_tokens.weight is (50, 16) in the checkpoint and (51, 16) in the model"),
        ({"num_hidden_layers": 1}, "absent in the model"),
        ({"tie_word_embeddings": True}, "ties lm_head.weight"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        assert reason in refusal(how, tmp_path / "saved")
    assert "is not of the Qwen3MoeForCausalLM" in refusal(how, shutil.copytree(FORMAT_1 / "saved", tmp_path / "other"))

    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    assert "no tokenizer files" in succeed(*how, tmp_path / "saved", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text()) == config


def save_no_weights(folder):
    model, config = models.build("qwen3_moe").requires_grad_(False), models.section(2)
    del config["optimizer"], config["zero_optimization"]
    engine, *_ = ds_moe_npu.initialize(model=model, config=config)
    engine.save_checkpoint(folder, exclude_frozen_parameters=True)


def test_export_refuses_a_checkpoint_without_weights(ranks, tmp_path):
    ranks(2, save_no_weights, tmp_path / "saved")
    assert "no weights to export" in refusal(("export",), tmp_path / "saved")
