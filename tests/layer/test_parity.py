"""With the same seed, weights and input, NPUMoE gives what DeepSpeed's MoE gives."""

import inspect
import itertools

import pytest
import torch
from deepspeed.moe.experts import Experts
from deepspeed.moe.layer import MoE

from ds_moe_npu import MoEConfig, NPUExperts, NPUMoE
from tests.oldest.recording import assert_like_stock, deepspeed_at_most
from tests.support.layers import (
    HIDDEN,
    PLAIN,
    Clamped,
    Gated,
    assert_same,
    build,
    chunked,
    step,
    tokens,
    two_layer,
)

POLICIES = [
    {"k": 1, "noisy_gate_policy": "RSample"},
    {"k": 1, "noisy_gate_policy": "Jitter", "capacity_factor": 0.7},
    {"k": 2, "noisy_gate_policy": "Jitter", "top2_2nd_expert_sampling": False},
    {"k": 2, "noisy_gate_policy": "RSample", "capacity_factor": 0.1, "min_capacity": 3},
    {"k": 2, "capacity_factor": 0.3, "min_capacity": 0, "use_residual": True, "expert": two_layer},
    {"k": 1, "noisy_gate_policy": "None", "use_tutel": True, "capacity_factor": 50},
    {"k": 2, "expert": Clamped, "use_residual": True},
]


def compare_gates(backend, ep_size, ks):
    for k, drop in itertools.product(ks, (True, False)):
        for overlap, chunks in [(False, 1), (True, 2)][: min(ep_size, 2)]:
            with chunked(chunks):
                section = {"backend": backend, "overlap": overlap}
                ours = assert_like_stock(tokens(3, 11), section, num_experts=8, ep_size=ep_size, k=k, drop_tokens=drop)
            assert f"back end: {backend}" in ours.explain()
            assert "grouped matmul" in ours.explain()


@pytest.mark.parametrize(("world", "ep_size"), [(1, 1), (2, 2), (4, 2)])
@pytest.mark.parametrize("ks", [(1, 2), (3, 8)], ids=["k_up_to_2", "k_above_2"])
def test_output_loss_counts_and_gradients_match_stock(ranks, backend_name, world, ep_size, ks):
    ranks(world, compare_gates, backend_name, ep_size, ks)


def compare_policies(backend, ep_size):
    for policy in POLICIES:
        assert_like_stock(tokens(40), {"backend": backend}, ep_size=ep_size, **policy)


@pytest.mark.parametrize("world", [1, 2])
def test_random_policies_capacities_and_the_residual_match_stock(ranks, backend_name, world):
    ranks(world, compare_policies, backend_name, world)


@pytest.mark.parametrize("k", [1, 2, 3])
@pytest.mark.parametrize("drop", [True, False])
def test_later_random_numbers_are_those_that_follow_stock(k, drop, device):
    if k > 2 and not drop and deepspeed_at_most("0.16.9"):
        pytest.skip("stock 0.16.9 raises UnboundLocalError for k above 2 with drop_tokens=False")
    draws = []
    for cls in (MoE, NPUMoE):
        step(build(cls, k=k, drop_tokens=drop, noisy_gate_policy="RSample"), tokens(9))
        draws.append(torch.rand(3, device=device))
    assert torch.equal(*draws)


def test_equal_tokens_are_dropped_as_stock_drops_them_for_k_above_2():
    assert_like_stock(tokens(4).repeat(9, 1), k=3, num_experts=8)


@pytest.mark.parametrize("count", [10, 30, 50, 70])
def test_capacity_rounds_as_in_stock(count):
    assert_like_stock(tokens(count), k=2, num_experts=11, capacity_factor=1.1, min_capacity=0)


def test_eval_uses_its_own_capacity():
    arguments = {**PLAIN, "k": 2, "drop_tokens": True, "eval_capacity_factor": 0.25}
    stock, ours = (build(cls, **arguments).eval() for cls in (MoE, NPUMoE))
    result = step(ours, tokens(40))
    assert_same(result, step(stock, tokens(40)))
    assert (result["output"] == 0).all(dim=1).any()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-2), (torch.float16, 5e-3)])
def test_half_precision_matches_stock(backend_name, dtype, tolerance):
    ours, stock = build(section={"backend": backend_name}, k=2).to(dtype), build(MoE, k=2).to(dtype)
    assert_same(step(ours, tokens(33).to(dtype)), step(stock, tokens(33).to(dtype)), tolerance)


def test_a_seed_gives_stocks_initial_weights_in_stocks_order():
    states = []
    for cls in (MoE, NPUMoE):
        torch.manual_seed(3)
        states.append(cls(HIDDEN, Gated(), 4, use_residual=True).state_dict())
    assert list(states[0]) == list(states[1])
    assert_same(*states, tolerance=0)


def test_arguments_and_defaults_are_stocks():
    stock = inspect.signature(MoE).parameters
    assert list(inspect.signature(NPUMoE).parameters)[:15] == list(stock)
    for name, parameter in list(stock.items())[2:]:
        assert getattr(MoEConfig(), name) == parameter.default


@pytest.mark.parametrize("expert", [Gated, Clamped])
def test_experts_take_stocks_padded_batch(expert, device):
    stock, ours = Experts(expert(), 3).to(device), NPUExperts(expert(), 3).to(device)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(stock.state_dict())
    torch.testing.assert_close(ours(tokens(2, 3, 5)), stock(tokens(2, 3, 5)))

    rows = tokens(7)
    expected = torch.cat([stock.deepspeed_experts[0](rows[:5]), stock.deepspeed_experts[2](rows[5:])])
    torch.testing.assert_close(ours(rows, [5, 0, 2]), expected)
    torch.testing.assert_close(ours(rows, torch.tensor([5, 0, 2])), expected)
    with pytest.raises(ValueError, match=r"asks for inputs \[6, H\]"):
        ours(rows, [5, 0, 1])
