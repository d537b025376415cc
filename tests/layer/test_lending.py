"""Lending experts evens out the ranks' work, and changes no result."""

import csv
import functools
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ds_moe_npu import MoEConfig, initialize, routing_stats
from ds_moe_npu.dispatch import agreement, counts
from ds_moe_npu.dispatch.group import ExpertGroup, Transfer
from ds_moe_npu.dispatch.lending import choose_loans
from ds_moe_npu.engine import zero3
from ds_moe_npu.kernels import backend_for
from ds_moe_npu.utils import log
from ds_moe_npu.utils.private import DEEPSPEED
from tests.hf.models import restoring_linear
from tests.support.accelerator import backend_names
from tests.support.layers import (
    HIDDEN,
    PLAIN,
    WIDTH,
    Clamped,
    Gated,
    assert_gradients_hold_nothing_else,
    assert_same,
    build,
    cut,
    experts_of,
    lending_from,
    on_one_rank,
    rank,
    steer,
    step,
    tokens,
    two_layer,
)
from tests.support.training import ds_config, model_of, start, train

LENDING = {"spare_experts": 2}


class Turned(torch.nn.Module):
    """Its weights are [in, out]."""

    def __init__(self):
        super().__init__()
        self.up, self.down = (torch.nn.Parameter(torch.zeros(shape)) for shape in ((HIDDEN, WIDTH), (WIDTH, HIDDEN)))

    def forward(self, x):
        return (x @ self.up).tanh() @ self.down


