"""Once per optimizer step: the balancing bias and the routing statistics."""

import csv
import re
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import ds_moe_npu
from ds_moe_npu import routing_stats
from ds_moe_npu.utils.log import warn_once
from tests.support.layers import build, step, tokens
from tests.support.training import Converted, Model, ds_config, model_of, start, train

SECTION = {"moe_npu": {"router": {"score": "sigmoid", "balance": ["bias", "sequence"], "bias_update_rate": 0.01}}}
RECOMPUTE = [None, partial(checkpoint, use_reentrant=True), partial(checkpoint, use_reentrant=False)]


def balanced_engine(wrap=None, **more):
    model = Model(ep_size=2, config=SECTION, wrap=wrap)
    return start(model, ds_config(2, **SECTION, **more)), model.blocks[0].moe.deepspeed_moe.gate


def follow_bias(wrap, folder):
    settings = {"gradient_accumulation_steps": 3, "bf16": {"enabled": True}}
    engine, gate = balanced_engine(wrap, **settings)
    expected = torch.zeros(4)
    for number in range(2):
        train(engine, steps=1, first=number)
        load = torch.tensor(routing_stats(engine.module, reset=True, group=dist.group.WORLD)["blocks.0.moe"].load)
        assert load.sum() == 4 * 3 * 24 * 2
        expected += 0.01 * (load.float().mean() - load).sign()
        torch.testing.assert_close(gate.e_score_correction_bias.cpu(), expected)
    assert expected.any()

    engine.save_checkpoint(folder)
    losses = train(engine, steps=2, first=2)
    engine, gate = balanced_engine(wrap, **settings)
    engine.load_checkpoint(folder)
    assert train(engine, steps=2, first=2) == losses
    return gate.e_score_correction_bias.tolist()


@pytest.mark.parametrize("wrap", RECOMPUTE, ids=["plain", "reentrant", "non-reentrant"])
def test_bias_moves_once_per_step_alike_on_all_ranks_and_resumes(ranks, tmp_path, wrap):
    first, *others = ranks(4, follow_bias, wrap, str(tmp_path))
    assert others == [first] * 3


def overflow():
    engine, gate = balanced_engine(fp16={"enabled": True, "initial_scale_power": 30})
    train(engine, steps=1)
    return engine.skipped_steps, gate.e_score_correction_bias.tolist()


def test_skipped_step_leaves_the_bias_alone(ranks):
    assert ranks(2, overflow) == [(1, [0] * 4)] * 2


@pytest.mark.parametrize("wrap", RECOMPUTE, ids=["plain", "reentrant", "non-reentrant"])
def test_statistics_count_each_training_pass_once(wrap):
    layer = build(use_rts=False)
    result = step(layer, tokens(40), call=wrap and partial(wrap, layer))
    layer.eval()(tokens(40))
    stats = routing_stats(layer, reset=True)[""]
    assert stats.load == result["counts"].tolist()
    assert stats.imbalance == max(stats.load) / 10
    assert stats.dropped == (~result["output"].any(dim=1)).sum().item() / 40 > 0
    assert routing_stats(layer)[""].load == [0] * 4


def monitor(kind, folder):
    config = ds_config(csv_monitor={"enabled": True, "output_path": folder, "job_name": "job"}, steps_per_print=2)
    engine = start(model_of(kind), config)
    train(engine, steps=2)
    routing_stats(engine.module, reset=True)
    train(engine, steps=2, first=2)
    return routing_stats(engine.module, group=dist.group.WORLD).popitem()


def test_csv_monitor_holds_the_statistics_of_each_interval(ranks, tmp_path, kind):
    path, stats = ranks(2, monitor, kind, str(tmp_path))[0]
    assert stats.bytes_sent > 0
    wanted = {name: getattr(stats, name) for name in ("imbalance", "dropped", "bytes_sent")}
    for name, value in {**wanted, "load_max": max(stats.load), "load_min": min(stats.load)}.items():
        rows = list(csv.DictReader((tmp_path / "job" / f"MoE_{path}_{name}.csv").read_text().splitlines()))
        assert [row["step"] for row in rows] == ["16", "32"]
        assert float(rows[1][name]) == value


@pytest.mark.parametrize(("capacity", "expected"), [(0.3, 1), (4, 0)])
def test_heavy_dropping_earns_one_warning(capacity, expected):
    warn_once.cache_clear()
    layer = build(capacity_factor=capacity, min_capacity=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(100):
            layer(tokens(40))
    assert sum("drops more than 25%" in str(warning.message) for warning in caught) == expected


def read_breakdown(kind):
    engine = start(model_of(kind), ds_config(wall_clock_breakdown=True))
    return breakdown_of_a_step(engine)


def breakdown_of_a_step(engine):
    with mock.patch("deepspeed.runtime.engine.log_dist") as log:
        train(engine, steps=1)
    (line,) = (call.args[0] for call in log.call_args_list if "1st_a2a" in str(call))
    assert len(engine.moe_layers) == 2
    return {name: float(ms) for name, ms in re.findall(r"(\w+): ([\d.]+)", line)}


def test_wall_clock_breakdown_has_every_time(ranks, kind):
    for times in ranks(2, read_breakdown, kind):
        parts = [times["1st_a2a"], times["2nd_a2a"], *([times["top_k"]] if kind == "NPUMoE" else [])]
        assert min(parts) > 0
        assert times["fwd_moe"] > sum(parts)


def under_zero3(folder):
    monitoring = {"csv_monitor": {"enabled": True, "output_path": folder, "job_name": "job"}, "steps_per_print": 1}
    config = ds_config(3, wall_clock_breakdown=True, **monitoring)
    # ZeRO-3 replaces `linear` for the whole process, and these ranks go on to serve other tests.
    with mock.patch.object(torch.nn.functional, "linear", torch.nn.functional.linear):
        engine = start(Converted(), config, ds_moe_npu.initialize)
        times = breakdown_of_a_step(engine)
        engine.destroy()
    return times["fwd_moe"]


def test_experts_that_zero3_holds_whole_are_timed_and_monitored(ranks, tmp_path):
    pytest.importorskip("transformers")
    assert min(ranks(2, under_zero3, str(tmp_path))) > 0
    assert len(list(tmp_path.glob("job/MoE_*_imbalance.csv"))) == 2
