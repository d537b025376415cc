"""The decode buffer on the models of dispatch and combine v2."""

import dataclasses
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ds_moe_npu import MoeDistributeBuffer, decoding
from ds_moe_npu.cli.doctor import checks
from ds_moe_npu.cli.doctor.checks import low_latency
from ds_moe_npu.decode import layers as step
from ds_moe_npu.decode.ascend import checked_limits
from ds_moe_npu.decode.call import Call, RankRoles
from ds_moe_npu.experts import SwiGLU
from ds_moe_npu.kernels import choose
from tests.ascend.level1.watch import has_npu_kernel, on_chip, watching
from tests.ascend.models import CALLS, RELEASES
from tests.decode.cases import Case, each_option, mixed, round_trip
from tests.decode.test_layers import decoded, fallbacks, layer_of
from tests.support.layers import Clamped, Gated, rank, two_layer

HIDDEN = {"A2": 64, "A3": 1024}
OPERATORS = ("npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2")


def launches():
    return [CALLS.pop(name, 0) for name in OPERATORS]


def beyond(chip, case):
    """The words that name the first limit that this case is beyond, if any."""
    a2 = chip == "A2"
    limits = {
        "has only 'fullmesh' and 'hierarchy'": a2 and case.algorithm == "fullmesh_v2",
        "take bfloat16 or float16": case.dtype == torch.float32,
        "number of ranks is": case.algorithm == "hierarchy",
        "largest batch is 0": case.tokens == 0,
        "shared-expert ranks": a2 and case.shared[1],
        "constant experts": a2 and case.special[2],
        "performance_info": not a2 and case.waits,
        "comm_quant_mode=2": a2 and case.int8_back,
    }
    return next((words for words, applies in limits.items() if applies), None)


def _cases(chip, cases):
    with on_chip(chip):
        buffer = MoeDistributeBuffer(dist.group.WORLD)
        for case in (dataclasses.replace(case, hidden=HIDDEN[chip]) for case in cases):
            launches()
            if words := beyond(chip, case):
                with pytest.raises(ValueError, match=words):
                    round_trip(buffer, case)
                assert launches() == [int(words == "comm_quant_mode=2"), 0]
            else:
                # Without a mask, a rank that has no tokens sends a dummy.
                round_trip(buffer, case, exact_arrivals=case.mask or not case.uneven)
                assert launches() == [1, 1]


@pytest.mark.parametrize("world", [2, 4])
def test_each_option_matches_a_loop_or_names_the_limit(ranks, chip, world):
    ranks(world, _cases, chip, each_option(world))


@pytest.mark.parametrize("world", [2, 3, 4])
def test_random_mixes_within_the_limits_match_a_loop(ranks, chip, world):
    cases = [case for seed in range(400) if not beyond(chip, case := mixed(seed, world)) and case.tokens < 19]
    assert len(cases) >= 8
    ranks(world, _cases, chip, cases[:8])


def _subgroup(chip):
    group = dist.new_group([2, 3])
    dist.new_group([3])  # so that the members have joined different numbers of groups
    if rank() < 2:
        return None
    with on_chip(chip):
        buffer = MoeDistributeBuffer(group)
        assert buffer.group_name not in ("", f"group_name_{group.group_name}")
        for _ in range(2):
            dist.barrier(group)
            round_trip(buffer, Case(hidden=HIDDEN[chip]))
    return buffer.rank_id, buffer.ccl_buffer_size


def test_fresh_subgroup_gets_its_own_communicator_by_global_rank(ranks, chip):
    assert ranks(4, _subgroup, chip) == [None, None, (0, 400 << 20), (1, 400 << 20)]


def _moving():
    trio = dist.new_group([0, 1, 3])
    with on_chip("A2"):
        buffer = MoeDistributeBuffer(dist.group.WORLD)
        first = buffer.group_name
        if rank() != 2:
            buffer.update_ctx(trio)
            round_trip(buffer, Case(hidden=64))
    return buffer.rank_id, buffer.world_size, buffer.group_name != first


def test_update_ctx_takes_the_new_size(ranks):
    assert ranks(4, _moving) == [(0, 3, True), (1, 3, True), (2, 4, False), (2, 3, True)]


