"""Forward and backward of `NPUMoE` on the device: its values, its waits and its launches."""

import functools
import json
import os
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from ds_moe_npu import initialize
from ds_moe_npu.dispatch import lending
from ds_moe_npu.experts import SwiGLU
from ds_moe_npu.kernels import choose
from ds_moe_npu.kernels.ascend import TorchNpuPermute
from tests.ascend.level3.device import computing, watching
from tests.ascend.level3.reference import Reference, deepspeed_gate, grouped_router
from tests.ascend.stack import ROOT, SOC_NAMES
from tests.support import accelerator, layers
from tests.support.layers import HIDDEN, PLAIN, WIDTH, assert_same, build, experts_of, rank
from tests.support.training import ds_config, start

EXPERTS = 16
GROUPS = {"num_groups": 4, "top_groups": 2, "scale": 2.5}
# The layer's arguments, its section, and the same rule for the reference.
ROUTINGS = {
    "top-1": ({"k": 1, **PLAIN}, {}, functools.partial(deepspeed_gate, k=1)),
    "capacity": (
        {"k": 2, **PLAIN, "drop_tokens": True, "capacity_factor": 0.75, "min_capacity": 1},
        {},
        functools.partial(deepspeed_gate, k=2, capacity_factor=0.75),
    ),
    "groups": ({"k": 3}, {"router": {"score": "sigmoid", **GROUPS}}, functools.partial(grouped_router, k=3, **GROUPS)),
}
SCHEDULES = {"local": {}, "blocking": {"schedule": "blocking"}, "pipelined": {"schedule": "pipelined", "chunks": 2}}


class Case(NamedTuple):
    most_launches: tuple[int, int, int]  # under each of SCHEDULES
    routing: str
    expert: object = functools.partial(SwiGLU, HIDDEN, WIDTH)
    dtype: torch.dtype = torch.bfloat16
    autocast: bool = False
    masked: bool = False


CASES = {
    "groups": Case((85, 110, 155), "groups"),
    "capacity and mask": Case((125, 150, 195), "capacity", masked=True),
    "fp32": Case((128, 152, 200), "capacity", dtype=torch.float32, masked=True),
    "autocast": Case((230, 198, 275), "groups", functools.partial(layers.Gated, bias=True), autocast=True),
    "fp16 with GELU": Case((68, 86, 150), "top-1", layers.two_layer, torch.float16),
    "one by one": Case((480, 326, 326), "groups", layers.Clamped, torch.float32),
}


def _batch(case, seed):
    """Tokens, their mask, and the gradient of the output. No two seeds give the same number of tokens."""
    count = 29 + 4 * seed
    x, grad = torch.randn(2, count, HIDDEN, generator=torch.Generator().manual_seed(seed))
    x, mask = (x + 0.5).to(case.dtype), torch.arange(count) % 5 > 0 if case.masked else None
    return x.float() if case.autocast else x, mask, grad.to(case.dtype)


def _results(output, l_aux, counts, x, wg, experts):
    grads = {f"{n}.{name}": p.grad for n, expert in enumerate(experts) for name, p in expert.named_parameters()}
    results = {"output": output, "l_aux": l_aux, "counts": counts, "input": x.grad, "router": wg.weight.grad, **grads}
    return {name: value.detach().cpu().double() for name, value in results.items()}


def _expected(reference, case, ep_size):
    """This rank goes last: the experts' gradients add up over all ranks, and the router's is its own."""
    for seed in sorted(range(ep_size), key=lambda other: other == rank()):
        x, mask, grad = _batch(case, seed)
        x = x.double().requires_grad_()
        reference.wg.zero_grad()
        output, l_aux, counts = reference(x, mask)
        ((output * grad).sum() + l_aux).backward()
    local = EXPERTS // ep_size
    return _results(output, l_aux, counts, x, reference.wg, reference.experts[rank() * local :][:local])


@computing
def _step(name, ep_size, settings):
    case, device = CASES[name], accelerator.device()
    arguments, section, route = ROUTINGS[case.routing]

    def make(section, **more):
        layer = build(expert=case.expert, section=section, num_experts=EXPERTS, **arguments, **more).to(case.dtype)
        return layer.float() if case.autocast else layer

    layer = make({**section, **settings}, ep_size=ep_size)

    # The first step recognises the experts and fills caches. It has other tokens, so that no cache hides a wait.
    for seed in (rank() + 2, rank()):
        x, mask, grad = (None if tensor is None else tensor.to(device) for tensor in _batch(case, seed))
        one = torch.ones((), device=device)
        layer.zero_grad()
        with watching() as forward, torch.autocast("npu", torch.bfloat16, enabled=case.autocast):
            output, l_aux, counts = layer(x.requires_grad_(), mask)
        with watching() as backward:
            torch.autograd.backward([output, l_aux], [grad, one])

    assert (output.device, output.dtype) == (device, case.dtype)
    actual = _results(output, l_aux, counts, x, layer.deepspeed_moe.gate.wg, experts_of(layer))
    expected = _expected(Reference(make(section), route), case, ep_size)
    assert_same(actual, expected, tolerance=max(6 * torch.finfo(case.dtype).eps, 2e-6))
    return layer.explain(), forward, backward


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", CASES)
def test_step_is_right_and_waits_at_most_once(ranks, name, schedule):
    results = [_step(name, 1, {})] if schedule == "local" else ranks(2, _step, name, 2, SCHEDULES[schedule])
    for text, forward, backward in results:
        assert "back end: ascend\n" in text
        assert f"schedule: {'blocking' if (name, schedule) == ('one by one', 'pipelined') else schedule}" in text
        assert (forward.waits, backward.waits) == (["_to_copy"] * (schedule != "local" or name == "one by one"), [])
        assert forward.legacy + backward.legacy == []
        assert len(forward.launches + backward.launches) <= CASES[name].most_launches[list(SCHEDULES).index(schedule)]


