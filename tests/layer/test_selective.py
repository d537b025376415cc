"""Selective checkpointing hands back saved results by their order, and refuses one that has been overwritten."""

import functools
import itertools
from unittest import mock

import pytest
from torch.distributions import Distribution

from ds_moe_npu import routing_stats
from ds_moe_npu.engine.balancing import balancers
from ds_moe_npu.layer import gate
from tests.support.layers import PLAIN, Clamped, Gated, build, cut, lending_from, steer, tokens
from tests.support.selective import assert_same_when_checkpointed

ROUTER = {"balance": ["bias", "sequence"], "score": "sigmoid", "num_groups": 2, "top_groups": 1, "z_loss": 0.1}
LAYERS = {
    "top 1": {"k": 1, "noisy_gate_policy": "RSample"},
    "jitter": {"k": 1, "noisy_gate_policy": "Jitter"},
    "top 2": {"k": 2},
    "top 3": {"k": 3, "capacity_factor": 0.7},
    "router": {"k": 2, "section": {"router": ROUTER}},
    "bias": {"k": 2, "expert": functools.partial(Gated, bias=True), **PLAIN},
    "one by one": {"k": 2, "expert": Clamped, **PLAIN},
}
SCHEDULES = {"local": (1, {}), "blocking": (2, {"overlap": False}), "pipelined": (2, {"chunks": 2})}


def compare(backend, schedule, name):
    (ep_size, section), arguments = SCHEDULES[schedule], dict(LAYERS[name])
    layer = build(section={"backend": backend, **section, **arguments.pop("section", {})}, ep_size=ep_size, **arguments)
    for router in balancers(layer):
        router.expect_steps()
    gate._gumbel.cache_clear(), gate._jitter.cache_clear()  # as in a new process
    # By default a new distribution runs operators to check its arguments. torch.compile turns that off for good.
    with cut(own_first=True), mock.patch.object(Distribution, "_validate_args", True):
        assert_same_when_checkpointed(layer, tokens(21))
    choices = 6 * 21 * arguments["k"]  # in six passes, which were followed by four recomputations
    assert sum(routing_stats(layer)[""].load) == choices
    assert [router.step_load.sum() for router in balancers(layer)] == [choices] * (name == "router")


# The gate's operators do not depend on the schedule, so one gate will do on several ranks.
@pytest.mark.parametrize(
    ("schedule", "name"),
    [
        *itertools.product(["local"], LAYERS),
        *itertools.product(["blocking", "pipelined"], ["router", "bias", "one by one"]),
    ],
)
def test_results_are_the_same_and_each_pass_counts_once(ranks, backend_name, schedule, name):
    ranks(2, compare, backend_name, schedule, name)


def compare_lending(backend):
    layer = build(section={"backend": backend, "spare_experts": 2}, ep_size=2, **PLAIN)
    with lending_from(2):
        assert_same_when_checkpointed(layer, steer(layer, tokens(32), [3] * 24 + [0] * 8))
    assert "has lent" in layer.explain()


def test_results_are_the_same_with_lent_experts(ranks, backend_name):
    ranks(2, compare_lending, backend_name)