def _moving_often(release):
    pair, everyone = dist.new_group([0, 1]), dist.group.WORLD
    with on_chip("A3"), mock.patch.dict(os.environ, STANDIN_CANN=release):
        buffer, other = MoeDistributeBuffer(everyone), MoeDistributeBuffer(everyone)
        names = {buffer.group_name}
        for group in [everyone, pair] * 3:
            if group is everyone or rank() < 2:
                buffer.update_ctx(group)
                round_trip(buffer, Case(tokens=1, hidden=1024))
                names.add(buffer.group_name)
    assert other.group_name not in names
    return len(names)


@pytest.mark.parametrize("release", RELEASES)
def test_update_ctx_takes_up_an_idle_communicator_but_never_one_in_use(ranks, release):
    assert ranks(3, _moving_often, release) == [2, 2, 1]


def _moving_again():
    with on_chip("A2"):
        buffer = MoeDistributeBuffer(dist.group.WORLD)
        failing = mock.patch.object(dist, "get_process_group_ranks", side_effect=[[0, 1], RuntimeError("timed out")])
        with failing, pytest.raises(RuntimeError, match="timed out"):
            buffer.update_ctx(dist.group.WORLD)
        buffer.update_ctx(dist.group.WORLD)
        round_trip(buffer, Case(hidden=64))


def test_update_ctx_that_has_failed_can_be_tried_again(ranks):
    ranks(2, _moving_again)


def _buffer_size(chip):
    case = Case(tokens=48, hidden=4096, per_rank=8, k=4, mask=1)
    shape = (2, case.tokens, case.hidden, 16, case.k)
    needed = MoeDistributeBuffer.required_hccl_buffsize(*shape, chip=chip)
    launches()
    with on_chip(chip):
        # The smallest setting on any rank counts.
        for too_little in (MoeDistributeBuffer.get_ccl_buffer_size(*shape), needed - 1):
            with mock.patch.dict(os.environ, HCCL_BUFFSIZE=str(too_little if rank() else 200)):
                buffer = MoeDistributeBuffer(dist.group.WORLD)
            with pytest.raises(ValueError, match=f"Set HCCL_BUFFSIZE={needed} or more"):
                round_trip(buffer, case)
        assert launches() == [0, 0]
        with mock.patch.dict(os.environ, HCCL_BUFFSIZE=str(needed)):
            round_trip(MoeDistributeBuffer(dist.group.WORLD), case)


def test_error_names_a_buffer_size_that_the_operators_accept(ranks, chip):
    ranks(2, _buffer_size, chip)


def _bad_input():
    x, ids, weights = torch.ones(2, 64).half(), torch.tensor([[0, 1], [2, 3]]), torch.ones(2, 2)
    with on_chip("A2"):
        buffer = MoeDistributeBuffer(dist.group.WORLD)
        rows, _, assist, _, runs, expand_scales = buffer.npu_moe_distribute_dispatch_v2(
            x, ids, 4, expert_scales=weights
        )
        launches()
        for changes, message in [
            ({"expert_ids": ids + 1}, "out of range"),
            ({"expert_ids": ids * 0}, "twice"),
            ({"x": x.clone().requires_grad_()}, "requires a gradient"),
            ({"global_bs": 2}, "There are 2 tokens"),
            ({"expert_scales": None}, "expert_scales is missing"),
            ({"x_active_mask": torch.tensor([False, True])}, "every True before any False"),
        ]:
            arguments = {"x": x, "expert_ids": ids, "moe_expert_num": 4, "expert_scales": weights, **changes}
            with pytest.raises(ValueError, match=message):
                buffer.npu_moe_distribute_dispatch_v2(**arguments)
        with pytest.raises(ValueError, match="expand_scales is missing"):
            buffer.npu_moe_distribute_combine_v2(rows, ids, assist, runs, weights, 4)
        assert launches() == [0, 0]
        output = buffer.npu_moe_distribute_combine_v2(rows, ids, assist, runs, weights, 4, expand_scales=expand_scales)
    assert torch.equal(output, 2 * x)


def test_bad_input_launches_nothing_and_an_a2_gets_its_expand_scales(ranks):
    ranks(2, _bad_input)


