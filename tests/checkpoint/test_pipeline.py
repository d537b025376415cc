"""A pipeline's stages are exported as one model, and resume on other ranks."""

import itertools
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from safetensors.torch import load_file
from torch import nn

from tests.checkpoint.jobs import DTYPES, FP32_SUMS, assert_are_masters_of, succeed, weights
from tests.checkpoint.test_commands import edit, refusal
from tests.checkpoint.test_interrupted import everything
from tests.checkpoint.test_round_trip import assert_same_optimizer_files
from tests.support.faults import before_each_change, full_disk
from tests.support.layers import HIDDEN, PLAIN, tokens
from tests.support.training import Block, ds_config, start

BATCH, TAG = 4, "global_step2"
TO_ONE_RANK_EACH = ("reshard", "--ep-size", 1, "--world-size", 2)


def launch(stage, dtype, dense, ep_size, **more):
    """Two stages between tied layers. Stage `dense` has no experts."""
    torch.manual_seed(0)
    tied = TiedLayerSpec("ends", nn.Linear, HIDDEN, HIDDEN, bias=False)
    middle = [nn.Linear(HIDDEN, HIDDEN) if n == dense else Block(ep_size=ep_size, **PLAIN) for n in range(2)]
    model = PipelineModule([tied, *middle, tied], num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform")
    config = ds_config(stage, **DTYPES[dtype], gradient_clipping=0.0, **more)
    config["train_micro_batch_size_per_gpu"] = 2 * BATCH // dist.get_world_size()
    return start(model, config)


def train(engine, steps=2):
    def batch():
        x = tokens(BATCH, 6, seed=engine.global_steps).chunk(engine.dp_world_size)[engine.grid.data_parallel_id]
        return (x.to(next(engine.parameters()).dtype),) * 2

    with mock.patch.object(type(get_accelerator()), "is_fp16_supported", return_value=True):
        return [engine.train_batch(iter([batch()])).item() for _ in range(steps)]


def train_and_save(job, ep_size, folder):
    engine = launch(*job, ep_size)
    train(engine)
    engine.save_checkpoint(str(folder))
    return weights(engine), train(engine)


def resume(job, ep_size, folder, again):
    # DeepSpeed cannot load what a bf16 pipeline saves at stage 0. These settings give the same optimizer.
    engine = launch(1, *job[1:], ep_size, **FP32_SUMS) if job[:2] == (0, "bf16") else launch(*job, ep_size)
    engine.load_checkpoint(str(folder))
    engine.save_checkpoint(str(again))
    return train(engine)


@pytest.mark.parametrize(
    ("job", "before", "after"),
    [
        ((1, "fp32", None), (2, 4), (1, 2)),
        ((0, "bf16", None), (1, 2), (2, 4)),
        ((1, "bf16", 0), (1, 2), (2, 4)),
        ((0, "fp16", 1), (2, 4), (1, 2)),
    ],
    ids=["zero1", "zero0-bf16", "zero1-bf16-first-dense", "zero0-fp16-last-dense"],
)
def test_export_and_reshard_keep_the_pipeline(ranks, tmp_path, job, before, after):
    source, target = tmp_path / "source", tmp_path / "target"
    held, losses = zip(*ranks(before[1], train_and_save, job, before[0], source), strict=True)

    succeed("export", source, tmp_path / "export")
    exported = load_file(tmp_path / "export/model.safetensors")
    assert_are_masters_of(exported, held)

    succeed("reshard", source, target, "--ep-size", after[0], "--world-size", after[1])
    for resumed in ranks(after[1], resume, job, after[0], target, tmp_path / "again"):
        assert resumed == pytest.approx(losses[0], rel=1e-5 if job[1] == "fp32" else 2e-2)
    assert_same_optimizer_files(target, tmp_path / "again")


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    ranks(2, train_and_save, (1, "fp32", 0), 1, folder := tmp_path_factory.mktemp("pipeline"))
    return folder


@pytest.fixture
def checkpoint(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "checkpoint")


def refuse_to_load(checkpoint, message):
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        launch(1, "fp32", 0, 1).load_checkpoint(str(checkpoint))


@pytest.mark.parametrize(
    "file",
    [
        "mp_rank_01_model_states.pt",
        "layer_0_expert_3_mp_rank_01_model_states.pt",
        "zero_pp_rank_0_mp_rank_01_optim_states.pt",
        "layer_00-model_states.pt",
        "layer_01-model_states.pt",
    ],
)
def test_missing_file_of_a_stage_is_named(ranks, checkpoint, file):
    (checkpoint / TAG / file).unlink()
    for how in (("export",), TO_ONE_RANK_EACH):
        assert f"{file} is missing" in refusal(how, checkpoint)
    ranks(2, refuse_to_load, checkpoint, f"{file} is missing")


def without_records(checkpoint):
    """As stock DeepSpeed writes it."""
    for path in (checkpoint / TAG).glob("*.pt"):
        torch.save(dict(torch.load(path, weights_only=False)), path)


def test_layers_of_a_stock_checkpoint_are_found_from_zeros_list(checkpoint, tmp_path):
    succeed("export", checkpoint, tmp_path / "ours")
    without_records(checkpoint)
    succeed("export", checkpoint, tmp_path / "stock")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("ours", "stock")))
    (checkpoint / TAG / "layer_01-model_states.pt").unlink()
    assert "layer 1 is missing" in refusal(("export",), checkpoint)


