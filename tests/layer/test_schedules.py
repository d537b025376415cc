"""Every schedule gives each rank what it would get if it held all the experts itself."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from ds_moe_npu.dispatch import choice
from ds_moe_npu.dispatch.group import ExpertGroup, Transfer
from ds_moe_npu.kernels import backend_for, cpu
from ds_moe_npu.kernels.backward import ComposedBackward
from tests.support.accelerator import backend_names
from tests.support.layers import (
    HIDDEN,
    PLAIN,
    Clamped,
    Gated,
    assert_same,
    build,
    chunked,
    cut,
    experts_of,
    on_one_rank,
    rank,
    steer,
    step,
    tokens,
    two_layer,
)

FASTEST = backend_names()[0]
# overlap, chunks
SCHEDULES = [(False, 1), (True, 1), (True, 2), (True, 3)]


def compare_schedules(backend, counts, schedules=SCHEDULES, **arguments):
    world = dist.get_world_size()
    arguments = {**PLAIN, "num_experts": 3 * world, **arguments}
    inputs = [tokens(count, seed=seed) for seed, count in enumerate(counts)]
    expected = on_one_rank(inputs, world, section={"backend": "torch"}, **arguments)
    for overlap, chunks in schedules:
        layer = build(section={"backend": backend, "overlap": overlap, "chunks": chunks}, ep_size=world, **arguments)
        # Each rank may decide for itself whether its own tokens take the wire.
        with cut(own_first=(rank() + chunks) % 2 == 1):
            first, second = step(layer, inputs[rank()]), step(layer, inputs[rank()])
        assert_same(first, expected)
        assert_same(second, first, tolerance=0)
        pipelined = overlap and arguments.get("expert") is not Clamped
        assert f"schedule: {'pipelined' if pipelined else 'blocking'}" in layer.explain()
    return expected


def compare_uneven_batches(backend):
    world = dist.get_world_size()
    counts = [(0, 37, 1, 9)[index % 4] for index in range(world)]
    compare_schedules(backend, counts, k=3, expert=two_layer, use_residual=True)
    idle = compare_schedules(backend, [1] + [0] * (world - 1), k=1)
    assert any(not value.any() for name, value in idle.items() if "experts" in name)
    compare_schedules(backend, counts, SCHEDULES[1:2], k=2, expert=Clamped)
    compare_schedules(backend, [0] * world, SCHEDULES[::2], k=2)


@pytest.mark.parametrize(("backend", "world"), [(FASTEST, 2), ("torch", 3), (FASTEST, 4)])
def test_schedules_agree_with_skew_empty_ranks_and_idle_experts(ranks, backend, world):
    ranks(world, compare_uneven_batches, backend)


@pytest.mark.parametrize(
    ("counts", "arguments"),
    [((16, 17), {"k": 2, "drop_tokens": True}), ((5, 64), {"k": 1}), ((9, 4), {"k": 2, "num_experts": 600})],
)
def test_ranks_may_hold_different_numbers_of_tokens(ranks, counts, arguments):
    ranks(2, compare_schedules, FASTEST, counts, SCHEDULES[::2], **{"num_experts": 4, **arguments})


def compare_the_plainest_schedule():
    x, arguments = tokens(13 + 9 * rank()), {"ep_size": 2, "k": 2, **PLAIN}
    for expert in (Gated, two_layer):
        expected = step(build(expert=expert, **arguments), x)
        with mock.patch.object(choice, "run_pipeline", choice.run_one_by_one):
            assert_same(step(build(expert=expert, section={"overlap": False}, **arguments), x), expected)


def test_the_schedule_that_the_manual_says_to_copy_trains_grouped_experts(ranks):
    ranks(2, compare_the_plainest_schedule)


def starve_rank_one(expert, overlap):
    layer = build(expert=expert, section={"overlap": overlap}, ep_size=2, **PLAIN)
    step(layer, steer(layer, tokens(6), [0, 1] * 3))
    return [bool(parameter.grad.any()) for parameter in experts_of(layer).parameters()]


@pytest.mark.parametrize(("expert", "overlap"), [(Gated, True), (Gated, False), (Clamped, True)])
def test_rank_whose_experts_get_nothing_has_zero_gradients(ranks, expert, overlap):
    assert ranks(2, starve_rank_one, expert, overlap) == [[True] * 6, [False] * 6]


def compare_checkpointed():
    for (overlap, chunks), reentrant in itertools.product(SCHEDULES[::2], (True, False)):
        torch.manual_seed(0)
        layer = build(section={"overlap": overlap, "shared_intermediate_size": 5}, ep_size=2, k=2)
        x = tokens(20 * rank())
        with chunked(chunks):
            actual = step(layer, x, call=lambda x: checkpoint(layer, x, use_reentrant=reentrant))  # noqa: B023
            assert_same(actual, step(layer, x), tolerance=1e-6)


def test_schedules_compose_with_activation_checkpointing(ranks):
    ranks(2, compare_checkpointed)


def compare_shared():
    arguments = {"ep_size": 2, "k": 2, **PLAIN}
    routed, x = build(**arguments), tokens(9)
    for section, shared in (({"shared_intermediate_size": 5}, None), ({"overlap": False}, two_layer())):
        layer = build(section=section, shared_mlp=shared, **arguments)
        reference = torch.nn.ModuleDict({"deepspeed_moe": routed.deepspeed_moe, "shared_mlp": layer.shared_mlp})

        def by_hand(x, layer=layer):
            output, *rest = routed(x)
            return output + layer.shared_mlp(x), *rest

        assert_same(step(layer, x), step(reference, x, call=by_hand))
        assert not any("expert" in key for key in layer.state_dict() if "deepspeed_experts" not in key)


def test_shared_expert_is_added_to_the_routed_output(ranks):
    ranks(2, compare_shared)


def record_events(backend_name, own_first):
    """The order of this rank's transfers, waits and computations in one pipelined step."""
    layer = build(
        section={"shared_intermediate_size": 5, "chunks": 2, "backend": backend_name}, ep_size=2, k=2, **PLAIN
    )
    events, backend = [], type(backend_for(tokens(1), backend_name))
    backward = cpu._FusedBackward if backend_name == "cpu" else ComposedBackward

    def noted(owner, name, letter, counts=lambda *_: True):
        original = getattr(owner, name)

        def wrapper(*args, **kwargs):
            if counts(*args):
                events.append(letter)
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, wrapper)

    layer.shared_mlp.register_forward_hook(lambda *_: events.append("S"))
    layer.shared_mlp.down_proj.weight.register_hook(lambda _: events.append("S"))
    with (
        cut(own_first),
        noted(ExpertGroup, "exchange", ">", lambda _, rows, *__: rows.shape[1] == HIDDEN),
        noted(Transfer, "wait", ".", lambda transfer: transfer._arriving.shape[1] == HIDDEN),
        noted(backend, "mlp_down", "F"),
        noted(backward, "input_grads", "B"),
        noted(backward, "weight_grads", "W"),
    ):
        step(layer, tokens(20))
    return "".join(events)


