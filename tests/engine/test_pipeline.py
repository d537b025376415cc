"""Pipelines whose stages differ, as when one has no experts."""

import contextlib
import csv
from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn

from ds_moe_npu import initialize, log, routing_stats
from ds_moe_npu.private import DEEPSPEED
from tests.engine.matrix import Setting, circumstances
from tests.engine.settings import FP16, FP32_SUMS, UNCLIPPED, Fused
from tests.support.layers import HIDDEN, PLAIN, assert_same, rank, tokens
from tests.support.placement import cpu_only
from tests.support.ranks import Pools
from tests.support.training import Block, ds_config, outcome, start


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


def compare_with_one_stage(ep_sizes, stage, settings, tolerance, folder):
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


@pytest.mark.parametrize("case", CASES)
def test_unlike_stages_train_as_one_stage_does_and_resume(ranks, tmp_path, case):
    if DEEPSPEED.is_before("0.20") and case in ("dense last, stage 0", "bf16 optimizer", "fused fp16, stage 0"):
        pytest.skip("DeepSpeed 0.16.9 cannot train or resume experts this way on a CPU, even in one stage")
    ranks(4, compare_with_one_stage, *CASES[case], str(tmp_path))


def monitored(folder, **more):
    return ds_config(csv_monitor={"enabled": True, "output_path": folder, "job_name": "job"}, steps_per_print=1, **more)


def monitor(ep_sizes, folder):
    engine = start(pipeline(ep_sizes), monitored(folder), initialize)
    train(engine, 1)
    return routing_stats(engine.module, group=engine.data_parallel_group)


@pytest.mark.parametrize("ep_sizes", [(None, 1), (1, 1)])
def test_every_stages_statistics_reach_the_monitor(ranks, tmp_path, ep_sizes):
    first, last = ranks(2, monitor, ep_sizes, str(tmp_path))
    assert len(first | last) == len(list(filter(None, ep_sizes)))
    for path, stats in (first | last).items():
        (row,) = csv.DictReader((tmp_path / "job" / f"MoE_{path}_load_max.csv").read_text().splitlines())
        assert float(row["load_max"]) == max(stats.load)


def start_plainly(folder):
    log.warn_once.cache_clear()
    engine = start(pipeline((1, 1)), monitored(folder, **UNCLIPPED), deepspeed.initialize)
    if dist.get_rank() == 0:
        return train(engine, 1)
    with pytest.warns(RuntimeWarning, match=r"do not reach the monitor.*ds_moe_npu\.initialize"):
        return train(engine, 1)


def test_under_plain_initialize_no_stage_waits_for_anothers_statistics(ranks, tmp_path):
    first, last = ranks(2, start_plainly, str(tmp_path))
    assert first == last
    assert [path.name for path in tmp_path.glob("job/MoE_*_load_max.csv")] == ["MoE_1.moe_load_max.csv"]


def resume_plainly(folder):
    engine = start(pipeline((1, None), tied=False), monitored(folder, **UNCLIPPED), deepspeed.initialize)
    train(engine, 1)
    engine.save_checkpoint(folder)
    losses = train(engine, 1, first=1)
    engine.load_checkpoint(folder, load_module_only=True)
    return losses, train(engine, 1, first=1)


@cpu_only("under NCCL, a new group waits for all ranks, and a dense stage never makes the expert groups")
def test_under_plain_initialize_a_dense_stage_runs_where_it_does_with_stock(tmp_path):
    # Only one stage makes the expert groups, so these ranks could make no further group together.
    with contextlib.closing(Pools()) as pools:
        for losses, resumed in pools.run(2, resume_plainly, str(tmp_path)):
            assert resumed == losses