def test_stock_checkpoint_resumes_as_ours_does(ranks, checkpoint, tmp_path):
    expected = ranks(2, resume, (1, "fp32", 0), 1, checkpoint, tmp_path / "again")
    without_records(checkpoint)
    assert ranks(2, resume, (1, "fp32", 0), 1, checkpoint, tmp_path / "again") == expected


def test_missing_layer_is_named_without_zero_too(ranks, tmp_path):
    ranks(2, train_and_save, (0, "fp16", 0), 1, checkpoint := tmp_path / "checkpoint")
    (checkpoint / TAG / "layer_01-model_states.pt").unlink()
    assert "layer_01-model_states.pt is missing" in refusal(("export",), checkpoint)


def test_layer_of_another_save_is_refused(ranks, checkpoint, tmp_path):
    ranks(2, train_and_save, (1, "fp32", 0), 1, tmp_path / "other")
    shutil.copy(tmp_path / "other" / TAG / "layer_01-model_states.pt", checkpoint / TAG)
    assert "layer_01-model_states.pt is of another save" in refusal(("export",), checkpoint)
    ranks(2, refuse_to_load, checkpoint, "is of another save")


def save_over_a_tag_with_a_full_disk(root):
    engine, reader = launch(1, "fp32", 0, 1), launch(1, "fp32", 0, 1)
    train(engine, 1)
    engine.save_checkpoint(root, "same")
    old = everything(engine)
    train(engine, 1)
    for victim, failing in itertools.product(range(2), range(4)):  # Each stage writes at least four files.
        writes = itertools.count()

        def act(_number, event, writes=writes, fault=(victim, "write"), failing=failing):
            if (dist.get_rank(), event) == fault and next(writes) == failing:
                full_disk()

        with before_each_change(root, act), pytest.raises(OSError, match="No space left"):
            engine.save_checkpoint(root, "same")
        reader.load_checkpoint(root)
        assert everything(reader) == old


def test_save_that_fails_on_one_stage_raises_on_all_and_keeps_the_earlier_one(ranks, tmp_path):
    ranks(2, save_over_a_tag_with_a_full_disk, tmp_path)


def test_stage_of_another_step_is_refused(checkpoint):
    edit(checkpoint / TAG / "mp_rank_01_model_states.pt", lambda state: state.update(global_steps=1))
    assert "mp_rank_01_model_states.pt is of another step" in refusal(("export",), checkpoint)


def test_sizes_must_fit_a_stage(checkpoint):
    assert "multiple of the 2 pipeline stages" in refusal(("reshard", "--ep-size", 1, "--world-size", 3), checkpoint)
    assert "of a pipeline stage (2)" in refusal(("reshard", "--ep-size", 4, "--world-size", 4), checkpoint)
