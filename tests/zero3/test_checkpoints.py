"""Resuming, exporting and resharding under ZeRO-3."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import load_file

from ds_moe_npu import explain, initialize
from tests.checkpoint.jobs import command, succeed
from tests.hf.models import close
from tests.hf.test_lora import with_lora
from tests.support.layers import Gated
from tests.support.training import start
from tests.zero3.jobs import Ours, build, config, engine_of, exportable, train, train_plainly

FIXTURE = Path(__file__).with_name("fixture")
SUBGROUPS = {"zero": {"sub_group_size": 300}}  # so that there are several of each kind


class _Scaled(Gated):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += len(x)
        return super().forward(x)


def _model(kind, ep_size):
    if kind == "LoRA":
        return with_lora(build("qwen3_moe"))
    if kind == "a shared layer":
        model = Ours(ep_size)
        model.blocks[1].moe = model.blocks[0].moe
        return model
    if kind == "frozen experts with buffers":
        model = Ours(ep_size, {"router": {"balance": "bias", "bias_update_rate": 0.1}}, expert=_Scaled)
        for block in model.blocks:
            block.moe.deepspeed_moe.experts.requires_grad_(False)
        return model
    return build(kind, ep_size)


def _saving(kind, ep_size, folder, settings=SUBGROUPS):
    """The first three steps, and the two that follow the checkpoint."""
    engine = engine_of(_model(kind, ep_size), ep_size, **settings)
    before = train(engine)
    engine.save_checkpoint(folder, exclude_frozen_parameters=kind == "LoRA")
    return before, train(engine, 2, first=3), explain(engine)


def _resuming(kind, ep_size, folder, settings=SUBGROUPS):
    model = _model(kind, ep_size)
    for weight in model.parameters():
        weight.data += weight.requires_grad or kind != "LoRA"
    engine = engine_of(model, ep_size, **settings)
    engine.load_checkpoint(folder, load_module_strict=kind != "LoRA")
    return train(engine, 2, first=3)


@pytest.mark.parametrize(
    ("kind", "ep_size"), [("NPUMoE", 2), ("NPUMoE", 4), ("qwen3_moe", 4), ("deepseek_v3", 2), ("gpt_oss", 2)]
)
def test_a_job_matches_one_process_resumes_exactly_and_goes_on_with_fewer_ranks(ranks, tmp_path, kind, ep_size):
    before, after, explained = ranks(4, _saving, kind, ep_size, tmp_path / "saved")[0]
    assert explained.count("experts: grouped matmul") == explained.count("schedule: pipelined") == 2
    plain = build(kind)
    close(before, train_plainly(plain))
    succeed("export", tmp_path / "saved", tmp_path / "exported")
    close(load_file(tmp_path / "exported" / "model.safetensors"), exportable(plain), atol=5e-4)
    assert ranks(4, _resuming, kind, ep_size, tmp_path / "saved")[0] == after
    succeed("reshard", tmp_path / "saved", tmp_path / "fewer", "--ep-size", 2, "--world-size", 2)
    close(ranks(2, _resuming, kind, 2, tmp_path / "fewer")[0], after, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("LoRA", {}),
        ("a shared layer", {}),
        ("frozen experts with buffers", {}),
        ("mixtral", {"use_data_before_expert_parallelism": True, "scheduler": {"type": "WarmupLR", "params": {}}}),
        ("NPUMoE", {"bf16": {"enabled": True}}),
    ],
)
def test_there_and_back_again_loses_nothing(ranks, tmp_path, kind, settings):
    _, after, _ = ranks(2, _saving, kind, 2, tmp_path / "saved", settings)[0]
    succeed("reshard", tmp_path / "saved", tmp_path / "more", "--ep-size", 2, "--world-size", 4)
    tolerance = 2e-2 if "bf16" in settings else 1e-5
    close(ranks(4, _resuming, kind, 2, tmp_path / "more", settings)[0], after, atol=tolerance, rtol=tolerance)
    succeed("reshard", tmp_path / "more", tmp_path / "odd", "--ep-size", 1, "--world-size", 3)
    succeed("reshard", tmp_path / "odd", tmp_path / "back", "--ep-size", 2, "--world-size", 2)
    assert ranks(2, _resuming, kind, 2, tmp_path / "back", settings)[0] == after
    for name in ("saved", "odd"):
        succeed("export", tmp_path / name, tmp_path / f"{name}-whole")
    close(*(load_file(tmp_path / f"{name}-whole/model.safetensors") for name in ("saved", "odd")), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["LoRA", "gpt_oss"])
def test_a_converted_model_moves_between_ep_size_1_and_2(ranks, tmp_path, kind):
    before, after, _ = ranks(2, _saving, kind, 1, tmp_path / "one")[0]
    close(before, train_plainly(_model(kind, 1)))
    assert ranks(2, _resuming, kind, 1, tmp_path / "one")[0] == after
    for source, target, ep_size in [("one", "two", 2), ("two", "back", 1)]:
        succeed("reshard", tmp_path / source, tmp_path / target, "--ep-size", ep_size, "--world-size", 2)
        close(ranks(2, _resuming, kind, ep_size, tmp_path / target)[0], after, atol=1e-5, rtol=1e-5)
    assert (
        get_fp32_state_dict_from_zero_checkpoint(str(tmp_path / "back")).keys()
        == get_fp32_state_dict_from_zero_checkpoint(str(tmp_path / "one")).keys()
    )


def test_the_committed_checkpoint_resumes_and_reshards(ranks, tmp_path):
    expected = json.loads((FIXTURE / "expected.json").read_text())
    close(ranks(2, _resuming, "NPUMoE", 2, FIXTURE)[0], expected)
    succeed("reshard", FIXTURE, tmp_path, "--ep-size", 4, "--world-size", 4)
    close(ranks(4, _resuming, "NPUMoE", 4, tmp_path)[0], expected)


def _misfits(folder):
    for ep_size, settings, message in [
        (1, SUBGROUPS, "of ep_size 2. This job .* of ep_size 1"),
        (2, {}, "same sub_group_size"),
    ]:
        engine = engine_of(Ours(ep_size), ep_size, **settings)
        with pytest.raises(ValueError, match=message):
            engine.load_checkpoint(FIXTURE)
    engine = engine_of(Ours(2), 2, zero={"stage3_gather_16bit_weights_on_model_save": True})
    engine.save_16bit_model(folder)
    if torch.distributed.get_rank() == 0:
        saved = torch.load(folder / "pytorch_model.bin")
        assert {key: value.shape for key, value in saved.items()} == {
            key: value.shape for key, value in Ours(1).state_dict().items()
        }


def test_nothing_takes_one_ranks_experts_for_anothers_or_for_all(ranks, tmp_path):
    ranks(2, _misfits, tmp_path)
    with pytest.raises(NotImplementedError, match="partitioned over expert replica groups"):
        get_fp32_state_dict_from_zero_checkpoint(str(FIXTURE))


def _is_left_out(name):
    return name == "bend.weight" or "blocks.1.moe.deepspeed_moe.experts" in name


def _with_own_optimizer(ep_size, shift=0):
    model, settings = Ours(ep_size), config(ep_size)
    del settings["optimizer"]
    model.embedding.requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.data += shift * _is_left_out(name)
    trained = [weight for name, weight in model.named_parameters() if weight.requires_grad and not _is_left_out(name)]
    optimizer = torch.optim.AdamW([{"params": [], "lr": 1.0}, {"params": trained}], lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    return start(model, settings, initialize, optimizer=optimizer, lr_scheduler=scheduler)


def _saving_with_own_optimizer(folder, exclude_frozen):
    engine = _with_own_optimizer(2)
    train(engine, 1)
    assert engine.get_lr() == [0.005]
    engine.save_checkpoint(folder, exclude_frozen_parameters=exclude_frozen)
    return train(engine, 2, first=1)


def _resuming_with_own_optimizer(folder, ep_size, exclude_frozen):
    engine = _with_own_optimizer(ep_size, shift=1)
    engine.load_checkpoint(folder, load_module_strict=not exclude_frozen)
    return train(engine, 2, first=1)


@pytest.mark.parametrize("exclude_frozen", [False, True])
def test_an_empty_group_keeps_the_schedule_and_weights_outside_the_optimizer_are_saved(ranks, tmp_path, exclude_frozen):
    after = ranks(2, _saving_with_own_optimizer, tmp_path / "saved", exclude_frozen)[0]
    assert ranks(2, _resuming_with_own_optimizer, tmp_path / "saved", 2, exclude_frozen)[0] == after
    succeed("reshard", tmp_path / "saved", tmp_path / "more", "--ep-size", 4, "--world-size", 4)
    close(ranks(4, _resuming_with_own_optimizer, tmp_path / "more", 4, exclude_frozen)[0], after, atol=1e-5, rtol=1e-5)
    succeed("export", tmp_path / "saved", tmp_path / "whole")
    exported, first = load_file(tmp_path / "whole" / "model.safetensors"), exportable(Ours(1))
    assert all(exported[name].equal(first[name]) for name in filter(_is_left_out, first))


def test_export_names_the_weights_that_an_earlier_release_did_not_save(ranks, tmp_path):
    ranks(2, _saving_with_own_optimizer, tmp_path / "saved", False)
    for file in tmp_path.glob("saved/*/*_model_states.pt"):
        state = torch.load(file, weights_only=False)
        del state["frozen_param_shapes"]["bend.weight"], state["frozen_param_fragments"]["bend.weight"]
        torch.save(state, file)
    with pytest.warns(RuntimeWarning, match=r"has no values for bend\.weight:"):
        succeed("export", tmp_path / "saved", tmp_path / "whole")


@pytest.mark.parametrize("kind", ["model", "optim"])
def test_a_missing_or_misplaced_file_is_named(tmp_path, kind):
    root = shutil.copytree(FIXTURE, tmp_path / "saved")
    first, second = sorted(root.glob(f"*/*_{kind}_states.pt"))
    second.unlink()
    assert f"{second.name} is missing" in command("export", root, tmp_path / "out")[1]
    shutil.copy(first, second)
    assert f"was saved as {first.name}" in command("export", root, tmp_path / "out")[1]


def _saving_16_bits(folder):
    model, whole = Ours(2), exportable(Ours(1))
    model.embedding.requires_grad_(False)
    model.blocks[0].moe.deepspeed_moe.experts.requires_grad_(False)
    engine = engine_of(model, 2, zero={"stage3_gather_16bit_weights_on_model_save": True})
    engine.save_16bit_model(folder, "all.bin")
    engine.save_16bit_model(folder, "trained.bin", exclude_frozen_parameters=True)
    if torch.distributed.get_rank() == 0:
        close(torch.load(folder / "all.bin"), whole, atol=0, rtol=0)
        frozen = ("embedding.", "head.", "blocks.0.moe.deepspeed_moe.experts.")
        assert set(torch.load(folder / "trained.bin")) == {name for name in whole if not name.startswith(frozen)}


def test_16_bit_model_has_the_frozen_weights_unless_they_are_excluded(ranks, tmp_path):
    ranks(2, _saving_16_bits, tmp_path)
