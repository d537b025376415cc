"""Pipelines whose stages differ, as when one has no experts."""

import csv
from functools import partial

import deepspeed
import pytest
import torch
from deepspeed import DeepSpeedConfig, DeepSpeedEngine
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from safetensors.torch import load_file
from torch import nn

from ds_moe_npu import initialize, routing_stats
from ds_moe_npu.utils.private import DEEPSPEED
from tests.checkpoint.jobs import assert_are_masters_of, succeed, weights
from tests.engine.matrix import Setting, circumstances
from tests.engine.settings import FP16, FP32_SUMS, Fused
from tests.product.commands import launch
from tests.support.layers import HIDDEN, PLAIN, assert_same, rank, tokens
from tests.support.training import Block, ds_config, outcome, start
from tests.support.training import train as train_plainly


def seeded(seed, build, *arguments):
    torch.manual_seed(seed)
    return build(*arguments)


class Dense(nn.Linear):
    def __init__(self, seed):
        seeded(seed, super().__init__, HIDDEN, HIDDEN, False)


class Sparse(Block):
    def __init__(self, seed, ep_size):
        seeded(seed, partial(super().__init__, ep_size=ep_size, **PLAIN))


def pipeline(ep_sizes, stages=2, tied=True):
    """Each half has a tied weight and a layer with this `ep_size`, or with None a dense one."""
    middle = [LayerSpec(Sparse, n, size) if size else LayerSpec(Dense, n) for n, size in enumerate(ep_sizes, start=1)]
    layers = [TiedLayerSpec("ends", Dense, 0), *middle, TiedLayerSpec("ends" if tied else "last", Dense, 0)]
    return PipelineModule(layers, num_stages=stages, loss_fn=nn.MSELoss(), partition_method="uniform")


def train(engine, steps, first=0):
    """Ranks r and r + 2 see the same tokens, so four replicas train as two do."""
    batches = (tokens(4, 6, seed=10 * step + rank() % 2) for step in range(first, first + steps))
    data = ((x, x.flip(-1)) for x in (batch.to(next(engine.parameters()).dtype) for batch in batches))
    return [engine.train_batch(data).item() for _ in range(steps)]


def compare_with_one_stage(ep_sizes, stage, settings, tolerance, folder, initialize):
    def engine_of(stages):
        config, arguments = ds_config(stage, gradient_clipping=0.05, **settings), {}
        # So large an eps makes the update follow the gradient's size, and so the clipping.
        config["optimizer"]["params"].update(lr=0.5, eps=0.1)
        if config.pop("fused", False):
            arguments = {"optimizer": Fused}
            del config["optimizer"]
        model = pipeline(ep_sizes, stages)
        return start(model, config, initialize, model_parameters=list(model.parameters()), **arguments)

    with circumstances(Setting({}, ranks=4)):
        whole = engine_of(1)
        expected = outcome(whole, train(whole, 2))
        engine = engine_of(2)
        actual = outcome(engine, train(engine, 2))
        assert_same(actual, {name: expected[name] for name in actual}, tolerance)
        if whole.get_global_grad_norm() is not None:
            assert float(engine.get_global_grad_norm()) == pytest.approx(float(whole.get_global_grad_norm()), rel=0.02)
        engine.save_checkpoint(folder)
        losses = train(engine, 2, first=2)
        engine.load_checkpoint(folder)
        assert train(engine, 2, first=2) == losses


CASES = {
    "dense first": ((None, 2), 1, {}, 2e-5),
    "dense last, stage 0": ((2, None), 0, {}, 2e-5),
    "two ep_sizes": ((1, 2), 1, {}, 2e-5),
    "bf16 optimizer": ((None, 2), 1, FP32_SUMS, 0.02),
    "fp16, stage 0": ((None, 2), 0, FP16, 0.004),
    "fused fp16, stage 0": ((2, None), 0, FP16 | {"fused": True}, 0.004),
}


@pytest.mark.parametrize(
    ("case", "start_with"),
    [*((case, deepspeed.initialize) for case in CASES), ("dense first", initialize)],
    ids=[*CASES, "our initialize"],
)
def test_unlike_stages_train_as_one_stage_does_and_resume(ranks, tmp_path, case, start_with):
    if DEEPSPEED.is_before("0.20") and case in ("dense last, stage 0", "bf16 optimizer", "fused fp16, stage 0"):
        pytest.skip("DeepSpeed 0.16.9 cannot train or resume experts this way on a CPU, even in one stage")
    ranks(4, compare_with_one_stage, *CASES[case], str(tmp_path), start_with)


def monitored(folder, **more):
    return ds_config(csv_monitor={"enabled": True, "output_path": folder, "job_name": "job"}, steps_per_print=1, **more)


def monitor(ep_sizes, folder):
    engine = start(pipeline(ep_sizes), monitored(folder), deepspeed.initialize)
    train(engine, 1)
    return routing_stats(engine.module, group=engine.data_parallel_group)


@pytest.mark.parametrize("ep_sizes", [(None, 1), (1, 1)])
def test_every_stages_statistics_reach_the_monitor(ranks, tmp_path, ep_sizes):
    first, last = ranks(2, monitor, ep_sizes, str(tmp_path))
    assert len(first | last) == len(list(filter(None, ep_sizes)))
    for path, stats in (first | last).items():
        (row,) = csv.DictReader((tmp_path / "job" / f"MoE_{path}_load_max.csv").read_text().splitlines())
        assert float(row["load_max"]) == max(stats.load)