@pytest.mark.parametrize(
    ("chip", "algorithm", "inside", "outside", "message"),
    [
        ("A2", "", {"ranks": 16}, {"ranks": 12}, "ranks is 12, but .* takes 2, 3, 4, 5, 6, 7, 8, 16, 32"),
        ("A2", "", {"tokens": 256}, {"tokens": 257}, "1 to 256"),
        ("A2", "", {"hidden": 7168}, {"hidden": 7200}, "32 to 7168 in steps of 32"),
        ("A2", "hierarchy", {"hidden": 10240}, {"hidden": 1000}, "32 to 10240 in steps of 32"),
        ("A2", "hierarchy", {"tokens": 512}, {"mask": 1}, "1-D x_active_mask"),
        ("A3", "", {"tokens": 512}, {"tokens": 513}, "1 to 512"),
        ("A3", "", {"hidden": 8192}, {"hidden": 1023}, "1024 to 8192"),
        ("A3", "", {"k": 16}, {"k": 17}, "1 to 16"),
        ("A3", "", {"experts": 1024}, {"experts": 1040}, "1 to 1024"),
        ("A3", "fullmesh_v2", {"k": 12}, {"k": 13}, "1 to 12"),
        ("A3", "hierarchy", {"mask": 1}, {"mask": 2}, "2-D x_active_mask"),
        ("A3", "hierarchy", {"ranks": 48}, {"ranks": 24}, "16 to 256 in steps of 16"),
        ("950", "fullmesh_v2", {"tokens": 256}, {"mask": 1}, "x_active_mask"),
    ],
)
def test_limits_that_are_too_large_to_run_here(chip, algorithm, inside, outside, message):
    def limits(ranks=16, tokens=1, hidden=1024, k=2, experts=48, mask=0):
        call = Call(RankRoles(ranks, experts), tokens, hidden, k, torch.float16, False, algorithm)
        return checked_limits(chip, -1, call, mask, 10**6)

    assert limits(**inside).chip == chip
    with pytest.raises(ValueError, match=message):
        limits(**outside)


def _layers(chip):
    step._exchanges.clear()
    hidden = HIDDEN[chip]
    x = torch.randn([5, 0][rank()], hidden, generator=torch.Generator().manual_seed(0)).bfloat16() / hidden**0.5

    def layer(expert=Gated, section=None, **arguments):
        return layer_of({"decode": section or {}}, expert=lambda: expert(hidden), hidden=hidden, **arguments).bfloat16()

    with on_chip(chip), torch.no_grad():
        launches()
        layers = [
            layer(),
            layer(two_layer),
            layer(Clamped),
            layer(two_layer, num_experts=2),
            layer(section={"quantize": True}),
            layer(k=3, drop_tokens=True, min_capacity=1, eval_capacity_factor=0.5),
        ]
        for each in layers:
            assert decoded(each, x, tolerance=4e-2).startswith("decode buffer over Ascend's dispatch and combine v2")
        assert launches() == [len(layers)] * 2

        for each in (layers[0], layers[1], layers[3], layers[4]):
            with decoding(each, len(x)), watching() as watch:
                each(x)
            assert watch.waits == []
            assert [name for name in watch.operators if not has_npu_kernel(name)] == []

        launches()
        with fallbacks() as logged:
            assert "no decode buffer: Ascend's dispatch" in decoded(layer().float(), x.float())
        assert "take bfloat16 or float16" in logged[0]
        assert launches() == [0, 0]


def test_layers_decode_without_waiting_for_the_device(ranks, chip):
    ranks(2, _layers, chip)


def _other_layers():
    step._exchanges.clear()
    layers = torch.nn.ModuleList(layer_of(expert=lambda: Gated(64), hidden=64).bfloat16() for _ in range(2))
    x = torch.randn(5, 64).bfloat16() / 8
    with on_chip("A2"), torch.no_grad():
        with decoding(layers, 5):
            layers[rank()](x)
        with pytest.raises(RuntimeError, match="decoded different layers"), decoding(layers, 5):
            pass
        assert decoded(layers[0], x, tolerance=4e-2).startswith("decode buffer over Ascend's")


def test_ranks_in_different_layers_raise_on_entering_the_next_step(ranks):
    ranks(2, _other_layers)


