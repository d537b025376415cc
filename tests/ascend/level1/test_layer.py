"""The whole layer on the Ascend back end, on one rank and on gloo ranks, against DeepSpeed's own."""

import functools

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch.nn import functional as F

from ds_moe_npu import NPUMoE, ops
from ds_moe_npu.experts import SwiGLU
from tests.ascend.level1.install import EXTENSION_CALLS
from tests.ascend.level1.watch import has_npu_kernel, on_chip, watching
from tests.ascend.models import CALLS
from tests.support import layers
from tests.support.layers import HIDDEN, PLAIN, WIDTH, assert_same, build, step, tokens
from tests.support.selective import assert_same_when_checkpointed

EXPERTS = {
    "swiglu": functools.partial(SwiGLU, HIDDEN, WIDTH),
    "split with bias": functools.partial(layers.Gated, bias=True),
    "two layers": layers.two_layer,
    "one by one": layers.Clamped,
}
# Ranks, overlap, and the chunks of the pipeline.
SCHEDULES = {"local": (1, True, 1), "blocking": (2, False, 1), "pipelined": (2, True, 2)}


def _build(schedule, expert, **arguments):
    ep_size, overlap, _ = SCHEDULES[schedule]
    return build(expert=EXPERTS[expert], section={"overlap": overlap}, ep_size=ep_size, **arguments)


def _like_stock(chip, schedule, expert):
    ep_size, _, chunks = SCHEDULES[schedule]
    for arguments in ({"k": 1, "min_capacity": 2}, {"k": 2, **PLAIN}, {"k": 3, "capacity_factor": 0.7}):
        ours, stock = _build(schedule, expert, **arguments), build(MoE, EXPERTS[expert], ep_size=ep_size, **arguments)
        with on_chip(chip), layers.chunked(chunks):
            assert_same(step(ours, tokens(2, 11)), step(stock, tokens(2, 11)))
    return ours.explain()


@pytest.mark.parametrize("expert", EXPERTS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_output_and_gradients_match_stock(ranks, chip, schedule, expert):
    for text in ranks(2, _like_stock, chip, schedule, expert):
        assert "back end: ascend\n" in text
        assert f"schedule: {'blocking' if (schedule, expert) == ('pipelined', 'one by one') else schedule}" in text


def _selectively(schedule):
    with layers.chunked(SCHEDULES[schedule][2]):
        assert_same_when_checkpointed(_build(schedule, "split with bias", k=2), tokens(23))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_selective_checkpointing_may_save_the_operators_results(ranks, schedule):
    ranks(2, _selectively, schedule)


def _in_half_precision(schedule, dtype, autocast):
    results = []
    for backend in ("ascend", "torch"):
        ep_size, overlap, chunks = SCHEDULES[schedule]
        section = {"overlap": overlap, "backend": backend}
        layer, x = build(expert=EXPERTS["split with bias"], section=section, ep_size=ep_size, k=2), tokens(23)
        call = torch.autocast("cpu", dtype)(layer.forward) if autocast else layer.to(dtype)
        with layers.chunked(chunks):
            results.append(step(layer, x if autocast else x.to(dtype), call=call))
    assert_same(*results, tolerance=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.float16, False), (torch.bfloat16, True)]
)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_half_precision_matches_the_torch_back_end(ranks, schedule, dtype, autocast):
    ranks(2, _in_half_precision, schedule, dtype, autocast)


def _uneven(schedule, expert, counts):
    inputs = [tokens(count, seed=count) for count in counts]
    expected = layers.on_one_rank(inputs, 2, expert=EXPERTS[expert], section={"backend": "torch"}, k=1, **PLAIN)
    with layers.chunked(SCHEDULES[schedule][2]):
        assert_same(step(_build(schedule, expert, k=1, **PLAIN), inputs[layers.rank()]), expected)


