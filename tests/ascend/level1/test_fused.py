"""The fused operators and schedule on 8 ranks.

Before CANN 9.0 the chip takes 2 MiB or more for every peer, which is slow on CPU ranks. So the tests shrink the MiB,
for the product and the models alike.
"""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ds_moe_npu.cli.doctor import checks
from ds_moe_npu.cli.doctor.checks import exchange as doctor_checks
from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.experts import SwiGLU
from ds_moe_npu.kernels import choose
from ds_moe_npu.kernels.ascend import fused
from tests.ascend.level1.watch import on_chip, watching
from tests.ascend.models import CALLS, RELEASES
from tests.ascend.models import fused as models
from tests.ops.test_exchange_matmul import compare
from tests.support.layers import (
    HIDDEN,
    PLAIN,
    WIDTH,
    Gated,
    assert_gradients_hold_nothing_else,
    assert_same,
    build,
    experts_of,
    rank,
    step,
    tokens,
)
from tests.support.selective import assert_same_when_checkpointed

FUSED = ("npu_alltoallv_gmm", "npu_gmm_alltoallv")
EXPERTS = {"fused": lambda: SwiGLU(HIDDEN, WIDTH), "split": Gated, "bias": lambda: Gated(bias=True)}


@contextlib.contextmanager
def machine(chip, mib, release=RELEASES[0]):
    with (
        on_chip(chip),
        mock.patch.dict(os.environ, STANDIN_CANN=release),
        mock.patch.object(fused, "_MIB", mib),
        mock.patch.object(models, "MIB", mib),
    ):
        yield


def fused_calls():
    return [CALLS.pop(name, 0) for name in FUSED]


def _operator(exchange_first, chip, release, least, shared_rows, widths):
    """Before CANN 9.0, 128 rows of width 8 are the least that a peer may get. Rank 5 has the last release given."""
    fused_calls()
    counts = least + torch.arange(8 * 16).view(8, 16).square() % 13
    with machine(chip, 128 * 8, release.split()[-1 if rank() == 5 else 0] if release else ""):
        compare(exchange_first, counts, shared_rows, torch.bfloat16, 3e-2, widths)
    return fused_calls()


@pytest.mark.parametrize("exchange_first", [True, False])
@pytest.mark.parametrize(
    ("case", "calls"),
    [
        pytest.param(("A3", "8.3.RC1", 64, 300, (8, 9)), 1, id="just enough"),
        pytest.param(("A3", "8.3.RC1", 64, 5, (8, 9)), 1, id="shared product out of range"),
        pytest.param(("A3", "8.3.RC1", 64, None, (8, 9)), 1, id="no shared product"),
        pytest.param(("A3", "8.3.RC1", 60, 300, (8, 9)), 0, id="some peers get too little"),
        pytest.param(("A3", "9.1.0 8.5.0", 60, 300, (8, 9)), 0, id="one rank has an older CANN"),
        pytest.param(("A2", "9.1.0", 64, 300, (8, 9)), 0, id="A2"),
    ],
)
def test_operators_match_float64_with_skewed_counts_and_a_square_shared_weight(ranks, exchange_first, case, calls):
    assert ranks(8, _operator, exchange_first, *case) == [[calls, calls]] * 8


@pytest.mark.parametrize("release", ["", *RELEASES])
def test_both_widths_of_an_operator_count_for_its_volume(ranks, release):
    for exchange_first, widths in [(True, (8, 3)), (False, (3, 8))]:
        narrow, wide = (
            ranks(8, _operator, exchange_first, "A3", release, 64, None, case)
            for case in (widths, [8 if width == 8 else 400 for width in widths])
        )
        assert narrow == [[release >= "9"] * 2] * 8
        assert wide == [[release >= "8.5"] * 2] * 8


def _layer(expert, **section):
    """Each token takes 15 of 16 experts, so every rank gets one or two of its rows."""
    return build(expert=EXPERTS[expert], section=section, num_experts=16, ep_size=8, k=15, **PLAIN).half()


def _against_the_pipeline(expert):
    layer, x = _layer(expert, shared_intermediate_size=5), tokens(9 + 3 * rank()).half()
    fused_calls()
    with machine("A3", 32):
        first = step(layer, x)
        assert fused_calls() == [2, 2]
        assert "schedule: fused" in layer.explain()
        assert_same(step(layer, x), first, tolerance=0)
        with watching() as watch:
            layer(x.clone().requires_grad_())[0].backward(x)
        assert watch.waits == ["cpu"]
        assert_same_when_checkpointed(layer, x)
    with on_chip("A2"):
        assert_same(first, step(layer, x), 5e-3)
        assert "pipelined all-to-all (the fused operators need an Atlas A3" in layer.explain()