def _watched_under_autocast():
    step._exchanges.clear()
    layer, seen = layer_of(expert=lambda: Gated(64), hidden=64), set()
    if rank() == 1:
        for expert in layer.deepspeed_moe.experts.deepspeed_experts:
            expert.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(rank())) / 8
    with on_chip("A2"), torch.no_grad(), torch.autocast("cpu"):
        assert decoded(layer, x, tolerance=4e-2).startswith("decode buffer over Ascend's")
    return seen


def test_ranks_decode_together_under_autocast_though_one_runs_its_experts_one_by_one(ranks):
    assert ranks(2, _watched_under_autocast) == [set(), {torch.float32}]


class Launches(TorchDispatchMode):
    """The name and the tensors of each operator that computes."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        if not operator.is_view and "empty" not in name:
            operands = args, {**(kwargs or {}), "out": result}
            tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor)]
            self.seen.append((name, tensors))
        return result


def _cost(chip, tokens, per_rank, quantize):
    """Between the router and the output: the calls, and the bytes for each row of the capacity in units of H."""
    step._exchanges.clear()
    hidden, capacity = HIDDEN[chip], 2 * 5 * min(per_rank, 2)
    section = {"decode": {"quantize": quantize}}
    layer = layer_of(section, expert=lambda: SwiGLU(hidden, hidden // 4), hidden=hidden, num_experts=2 * per_rank)
    layer, x, launches = layer.bfloat16(), torch.ones(5 if rank() else tokens, hidden).bfloat16(), Launches()
    with on_chip(chip), torch.no_grad(), decoding(layer, len(x)):
        layer(x)  # the first call probes the experts
        with watching() as watch:
            layer(x)
        dispatcher = layer.deepspeed_moe.dispatcher
        real = type(dispatcher).__call__

        def counted(*arguments, **keywords):
            with launches:
                return real(*arguments, **keywords)

        with mock.patch.object(type(dispatcher), "__call__", counted):
            layer(x)
    assert watch.waits == []
    matrices = [t for _, tensors in launches.seen for t in tensors if t.dim() == 2 and len(t) == capacity]
    with_int64 = {name for name, tensors in launches.seen if any(t.dtype == torch.int64 for t in tensors)}
    assert with_int64 <= {"_to_copy", OPERATORS[0], "npu_grouped_matmul"}  # the router's ids, and the counts
    return len(launches.seen), sum(t.nbytes for t in matrices if t.shape[1] > 1) / (capacity * hidden)


@pytest.mark.parametrize(
    ("tokens", "per_rank", "quantize", "calls", "passes"),
    [
        # The five essential operators pass over 4H + 6F values of two bytes, which is 11 H bytes here.
        pytest.param(5, 3, False, 11, 11, id="full batch"),
        pytest.param(2, 3, False, 14, 11, id="short batch"),
        pytest.param(0, 3, False, 14, 11, id="no tokens"),
        pytest.param(5, 1, False, 11, 11, id="one expert"),
        pytest.param(5, 3, True, 14, 17, id="int8"),
    ],
)
def test_decoding_layer_keeps_to_its_calls_and_bytes(ranks, chip, tokens, per_rank, quantize, calls, passes):
    assert ranks(2, _cost, chip, tokens, per_rank, quantize)[0] == (calls, passes)


def _doctor(chip, wrong):
    step._exchanges.clear()
    low_latency._buffer.cache_clear()
    site = checks.Site(torch.device("cpu"), choose("cpu")[0], choose("cpu", "torch")[0], 2, rank())
    with on_chip(chip), mock.patch.dict(os.environ, STANDIN_WRONG=wrong), mock.patch.object(checks, "REPEATS", 1):
        assert list(low_latency.checks(site, torch.float32)) == []
        blank = checks.Result("", "bfloat16", checks.TOLERANCES[torch.bfloat16])
        return {
            each.name: checks._judge(site, each, blank).failure for each in low_latency.checks(site, torch.bfloat16)
        }


@pytest.mark.parametrize(("chip", "wrong"), [("A2", ""), ("A3", ""), ("A3", OPERATORS[0]), ("A2", OPERATORS[1])])
def test_doctor_names_the_wrong_operator_and_no_other(ranks, chip, wrong):
    failures = ranks(2, _doctor, chip, wrong)[1]
    assert len(failures) == 4
    for name, failure in failures.items():
        assert bool(failure) == (wrong != "" and (wrong in name or name == "layer, decoding")), (name, failure)
