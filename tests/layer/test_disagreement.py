"""Ranks that are built or called differently get right results or an error each, and never wait for ever."""

import datetime
import os
import signal

import pytest
import torch
import torch.distributed as dist

from tests.support.layers import PLAIN, Clamped, Gated, assert_same, build, experts_of, on_one_rank, rank, step, tokens
from tests.support.placement import loses_a_rank
from tests.support.ranks import Pool

SCHEDULES = pytest.mark.parametrize(("expert", "overlap"), [(Gated, True), (Gated, False), (Clamped, True)])


def make(expert=Gated, overlap=True, **arguments):
    return build(expert=expert, section={"overlap": overlap}, **{"ep_size": 2, "k": 2, **PLAIN, **arguments})


def only_rank_zero_needs_gradients(expert, overlap):
    expected = on_one_rank([tokens(9, seed=0), tokens(9, seed=1)], 2, expert=expert, k=2, **PLAIN)
    layer = make(expert, overlap).requires_grad_(rank() == 0)
    actual = step(layer, tokens(9), input_grad=rank() == 0)
    if rank() == 1:
        expected = {name: value if name in ("output", "l_aux", "counts") else None for name, value in expected.items()}
    assert_same(actual, expected)


@SCHEDULES
def test_gradients_are_right_if_only_one_rank_needs_any(ranks, expert, overlap):
    ranks(2, only_rank_zero_needs_gradients, expert, overlap)


def differ_in_schedule():
    expected = on_one_rank([tokens(9, seed=0), tokens(9, seed=1)], 2, k=2, **PLAIN)
    hooked = make()
    if rank() == 1:
        experts_of(hooked)[0].register_forward_hook(lambda *_: None)
    for layer in (hooked, make(overlap=rank() == 0)):
        assert_same(step(layer, tokens(9)), expected)
        assert "schedule: blocking" in layer.explain()


def test_ranks_take_the_schedule_that_all_can_run(ranks):
    ranks(2, differ_in_schedule)


def no_grad_call(layer):
    with torch.set_grad_enabled(rank() == 0):
        layer(tokens(5))


FAULTS = {
    "the number of experts: 4 on rank 0, 8 on rank 1": lambda **a: make(num_experts=4 + 4 * rank(), **a)(tokens(5)),
    "the number of experts: 4 on rank 0, 900": lambda **a: make(num_experts=4 + 896 * rank(), **a)(tokens(5)),
    "the hidden size: 8 on rank 0, 16 on rank 1": lambda expert, **a: make(
        lambda: expert(8 + 8 * rank()), hidden=8 + 8 * rank(), **a
    )(tokens(5).repeat(1, 1 + rank())),
    "k: 1 on rank 0, 2 on rank 1": lambda **a: make(k=1 + rank(), **a)(tokens(5)),
    "torch.float16 on rank 0, torch.bfloat16 on rank 1": lambda **a: make(**a).to(
        dtype := (torch.float16, torch.bfloat16)[rank()]
    )(tokens(5).to(dtype)),
    "rank 1": lambda **a: make(**a)(tokens(5)[:, : 8 - rank()]),
    r"rank 1\b": lambda **a: make(**a)(tokens(5), torch.ones(5 + rank())),
    "which layer they are in": lambda **a: [make(**a), make(**a)][rank()](tokens(5)),
    "rank 1 runs with gradients off": lambda **a: no_grad_call(make(**a)),
}


def raise_together(expert, overlap):
    for message, fault in FAULTS.items():
        with pytest.raises((ValueError, RuntimeError), match=f"MoE layer .*{message}"):
            fault(expert=expert, overlap=overlap)
    assert step(make(expert, overlap), tokens(5))["output"].isfinite().all()


@SCHEDULES
def test_disagreement_or_bad_input_raises_on_every_rank_and_the_job_can_go_on(ranks, expert, overlap):
    ranks(2, raise_together, expert, overlap)


def lose_a_peer(how, overlap):
    layer = make(overlap=overlap)
    output = layer(tokens(5))[0]
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2), layer.deepspeed_moe.ep_group)
    if rank() == 1:
        if how == "goes on to backward":
            with pytest.raises(RuntimeError, match="the exchange with the other ranks failed"):
                output.sum().backward()
        elif how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        return
    with pytest.raises(RuntimeError, match=r"MoE layer \d+: the exchange with the other ranks failed"):
        layer(tokens(5))


@pytest.mark.parametrize(("how", "overlap"), [("dies", True), ("stops", True), ("goes on to backward", False)])
@loses_a_rank
def test_lost_peer_is_an_error_that_names_the_layer(how, overlap):
    pool = Pool(2)
    try:
        pool.run(lose_a_peer, how, overlap, may_die=[1] if how == "dies" else [])
    finally:
        pool.close()