def _lending_step(name):
    with layers.lending_from(1), mock.patch.object(lending, "TOLERATED_EXCESS", 0):
        return _step(name, 2, {"spare_experts": 2})


@pytest.mark.parametrize("name", ["groups", "autocast", "fp16 with GELU"])
def test_step_with_loans_is_right_and_waits_twice(ranks, name):
    for text, forward, backward in ranks(2, _lending_step, name):
        assert "this rank has lent" in text
        assert (forward.waits, backward.waits) == (["_to_copy"] * 2, [])
        assert forward.legacy + backward.legacy == []


def test_step_is_right_without_the_extension(monkeypatch):
    monkeypatch.setattr(choose("npu")[0], "operators", TorchNpuPermute())
    _, forward, backward = _step("groups", 1, {})
    assert (forward.waits, backward.waits) == ([], [])


def _fused_step():
    # Earlier releases would need 2 MiB for every peer. The wheel itself keeps the machine that it started on.
    with mock.patch.dict(os.environ, STANDIN_SOC=SOC_NAMES["A3"], STANDIN_CANN="9.1.0"):
        return _step("groups", 8, {"schedule": "fused"})


def test_fused_step_is_right_and_waits_once(ranks):
    for _, forward, backward in ranks(8, _fused_step):
        for seen in (forward, backward):
            exchanges = [name.rstrip("V0123456789") for name in seen.launches if "AlltoAllv" in name]
            assert exchanges == ["aclnnAlltoAllvGroupedMatMul", "aclnnGroupedMatMulAlltoAllv"]
        assert (forward.waits, backward.waits) == (["_to_copy"], [])
        assert forward.legacy + backward.legacy == []
        assert len(forward.launches + backward.launches) <= 90


@computing
def _train():
    arguments, section, route = ROUTINGS["groups"]
    make = functools.partial(build, section=section, num_experts=EXPERTS, **arguments)
    adam = json.loads((ROOT / "configs" / "ascend_ep8.json").read_text())["optimizer"]
    adam["params"] |= {"lr": 0.01, "eps": 1e-4, "betas": [0.9, 0.999], "weight_decay": 0.01}
    engine = start(make(ep_size=2), ds_config(2, gradient_clipping=0) | {"optimizer": adam}, initialize)
    reference = Reference(make(), route)
    optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, eps=1e-4, foreach=False)

    def loss_of(model, x):
        output, l_aux, _ = model(x)
        return (output - x.flip(1)).square().mean() + 0.1 * l_aux

    for step in range(3):
        batches = [layers.tokens(24, seed=10 * step + each) for each in range(2)]
        loss, expected = loss_of(engine, batches[rank()]), [loss_of(reference, x.cpu().double()) for x in batches]
        assert loss.item() == pytest.approx(expected[rank()].item(), rel=1e-4)
        engine.backward(loss)
        with watching() as seen:
            engine.step()
        assert "aclnnApplyAdamWV2" in seen.launches
        optimizer.zero_grad()
        (sum(expected) / 2).backward()
        optimizer.step()


def test_training_under_zero_follows_plain_adam(ranks):
    ranks(2, _train)


@pytest.mark.parametrize("arguments", [{"k": 1}, {"k": 2}, {"k": 3, "noisy_gate_policy": "Jitter"}], ids=str)
@computing
def test_gate_draws_its_random_numbers_without_waiting(arguments):
    layer, x = build(**arguments).bfloat16(), layers.tokens(24).bfloat16()
    layer(x)
    with watching() as seen:
        layer(x)
    assert (seen.waits, seen.legacy) == ([], [])


@computing
def test_counts_from_the_host_do_not_wait_for_the_device():
    with watching() as seen:
        groups = choose("npu")[0].groups([3, 0, 5], accelerator.device())
    assert seen.waits == []
    assert (groups.on_device.device, groups.on_device.tolist()) == (accelerator.device(), [3, 0, 5])