@pytest.mark.parametrize("expert", ["fused", "split"])
def test_layer_fuses_on_an_a3_and_agrees_with_the_pipeline(ranks, expert):
    ranks(8, _against_the_pipeline, expert)


def _with_a_frozen_gate():
    layer = _layer("split")
    for expert in experts_of(layer):
        expert.w1.requires_grad_(False)
    with machine("A3", 32):
        fused = step(layer, tokens(9).half())
        assert "schedule: fused" in layer.explain()
    assert_gradients_hold_nothing_else(layer)
    with on_chip("A2"):
        assert_same(fused, step(layer, tokens(9).half()), 5e-3)


def test_a_trained_up_projection_keeps_no_frozen_gates_gradient(ranks):
    ranks(8, _with_a_frozen_gate)


def _volume(release, mib, width):
    layer = build(expert=lambda: SwiGLU(HIDDEN, width), num_experts=16, ep_size=8, k=16, **PLAIN).half()
    fused_calls()
    with machine("A3", mib, "9.1.0" if rank() else release):
        step(layer, tokens(8).half())
    return fused_calls()


@pytest.mark.parametrize("release", RELEASES)
def test_every_width_of_a_layer_counts_for_its_volume_by_the_oldest_release(ranks, release):
    # Each peer gets 16 rows. At the hidden size, that is first exactly the least and then just below the most.
    assert ranks(8, _volume, release, 16 * HIDDEN, HIDDEN - 1) == [[2 * (release >= "9")] * 2] * 8
    assert ranks(8, _volume, release, 0.33 * HIDDEN, HIDDEN - 1) == [[2 * (release >= "8.5")] * 2] * 8


def _reasons():
    fused_calls()
    plain, x = _layer("fused"), tokens(9).half()
    cases = [
        ("A3", plain, x[:0] if rank() == 5 else x),
        ("A3", _layer("bias"), x),
        ("A3", _layer("fused").float(), x.float()),
        ("A2" if rank() == 5 else "A3", plain, x),
        ("A3", _layer("fused", overlap=False), x),
    ]
    reasons = []
    for chip, layer, x in cases:
        with machine(chip, 32), torch.no_grad():
            layer(x)
        reasons.append(layer.explain().splitlines()[-1])
    assert fused_calls() == [0, 0]
    return reasons


def test_all_ranks_give_up_together_and_say_why(ranks):
    expected = ["rows for every peer", "have no bias", "not torch.float32", "another rank cannot", "overlap is false"]
    for reason, wanted in zip(ranks(8, _reasons)[0], expected, strict=True):
        assert wanted in reason


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((4, 2), "not 4"),
        ((128, 1), "not 128"),
        ((8, 33), "32 experts per rank"),
        ((16, 32), "256 in all"),
        ((8, 32), ""),
    ],
)
def test_group_and_expert_limits(backend, arguments, reason):
    with on_chip("A3"):
        refusal = backend.fused_exchange.refusal(*arguments, torch.float16, (64, 64))
    assert reason in refusal
    assert bool(refusal) == bool(reason)


@pytest.mark.parametrize(
    ("release", "least", "most"), [("8.3.RC1", 512, 6400), ("8.5.0", 512, 6553599), ("9.0.0", 1, 6553599)]
)
def test_volume_limits_at_their_true_size(backend, monkeypatch, release, least, most):
    monkeypatch.setenv("STANDIN_CANN", release)
    exchange, steps = backend.fused_exchange, [(least, most), (least - 1, most), (least, most + 1)]
    refused = [bool(exchange.volume_refusal(exchange.release(), 8, *rows, [8192, 4096, 16384])) for rows in steps]
    assert refused == [False, True, True]


def _doctor(release, wrong):
    site = checks.Site(torch.device("cpu"), choose("cpu")[0], choose("cpu", "torch")[0], dist.get_world_size(), rank())
    with machine("A3", (1 << 20) // 256, release), pytest.MonkeyPatch.context() as patch:
        patch.setattr(doctor_checks, "WIDE", doctor_checks.WIDE // 256)
        patch.setattr(doctor_checks, "NARROW", 4)
        patch.setenv("STANDIN_WRONG", wrong)
        patch.setattr(checks, "REPEATS", 1)
        found = doctor_checks.fused_checks(site, ExpertGroup(torch.distributed.group.WORLD, "doctor"), torch.bfloat16)
        return [checks._judge(site, one, checks.Result(one.name, "bfloat16", 4e-2)).failure for one in found]


@pytest.mark.parametrize(
    ("release", "wrong", "failure"),
    [*((release, "", "") for release in RELEASES), ("9.1.0", "npu_gmm_alltoallv", "wrong values")],
)
def test_doctor_checks_both_operators(ranks, release, wrong, failure):
    # Each operator is the other's backward, so one that is wrong fails both checks.
    assert ranks(8, _doctor, release, wrong) == [[failure] * 2] * 8
