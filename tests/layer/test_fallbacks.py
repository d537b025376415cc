"""The settings that choose a schedule, and the one line that each slower path logs."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from ds_moe_npu import MoEConfig, ops
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.utils import log
from tests.support.layers import HIDDEN, PLAIN, Clamped, Gated, assert_same, build, experts_of, rank, step, tokens


@contextlib.contextmanager
def logged():
    lines = []
    with mock.patch.object(log, "_logged", set()), mock.patch.object(log.logger, "warning", lines.append):
        yield lines


def run_twice(section, expert=Gated, hooked=()):
    """What two steps of two layers log, how the last explains itself, and its transfers of tokens in one step."""
    with logged() as lines:
        for _ in range(2):
            layer = build(expert=expert, section=section, ep_size=2, k=2, **PLAIN)
            if rank() in hooked:
                experts_of(layer)[0].register_forward_hook(lambda *_: None)
            step(layer, tokens(9))
            with mock.patch.object(
                ExpertGroup, "exchange", autospec=True, side_effect=ExpertGroup.exchange
            ) as exchange:
                step(layer, tokens(9))
    return lines, layer.explain(), sum(call.args[1].shape[1] == HIDDEN for call in exchange.call_args_list)


@pytest.mark.parametrize(
    ("section", "schedule", "chunks"),
    [
        ({}, "pipelined all-to-all", 1),
        ({"schedule": "pipelined", "chunks": 5}, "pipelined all-to-all", 5),
        ({"schedule": "blocking", "chunks": 5}, "blocking all-to-all (moe_npu.schedule is 'blocking')", 1),
        ({"overlap": False}, "blocking all-to-all (moe_npu.overlap is false)", 1),
    ],
)
def test_the_schedule_that_is_asked_for_runs_without_a_word(ranks, section, schedule, chunks):
    for lines, text, transfers in ranks(2, run_twice, section):
        assert not [line for line in lines if "one buffer" not in line]  # on a GPU, without an engine
        assert text.endswith(f"schedule: {schedule}")
        assert transfers == 4 * chunks


def only(lines, words):
    (line,) = (line for line in lines if words in line)
    return line


def test_fused_schedule_that_cannot_run_falls_back_once(ranks):
    for lines, text, _ in ranks(2, run_twice, {"schedule": "fused", "backend": "torch"}):
        assert "moe_npu.schedule" in only(lines, "the torch back end has no fused operators")
        assert text.endswith("pipelined all-to-all (the torch back end has no fused operators)")


def test_experts_that_run_one_by_one_say_why_once(ranks):
    for lines, _, _ in ranks(2, run_twice, {}, Clamped):
        assert "expert 0 uses device. The grouped matmul takes" in only(lines, "run one by one")


def test_a_hook_on_one_rank_is_named_there_and_felt_on_the_other(ranks):
    (first, text, _), (second, _, _) = ranks(2, run_twice, {}, hooked=[1])
    assert "rank 1: " in only(second, "has a hook. Remove the hook")
    assert "rank 0: " in only(first, "not overlapped: another rank's experts are on the slow path")
    assert text.endswith("blocking all-to-all (another rank's experts are on the slow path)")


def test_an_unusual_activation_of_the_operator_is_logged_once(device):
    routes = torch.zeros(3, 1, dtype=torch.long, device=device), torch.ones(3, 1, device=device)
    weights = torch.randn(2, 6, HIDDEN, device=device), torch.randn(2, HIDDEN, 3, device=device)
    with logged() as lines:
        for function in (F.silu, F.mish, F.softplus):
            ops.dispatch_mlp_combine(tokens(3), *routes, *weights, function, group=None)
    assert "The fast path takes silu" in only(lines, "act_fn is not a usual activation")


def disagree_on_chunks():
    layer = build(section={"chunks": 2 + rank()}, ep_size=2)
    with pytest.raises(ValueError, match=r"disagree on moe_npu\.chunks.*2 on rank 0, 3 on rank 1"):
        layer(tokens(9))


def test_ranks_that_differ_in_chunks_raise_together(ranks):
    ranks(2, disagree_on_chunks)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"schedule": "auto"}, "'blocking', 'pipelined' or 'fused'"),
        ({"chunks": 0}, r"moe_npu\.chunks is 0"),
        ({"chunks": 17}, "or equal to 16"),
        ({"chunks": True}, "should be a number"),
        ({"overlap": False, "schedule": "fused"}, "overlap false means blocking, and schedule is 'fused'"),
    ],
)
def test_settings_that_cannot_hold_are_refused(section, message):
    with pytest.raises(ValueError, match=message):
        MoEConfig.load({"moe_npu": section})


def test_a_hook_on_the_experts_may_change_their_rows_in_place():
    results = []
    for double in (lambda rows: rows * 2, lambda rows: rows.mul_(2)):
        layer = build(k=2, **PLAIN)
        layer.deepspeed_moe.experts.register_forward_pre_hook(
            lambda _, args, double=double: (double(args[0]), *args[1:])
        )
        results.append(step(layer, tokens(9)))
    assert_same(*results, tolerance=0)