@pytest.mark.parametrize(
    ("own_first", "forward", "backward"),
    [(True, ">>F.F>.F>S..", ">>SB.B>.B>W.."), (False, ">>.F>.F>S..", ">>S.B>.B>W..")],
)
def test_something_is_computed_between_each_send_and_its_wait(ranks, backend_name, own_first, forward, backward):
    assert ranks(2, record_events, backend_name, own_first) == [forward + backward] * 2


def count_bytes(overlap):
    world, count, k = dist.get_world_size(), 512, 4
    layer = build(section={"overlap": overlap}, num_experts=4 * world, ep_size=world, k=k, **PLAIN)
    # Scores that are independent and alike for all experts, which is what the formula assumes.
    scores = torch.randn(count, 4 * world, generator=torch.Generator().manual_seed(rank()))
    route = layer.deepspeed_moe.gate._route
    layer.deepspeed_moe.gate._route = lambda logits, *rest: route(logits * 0 + scores.to(logits.device), *rest)
    counted, exchange = [], dist.all_to_all_single

    def counting(output, rows, received, sent, *args, **kwargs):
        counted.append((sum(sent) - sent[rank()]) * rows.shape[1] * rows.element_size())
        return exchange(output, rows, received, sent, *args, **kwargs)

    with mock.patch.object(dist, "all_to_all_single", counting):
        output = layer(tokens(count).requires_grad_())[0]
        forward = sum(counted)
        output.sum().backward()
    assert layer.deepspeed_moe.dispatcher.info.bytes_sent == forward
    destinations = [set(row) - {rank()} for row in (scores.topk(k).indices // 4).tolist()]
    return sum(counted), sum(map(len, destinations))


@pytest.mark.parametrize(("world", "overlap"), [(2, True), (4, False), (8, True)])
def test_bytes_follow_the_formula_in_the_docs(ranks, world, overlap):
    counted, copies = map(sum, zip(*ranks(world, count_bytes, overlap), strict=True))
    count, k, experts = 512, 4, 4 * world
    per_copy = 4 * HIDDEN * 4 + 12 * k
    assert counted == copies * per_copy
    reached = 1 - math.comb(experts - 4, k) / math.comb(experts, k)
    assert counted / world == pytest.approx(count * (world - 1) * reached * per_copy, rel=0.02)


def profile_ranges(overlap):
    layer = build(section={"overlap": overlap}, ep_size=2, k=2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        step(layer, tokens(9))
    return {event.name.removeprefix("ds_moe_npu::") for event in profiler.events() if "ds_moe_npu::" in event.name}


@pytest.mark.parametrize("overlap", [True, False])
def test_profiler_sees_every_phase(ranks, overlap):
    forward = {"moe", "route", "plan", "dispatch", "experts", "combine"}
    backward = {"combine.backward", "experts.backward", "experts.weight_gradients", "dispatch.backward"}
    assert ranks(2, profile_ranges, overlap) == [forward | backward] * 2
