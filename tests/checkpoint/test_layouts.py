"""Unusual jobs: what export or reshard cannot do for them is refused by name."""

import deepspeed
import pytest
import torch
from safetensors.torch import load_file

from ds_moe_npu.checkpoint import resize
from tests.checkpoint.jobs import Job, command, launch, resume, succeed, train, train_and_save
from tests.support.training import Block, Model, ds_config, start
from tests.support.training import train as train_blocks

RESHARD = ("reshard", "--ep-size", 1, "--world-size", 2)


def refusal(how, root):
    status, text = command(*how, root / "saved", root / "refused")
    assert status == 1
    assert not list(root.glob("*refused*"))
    return text.partition(str(root))[2] or text


def save_mixed_ep_sizes(folder):
    model = Model(ep_size=2)
    model.blocks[1] = Block(ep_size=4, aux=model.aux)
    engine = start(model, ds_config(2, bf16={"enabled": True}), deepspeed.initialize)
    train_blocks(engine, steps=1)
    engine.save_checkpoint(folder)
    return [block.moe.deepspeed_moe.experts.deepspeed_experts[-1].w1.weight.detach().cpu() for block in model.blocks]


def test_layers_of_different_ep_size_export_but_do_not_reshard(ranks, tmp_path):
    *_, held = ranks(4, save_mixed_ep_sizes, tmp_path / "saved")
    assert "different ep_size" in refusal(RESHARD, tmp_path)
    succeed("export", tmp_path / "saved", tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    for layer, weight in enumerate(held):
        master = exported[f"blocks.{layer}.moe.deepspeed_moe.experts.deepspeed_experts.3.w1.weight"]
        assert master.dtype == torch.float32
        assert torch.equal(master.bfloat16(), weight)


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (Job(2, frozen=("deepspeed_experts.1.",)), "frozen, grouped or ordered differently"),
        (Job(2, zero={"elastic_checkpoint": True}), "elastic_checkpoint"),
        (
            Job(0, stock=True, groups="split", frozen=("layers.0.deepspeed_moe.experts.",)),
            "without parameter names",
        ),
    ],
    ids=["one-expert-frozen", "elastic", "nameless"],
)
def test_what_cannot_be_resharded_still_exports(ranks, tmp_path, job, reason):
    ep_size = 2 if job.stage else 4
    results = ranks(ep_size, train_and_save, job, ep_size, tmp_path / "saved")
    assert reason in refusal(RESHARD, tmp_path)
    succeed("export", tmp_path / "saved", tmp_path / "out")
    held = {name: value for saved, *_ in results for name, value in saved.items()}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), held, rtol=0, atol=0)


def test_group_that_outgrows_deepspeeds_limit_is_cut_as_the_new_job_cuts_it(ranks, tmp_path, monkeypatch):
    job = Job(2, groups="cut", limit=300)
    monkeypatch.setattr(resize, "DEFAULT_LIMIT", job.limit)
    (*_, expected), *_ = ranks(4, train_and_save, job, 4, tmp_path / "saved")
    succeed(*RESHARD, tmp_path / "saved", tmp_path / "out")
    for losses in ranks(2, resume, job, 1, tmp_path / "out"):
        assert losses == pytest.approx(expected, rel=1e-5)


def save_before_the_first_step(folder):
    engine = launch(Job(2), 2)
    engine.save_checkpoint(folder, client_state={"epoch": 7, "random": torch.arange(6).view(2, 3).t()})
    return train(engine)


def test_checkpoint_without_moments_yet_is_resharded(ranks, tmp_path):
    expected, _ = ranks(2, save_before_the_first_step, tmp_path / "saved")
    succeed(*RESHARD, tmp_path / "saved", tmp_path / "out")
    for losses in ranks(2, resume, Job(2), 1, tmp_path / "out"):
        assert losses == pytest.approx(expected, rel=1e-5)
