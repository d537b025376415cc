"""Ranks that fall out of step raise, and those that fail together can go on."""

import contextlib
import datetime
import itertools
import time
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.activation_checkpointing.checkpointing import non_reentrant_checkpoint
from deepspeed.utils import groups
from torch.utils.checkpoint import checkpoint

from ds_moe_npu import initialize, ops
from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.dispatch.group import timeout_of
from tests.support import accelerator
from tests.support.layers import PLAIN, Clamped, Gated, assert_same, build, rank, steer, step, tokens
from tests.support.placement import loses_a_rank
from tests.support.ranks import Pool

SCHEDULES = pytest.mark.parametrize(("expert", "overlap"), [(Gated, True), (Gated, False), (Clamped, True)])
OUT_OF_STEP = "the ranks have been out of step"
HALF_WAY = "made this rank leave .* half way"


def make(expert=Gated, overlap=True, **arguments):
    return build(expert=expert, section={"overlap": overlap}, **{"ep_size": 2, "k": 2, **PLAIN, **arguments})


def in_own_ranks(function, *arguments, world=2, **keywords):
    """For tests that leave their groups unusable."""
    with contextlib.closing(Pool(world, **keywords)) as pool:
        return pool.run(function, *arguments)


def _backward_in_other_orders(expert, overlap):
    # With k=4 every token goes everywhere, so the wrongly paired messages have the right lengths.
    first, second = make(expert, overlap, k=4), make(expert, overlap, k=4)
    expected = step(make(expert, overlap, k=4), tokens(6))
    for layers, orders in itertools.product([(first, first), (first, second)], ["01 01", "10 10", "01 10", "0 1"]):
        outputs = [layer(tokens(6))[0] for layer in layers]
        for index in orders.split()[rank()]:
            outputs[int(index)].sum().backward()
        if len(set(orders.split())) > 1:
            with pytest.raises(RuntimeError, match=rf"MoE layer \d+: {OUT_OF_STEP}.* rank 0 and rank 1"):
                first(tokens(6))
        assert_same(step(first, tokens(6)), expected)


@SCHEDULES
def test_backward_passes_that_differ_raise_in_the_next_forward_pass(ranks, expert, overlap):
    ranks(2, _backward_in_other_orders, expert, overlap)


def _operators():
    group, layer, device = dist.new_group(), make(), accelerator.device()
    arguments = tokens(4).requires_grad_(), torch.ones(2, 8, 8, device=device), group, [1] * 4, [1] * 4
    with pytest.raises(ValueError, match="all2all_grouped_matmul on rank 0, grouped_matmul_all2all on rank 1"):
        (ops.all2all_grouped_matmul, ops.grouped_matmul_all2all)[rank()](*arguments)
    with pytest.raises(ValueError, match="an MoE layer on rank 0, all2all_grouped_matmul on rank 1"):
        ops.all2all_grouped_matmul(*arguments[:2], layer.deepspeed_moe.ep_group, *arguments[3:]) if rank() else layer(
            tokens(4)
        )
    outputs = [ops.all2all_grouped_matmul(*arguments) for _ in range(2)]
    outputs[rank()].sum().backward()
    with pytest.raises(RuntimeError, match=OUT_OF_STEP):
        ops.all2all_grouped_matmul(*arguments)


def test_ranks_in_different_operators_raise(ranks):
    ranks(2, _operators)


@contextlib.contextmanager
def failing_exchange(nth):
    """Memory runs out in place of the nth all-to-all."""
    real, calls = ExpertGroup.exchange, itertools.count(1)

    def exchange(*arguments):
        if next(calls) == nth:
            raise torch.OutOfMemoryError("no memory")
        return real(*arguments)

    with mock.patch.object(ExpertGroup, "exchange", exchange), pytest.raises(torch.OutOfMemoryError):
        yield


def _all_fail_alike(expert, overlap):
    layer = make(expert, overlap)
    expected = step(layer, tokens(6))
    for nth in range(1, 7):
        with failing_exchange(nth):
            step(layer, tokens(6))
        assert_same(step(layer, tokens(6)), expected)


@SCHEDULES
def test_ranks_that_all_fail_at_one_point_can_go_on(ranks, expert, overlap):
    ranks(2, _all_fail_alike, expert, overlap)


def _raise(*_):
    raise torch.OutOfMemoryError("no memory")


def _one_goes_on_late():
    layer = make()
    expected = step(layer, tokens(6))
    for nth in (2, 5):  # in the forward pass, and in the backward pass
        with failing_exchange(nth):
            step(layer, tokens(6))
        dist.barrier()
        with mock.patch("ds_moe_npu.dispatch.group.GRACE", datetime.timedelta(milliseconds=100)):
            time.sleep(0.5 * rank())
            assert_same(step(layer, tokens(6)), expected)


def test_ranks_that_failed_together_need_not_go_on_together(ranks):
    ranks(2, _one_goes_on_late)


def _shared_expert_fails(expert, overlap):
    layer = make(expert, overlap, shared_mlp=Gated())
    expected = step(layer, tokens(6))
    failing = mock.patch.object(layer.shared_mlp, "forward", _raise)
    with failing if rank() else contextlib.nullcontext(), contextlib.suppress(torch.OutOfMemoryError):
        layer(tokens(6))
    assert_same(step(layer, tokens(6)), expected)