def start_without_our_layers():
    engine = start(pipeline((None, None)), ds_config(1), deepspeed.initialize)
    return engine.save_checkpoint.__func__ is deepspeed.DeepSpeedEngine.save_checkpoint


def test_pipeline_without_our_layers_is_left_alone(ranks):
    assert all(ranks(2, start_without_our_layers))


LATE_IMPORT = """
import deepspeed
import torch
from deepspeed.pipe import LayerSpec, PipelineModule

import ds_moe_npu

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.moe = ds_moe_npu.NPUMoE(4, torch.nn.Linear(4, 4), 2)

deepspeed.init_distributed()
model = PipelineModule([LayerSpec(torch.nn.Linear, 4, 4), LayerSpec(Block)], num_stages=2, partition_method="uniform")
arguments = {"model": model, "config": {"train_batch_size": 1}, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
if model.stage_id == 1:
    try:
        deepspeed.initialize(**arguments)
    except RuntimeError as error:
        print("refused:", error)
ds_moe_npu.initialize(**arguments)
print(f"stage {model.stage_id} has started")
"""


@pytest.mark.slow
def test_import_that_only_one_stage_makes_is_refused_and_our_initialize_is_the_way_out(tmp_path):
    (tmp_path / "late.py").write_text(LATE_IMPORT)
    printed = launch("late.py", cwd=tmp_path).stdout
    assert "refused: NPUMoE was first imported while this pipeline stage built its layers" in printed
    assert "stage 0 has started" in printed
    assert "stage 1 has started" in printed


def project(module, x):
    return nn.functional.linear(x, module.weight.t())


def mixed_layers(ep_sizes):
    """As in Megatron-DeepSpeed: functions between the modules, and a `forward_fn` for the tied output layer."""
    first, last = (Sparse(n, size) if size else Dense(n) for n, size in enumerate(ep_sizes, start=1))
    frozen = Dense(3).requires_grad_(False)
    head = TiedLayerSpec("ends", Dense, 0, forward_fn=project)
    layers = [TiedLayerSpec("ends", Dense, 0), torch.tanh, first, last, frozen, head]
    return PipelineModule(layers, num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform")


def resume_mixed_layers(ep_sizes, folder):
    config = ds_config(1, checkpoint={"parallel_write": {"pipeline_stage": True}})
    engine = start(mixed_layers(ep_sizes), config)
    train(engine, 1)
    engine.save_checkpoint(folder)
    saved, losses = weights(engine), train(engine, 1, first=1)
    engine.load_checkpoint(folder)
    assert train(engine, 1, first=1) == losses
    engine.load_checkpoint(folder, load_module_only=True)
    torch.testing.assert_close(weights(engine), saved, rtol=0, atol=0)
    return saved


@pytest.mark.parametrize("ep_sizes", [(2, None), (None, 2)], ids=["dense last", "dense first"])
def test_functions_frozen_layers_and_a_tied_forward_fn_resume_export_and_reshard(ranks, tmp_path, ep_sizes):
    held = ranks(4, resume_mixed_layers, ep_sizes, str(tmp_path / "saved"))
    succeed("export", tmp_path / "saved", tmp_path / "export")
    assert_are_masters_of(load_file(tmp_path / "export/model.safetensors"), held)
    succeed("reshard", tmp_path / "saved", tmp_path / "resharded", "--ep-size", 1, "--world-size", 2)


class Stage(nn.Module):
    """One stage of a pipeline that has a schedule of its own. Only the first has experts."""

    def __init__(self, stage):
        super().__init__()
        self.add_module(f"stage_{stage}", Dense(0) if stage else Sparse(0, 2))

    def forward(self, x):
        return next(self.children())(x).square().mean()


def construct_positionally(model, config, mpu, model_parameters):
    config_class = DeepSpeedConfig(config, mpu)
    return [DeepSpeedEngine(None, model, None, model_parameters, None, None, mpu, None, None, config, config_class)]


def run_own_schedule(folder, stage, start_with):
    grid = pipeline((None, None)).mpu()
    engine = start(Stage(grid.get_stage_id()), ds_config(stage), start_with, mpu=grid)
    train_plainly(engine, 1)
    engine.save_checkpoint(folder)
    saved, losses = weights(engine), train_plainly(engine, 2, first=1)
    engine.load_checkpoint(folder)
    assert train_plainly(engine, 2, first=1) == losses
    if engine.has_moe_layers:
        with pytest.raises(RuntimeError, match="only the first pipeline stage"):
            engine.save_16bit_model(folder)
    return saved


@pytest.mark.parametrize(
    ("stage", "start_with"), [(0, deepspeed.initialize), (1, construct_positionally)], ids=["initialize", "positional"]
)
def test_pipeline_mpu_without_a_pipeline_module_resumes_exports_and_reshards(ranks, tmp_path, stage, start_with):
    if stage == 0 and DEEPSPEED.is_before("0.20"):
        pytest.skip("this DeepSpeed cannot resume any MoE model at stage 0 in fp32")
    held = ranks(4, run_own_schedule, str(tmp_path / "saved"), stage, start_with)
    succeed("export", tmp_path / "saved", tmp_path / "export")
    assert_are_masters_of(load_file(tmp_path / "export/model.safetensors"), held)
    succeed("reshard", tmp_path / "saved", tmp_path / "resharded", "--ep-size", 1, "--world-size", 2)