def loads_after(slots, loans):
    load = slots.sum(axis=(0, 1)).reshape(len(slots), -1).sum(axis=1)
    for loan in loans:
        load[loan.expert * len(slots) // slots.shape[2]] -= loan.rows
        load[loan.borrower] += loan.rows
    return load


@settings(max_examples=150, derandomize=True, deadline=None)
@given(*(st.integers(*span) for span in ((2, 9), (1, 4), (1, 5), (1, 3), (1, 40), (0, 999))))
def test_loans_are_disjoint_worthwhile_and_relieve_the_busiest_rank(world, parts, held, spare, least, seed):
    generator = np.random.default_rng(seed)
    slots = generator.poisson(generator.lognormal(1, 1.5, world * held), (world, parts, world * held))
    loans, taken = choose_loans(slots, spare, least), np.zeros_like(slots)
    for loan in loans:
        taken[:, :, loan.expert] += loan.runs
        assert loan.rows == slots[:, :, loan.expert][loan.runs].sum() >= least
        assert loan.expert // held != loan.borrower
    assert taken.max() <= 1
    assert np.bincount([loan.borrower for loan in loans], minlength=1).max() <= spare
    assert not loans or loads_after(slots, loans).max() <= loads_after(slots, []).max() - least / 2


def test_an_expert_that_takes_every_token_is_shared_among_all_ranks():
    slots = np.zeros((8, 4, 32), np.int32)
    slots[:, :, 13] = 1000
    loans = choose_loans(slots, 1, 256)
    assert loads_after(slots, loans).tolist() == [4000] * 8
    assert all(loan.runs[loan.borrower].all() for loan in loans)  # so no token has to travel


def compare(backend):
    world = dist.get_world_size()
    inputs = [tokens((37, 0, 50, 9)[seed % 4], seed=seed) for seed in range(world)]
    forms = [(Gated, {}), (two_layer, {"chunks": 3}), (Turned, {"chunks": 1})]
    for (expert, section), more in itertools.product(forms, [{}, {"drop_tokens": True, "capacity_factor": 2}]):
        arguments = {**PLAIN, "expert": expert, "num_experts": 2 * world, "k": 2, **more}
        layer = build(section={**LENDING, "backend": backend, **section}, ep_size=world, **arguments)
        with lending_from(2), cut(own_first=rank() % 2 == 1):
            first, second = step(layer, inputs[rank()]), step(layer, inputs[rank()])
        assert_same(first, on_one_rank(inputs, world, section={"backend": "torch"}, **arguments))
        assert_same(second, first, tolerance=0)
        assert_gradients_hold_nothing_else(layer)
        stats = routing_stats(layer)[""]
        assert sum(stats.rank_load_after_lending) == sum(stats.rank_load)
        assert max(stats.rank_load_after_lending) < max(stats.rank_load)


@pytest.mark.parametrize(("backend", "world"), [("torch", 2), (backend_names()[0], 4)])
def test_results_are_those_of_one_rank_and_the_busiest_rank_has_less_to_do(ranks, backend, world):
    ranks(world, compare, backend)


def lopsided(choices=(3,) * 24 + (0,) * 8, section=LENDING, **arguments):
    layer = build(section=section, ep_size=2, **{**PLAIN, **arguments})
    return layer, steer(layer, tokens(len(choices)), list(choices))


def compare_ways_to_call():
    (layer, x), (plain, _) = lopsided(), lopsided(section={})
    with lending_from(2):
        for reentrant in (True, False):
            call = functools.partial(checkpoint, layer, use_reentrant=reentrant)
            assert_same(step(layer, x, call=call), step(plain, x))
        with torch.autocast(x.device.type, torch.bfloat16):
            assert_same(step(layer, x), step(plain, x), tolerance=0.02)
        with torch.no_grad():
            torch.testing.assert_close(layer(x)[0], plain(x)[0])
        for frozen in ("w2", ""):
            for each in (layer, plain):
                for expert in experts_of(each):
                    expert.get_submodule(frozen).requires_grad_(False)
            assert_same(step(layer, x), step(plain, x))
    return layer.explain().splitlines()[-1]


def test_lending_composes_with_recomputation_autocast_inference_and_frozen_weights(ranks):
    assert ranks(2, compare_ways_to_call) == [
        f"schedule: pipelined all-to-all (this rank has lent {lent} and borrowed {1 - lent} of the experts)"
        for lent in (0, 1)
    ]


def recompute_selectively():
    (layer, x), (plain, _) = lopsided(), lopsided(section={})
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def call(x):
        results = checkpoint(layer, x, use_reentrant=False, context_fn=contexts)
        # Other layers and other lengths would push these out of the caches.
        counts.offsets_by_part.cache_clear()
        agreement._header_and_padding.cache_clear()
        return results

    with lending_from(2):
        step(layer, x)
        assert_same(step(layer, x, call=call), step(plain, x))


def test_a_selective_recomputation_may_miss_the_caches_that_its_first_pass_hit(ranks):
    ranks(2, recompute_selectively)


def test_one_rank_reports_its_load_and_no_loans():
    layer = build(**PLAIN)
    step(layer, tokens(5))
    assert (routing_stats(layer)[""].rank_load, routing_stats(layer)[""].rank_load_after_lending) == ([5], [])


def train_with_and_without(kind, stage):
    results = []
    for spare in (0, 2):
        with lending_from(1), restoring_linear():
            engine = start(model_of(kind), ds_config(stage, moe_npu={"spare_experts": spare}), initialize)
            losses = train(engine)
        weights = {name: safe_get_full_fp32_param(weight).cpu() for name, weight in engine.module.named_parameters()}
        results.append({"losses": torch.tensor(losses), **weights})
    assert_same(*results, tolerance=1e-4)
    return any(layer.rank_load != layer.rank_load_after_lending for layer in routing_stats(engine.module).values())


@pytest.mark.parametrize(("kind", "stage"), [("NPUMoE", 2), ("converted", 3)])
def test_training_goes_the_same_way_though_replicas_make_different_loans(ranks, kind, stage):
    if stage == 3 and DEEPSPEED.is_before(zero3.OLDEST):
        pytest.skip("this DeepSpeed cannot partition experts")
    assert any(ranks(4, train_with_and_without, kind, stage))


def record_events(choices, section):
    layer, x = lopsided(choices, section)
    backend, events = type(backend_for(x)), []
    expert_size = sum(weight.numel() for weight in experts_of(layer)[0].parameters())

    def noting(owner, name, describe):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: (events.append(describe(*a)), real(*a, **k))[1])

    with (
        lending_from(2),
        cut(own_first=False),
        noting(ExpertGroup, "gather", lambda *_: "counts"),
        noting(
            ExpertGroup, "exchange", lambda _, rows, *__: "send weights" if rows.shape[1] == expert_size else "send"
        ),
        noting(Transfer, "wait", lambda self: "wait for weights" if self._arriving.shape[1] == expert_size else "wait"),
        noting(backend, "mlp_up", lambda *_: "compute"),
    ):
        step(layer, x)
    return events