@SCHEDULES
def test_rank_that_fails_after_its_last_exchange_has_started_can_go_on(ranks, expert, overlap):
    ranks(2, _shared_expert_fails, expert, overlap)


def _one_fails():
    def between_layers(layer, wrap):
        hidden = wrap(layer, tokens(6).requires_grad_())[0]
        if rank() == 1:
            hidden.register_hook(_raise)
        with pytest.raises(torch.OutOfMemoryError) if rank() else contextlib.nullcontext():
            wrap(layer, hidden)[0].sum().backward()

    def in_exchange(layer, nth):
        with failing_exchange(nth) if rank() else contextlib.nullcontext():
            step(layer, tokens(6))

    faults = [
        *((in_exchange, nth) for nth in (1, 3, 5)),
        (between_layers, lambda layer, x: layer(x)),
        (between_layers, lambda layer, x: checkpoint(layer, x, use_reentrant=True)),
    ]
    for fault, argument in faults:
        layer, group = make(), dist.new_group(timeout=datetime.timedelta(seconds=1.5))
        layer.deepspeed_moe.dispatcher.join(group)
        dist.barrier()
        if rank() == 0:
            with pytest.raises(RuntimeError, match="the exchange with the other ranks failed"):
                fault(layer, argument)
        else:
            fault(layer, argument)
            with mock.patch("ds_moe_npu.dispatch.group.GRACE", datetime.timedelta(milliseconds=50)):
                for bad_input in (False, True, False):
                    with pytest.raises((RuntimeError, ValueError), match="hidden_size" if bad_input else HALF_WAY):
                        layer(tokens(6)[:, int(bad_input) :])
        dist.barrier()


@pytest.mark.slow
@loses_a_rank
def test_rank_that_alone_left_a_pass_half_way_refuses_to_go_on():
    in_own_ranks(_one_fails)


def _timeouts():
    layer = make()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 0}}
    engine = initialize(model=layer, config=config, optimizer=torch.optim.SGD(layer.parameters(), lr=0.1))[0]
    replicas = groups._get_expert_data_parallel_group(layer.expert_group_name)
    return [
        timeout_of(group).seconds for group in (layer.deepspeed_moe.ep_group, replicas, engine.seq_data_parallel_group)
    ]


def test_every_group_gets_the_timeout_of_the_job(ranks):
    assert ranks(4, _timeouts) == [[240] * 3] * 4


def _stuck():
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
    layer = make()
    if rank() == 0:
        with pytest.raises(RuntimeError, match=r"the exchange with the other ranks failed.*2000 ?ms"):
            layer(tokens(6))


@pytest.mark.slow
@loses_a_rank
def test_rank_waits_for_a_stuck_one_as_long_as_the_job_says():
    in_own_ranks(_stuck)


CHECKPOINTS = {
    "torch": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "torch, unchecked": lambda block, x: checkpoint(block, x, use_reentrant=False, determinism_check="none"),
    "DeepSpeed": non_reentrant_checkpoint,
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
}


def _rerouted(expert, overlap):
    layer = make(expert, overlap, ep_size=dist.get_world_size(), k=1)
    first, second = (steer(layer, tokens(6), choices) for choices in ([0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 3, 3]))
    second = second if rank() == 0 else first  # the other rank has to raise too
    for name, wrap in CHECKPOINTS.items():
        if name == "DeepSpeed" and deepspeed.__version__.startswith("0.16") and accelerator.device().type == "cpu":
            continue  # it needs a stream

        def call(x, *shifts, wrap=wrap):
            shifts = iter(shifts)
            return wrap(lambda x: layer(x + next(shifts))[0] * 1, x), 0 * x.sum(), torch.zeros(1)

        def plain(x):
            return layer(x)[0], 0 * x.sum(), torch.zeros(1)

        assert_same(step(layer, first, 0, 0, call=call), step(layer, first, call=plain))
        if name == "reentrant":
            assert step(layer, first, 0, second - first, call=call)["input"].isfinite().all()
        else:
            with pytest.raises(RuntimeError, match="the routing has changed"):
                step(layer, first, 0, second - first, call=call)

    # Neither an output that is thrown away, nor a graph that is still around, makes a right pass look wrong.
    kept = layer(second)[0]
    checkpoint(layer, first.clone().requires_grad_(), use_reentrant=False)[1].backward()
    CHECKPOINTS["reentrant"](lambda x: layer(x)[0], second.clone().requires_grad_()).sum().backward()
    assert kept.grad_fn is not None

    # A frozen layer on a frozen input is recomputed too.
    layer.requires_grad_(False)
    scale = torch.ones((), device=first.device, requires_grad=True)
    CHECKPOINTS["torch"](lambda x: (layer(x)[0] * scale).sin(), steer(layer, tokens(6), [3] * 6)).sum().backward()
    assert scale.grad is not None


@SCHEDULES
@pytest.mark.parametrize("world", [1, 2])
def test_recomputation_that_routes_differently_works_or_says_so(ranks, world, expert, overlap):
    ranks(world, _rerouted, expert, overlap)