@pytest.mark.parametrize("counts", [(9, 0), (1, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("expert", ["swiglu", "split with bias", "one by one"])
@pytest.mark.parametrize("schedule", ["blocking", "pipelined"])
def test_ranks_without_tokens_or_rows(ranks, schedule, expert, counts):
    ranks(2, _uneven, schedule, expert, counts)


def _train(cls):
    layer = layers.spread(cls(HIDDEN, EXPERTS["swiglu"](), num_experts=4, ep_size=2, k=2, **PLAIN))
    groups = split_params_into_different_moe_groups_for_optimizer({"params": list(layer.parameters()), "name": "all"})
    config = {"train_micro_batch_size_per_gpu": 16, "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000}}
    optimizer = torch.optim.AdamW(groups, lr=0.02, foreach=False)  # torch_npu would start a device to choose
    engine, *_ = deepspeed.initialize(model=layer, optimizer=optimizer, config=config)
    x, losses = tokens(16), []
    CALLS.clear()
    for _ in range(8):
        output, l_aux, _ = engine(x)
        loss = F.mse_loss(output, x.flip(1)) + 0.01 * l_aux
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses, CALLS["npu_grouped_matmul"]


def test_training_under_zero_follows_stock(ranks):
    for (ours, calls), (stock, _) in zip(ranks(2, _train, NPUMoE), ranks(2, _train, MoE), strict=True):
        assert ours == pytest.approx(stock, rel=1e-4)
        assert ours[-1] < ours[0] / 2
        assert calls > 0


def _routed_mlp():
    generator, me = torch.Generator().manual_seed(0), layers.rank()
    x, weights, gate_up, down = (
        torch.randn(shape, generator=generator).requires_grad_()
        for shape in [(2, 9, 6), (2, 9, 2), (4, 10, 6), (4, 6, 5)]
    )
    ids = torch.randint(-1, 4, (2, 9, 2), generator=generator)
    gate, up = torch.einsum("rtkph,rth->rtkp", gate_up[ids], x).chunk(2, dim=-1)
    expected = torch.einsum("rtkhf,rtkf,rtk->rth", down[ids], F.silu(gate) * up, weights * (ids >= 0))
    wanted = torch.autograd.grad(expected.square().sum(), [x, weights, gate_up, down])

    shares = (me, me, slice(2 * me, 2 * me + 2), slice(2 * me, 2 * me + 2))
    leaves = [
        whole[share].detach().requires_grad_() for whole, share in zip([x, weights, gate_up, down], shares, strict=True)
    ]
    CALLS.clear()
    output = ops.dispatch_mlp_combine(leaves[0], ids[me], *leaves[1:], F.silu, group=dist.group.WORLD)
    actual = [output, *torch.autograd.grad(output.square().sum(), leaves)]
    wanted = [expected[me].detach(), *(grad[share] for grad, share in zip(wanted, shares, strict=True))]
    assert_same(dict(enumerate(actual)), dict(enumerate(wanted)))
    return set(CALLS)


def test_dispatch_mlp_combine_matches_a_dense_product(ranks):
    for called in ranks(2, _routed_mlp):
        assert called >= {"npu_grouped_matmul", "npu_swiglu", "npu_swiglu_backward", "npu_moe_token_permute"}


@pytest.mark.parametrize(
    ("expert", "backward"),
    [
        ("swiglu", {"permute": 3, "unpermute_grad": 1, "unpermute": 1, "permute_grad": 2}),
        ("one by one", {"unpermute_grad": 1, "permute_grad": 1}),
    ],
)
def test_layer_permutes_through_the_extension(expert, backward):
    forward = {"permute": 1, "unpermute": 1}
    output, *_ = build(expert=EXPERTS[expert], k=2)(tokens(12).requires_grad_())
    assert forward == EXTENSION_CALLS
    EXTENSION_CALLS.clear()
    output.sum().backward()
    assert backward == EXTENSION_CALLS


def _watch_a_step(schedule, expert, k, masked):
    layer, x = _build(schedule, expert, k=k).bfloat16(), tokens(24).bfloat16().requires_grad_()
    mask = torch.arange(24) % 5 > 0 if masked else None
    with layers.chunked(SCHEDULES[schedule][2]):
        layer(x, mask)  # the first call recognises the experts and fills caches
        with watching() as forward:
            output, l_aux, _ = layer(x, mask)
        loss = output.sum() + l_aux
        with watching() as backward:
            loss.backward()
    operators = {name for name in forward.operators | backward.operators if not name.startswith(("c10d", "profiler"))}
    return forward.waits, backward.waits, sorted(name for name in operators if not has_npu_kernel(name))


@pytest.mark.parametrize(("k", "masked"), [(1, False), (2, True), (3, False)])
@pytest.mark.parametrize("expert", ["swiglu", "split with bias", "one by one"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_host_waits_only_for_counts_that_it_needs_and_never_in_backward(ranks, schedule, expert, k, masked):
    for forward, backward, off_device in ranks(2, _watch_a_step, schedule, expert, k, masked):
        assert len(forward) == (schedule != "local"), forward  # level 3 shows the wait of experts that run one by one
        assert backward == []
        assert off_device == []