def test_lender_and_borrower_compute_while_the_weights_travel(ranks):
    events, lenders_events = ranks(2, record_events, (3,) * 24 + (0,) * 8, LENDING)
    assert lenders_events.index("compute") < lenders_events.index("wait for weights")
    assert events[events.index("send weights") :][:5] == [
        "send weights",
        "send",
        "compute",
        "wait for weights",
        "compute",
    ]


def test_even_routes_cost_no_collective(ranks):
    assert ranks(2, record_events, (0, 1, 2, 3) * 8, LENDING) == ranks(2, record_events, (0, 1, 2, 3) * 8, {})


def unlike(kind):
    slope = 0.1 + rank()
    expert = {
        "width": functools.partial(Gated, width=WIDTH + rank()),
        "activation": functools.partial(Gated, act=lambda x: x * (x * slope).tanh()),
        "slow": Clamped,
    }.get(kind, Gated)
    (layer, x), (plain, _) = lopsided(expert=expert), lopsided(section={}, expert=expert)
    for each in (layer, plain) if kind == "frozen" else ():
        experts_of(each).requires_grad_(rank() == 1)
    with lending_from(2), mock.patch.object(log, "_logged", set()), mock.patch.object(log.logger, "warning") as warning:
        assert_same(step(layer, x), step(plain, x), tolerance=0)
    assert any("no experts are lent" in call.args[0] for call in warning.call_args_list)


@pytest.mark.parametrize("kind", ["width", "activation", "frozen", "slow"])
def test_experts_that_another_rank_could_not_stand_in_for_are_not_lent_and_that_is_logged(ranks, kind):
    ranks(2, unlike, kind)


def disagree():
    layer, x = lopsided(section={"spare_experts": rank()})
    with pytest.raises(ValueError, match=r"disagree on moe_npu\.spare_experts: 0 on rank 0, 1 on rank 1"):
        layer(x)


def test_ranks_must_have_the_same_setting(ranks):
    ranks(2, disagree)


@pytest.mark.parametrize("other", [{"overlap": False}, {"schedule": "blocking"}, {"schedule": "fused"}])
def test_a_schedule_that_cannot_lend_is_refused(other):
    with pytest.raises(ValueError, match="spare_experts needs the pipelined schedule"):
        MoEConfig.load({"moe_npu": {**LENDING, **other}})


def monitored(folder):
    layer, x = lopsided(section={})
    monitor = {"steps_per_print": 1, "csv_monitor": {"enabled": True, "output_path": str(folder), "job_name": "job"}}
    engine = start(layer, {**ds_config(), **monitor, "moe_npu": LENDING}, initialize)
    with lending_from(2):
        engine.backward(engine(x)[0].sum())
    engine.step()
    own = routing_stats(layer)[""]
    return own.rank_load, own.rank_load_after_lending


def test_statistics_and_the_monitor_have_each_ranks_load_before_and_after(ranks, tmp_path):
    assert ranks(2, monitored, tmp_path) == [([16, 48], [32, 32])] * 2
    expected = {"0_load": 16, "1_load": 48, "0_load_after_lending": 32, "1_load_after_lending": 32}
    for name, value in {**expected, "imbalance": 1.5, "imbalance_after_lending": 1}.items():
        (row,) = csv.DictReader((tmp_path / "job" / f"MoE_layer_rank_{name}.csv").read_text().splitlines())
        assert float(row[f"rank_{name}"]) == value
