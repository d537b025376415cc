"""Inputs that break other MoE layers, on one rank."""

import pytest
import torch
from deepspeed.moe.layer import MoE
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ds_moe_npu import NPUMoE
from tests.support.layers import (
    HIDDEN,
    PLAIN,
    Clamped,
    Gated,
    assert_same,
    build,
    experts_of,
    steer,
    step,
    tokens,
    two_layer,
)


def saved_bytes(layer, x):
    weights, storages = {p.untyped_storage().data_ptr() for p in layer.parameters()}, {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = layer(x.requires_grad_())
    assert result[0].requires_grad
    return sum(size for pointer, size in storages.items() if pointer not in weights)


@pytest.mark.parametrize("expert", [Gated, two_layer, Clamped])
def test_idle_expert_gets_exact_zeros_from_a_dirty_allocator(backend_name, expert, device):
    layer = build(expert=expert, section={"backend": backend_name}, **PLAIN)
    x = steer(layer, tokens(14), [0] * 5 + [2] * 9)
    dirt = [torch.full((size,), torch.nan, device=device) for size in (8, 12, 96, 384, 768) * 40]
    del dirt
    assert step(layer, x)["counts"].tolist() == [5, 0, 9, 0]
    for index, module in enumerate(experts_of(layer)):
        for parameter in module.parameters():
            assert parameter.grad.isfinite().all()
            assert bool(parameter.grad.any()) == (index in (0, 2))


def test_one_busy_expert_costs_the_memory_and_arithmetic_of_a_balanced_batch():
    costs = []
    for choices in ([3] * 64, list(range(16)) * 4):
        layer = build(expert=lambda: Gated(16), hidden=16, num_experts=16, section={"backend": "torch"}, **PLAIN)
        x = steer(layer, torch.cat([tokens(64), tokens(64)], dim=1), choices)
        memory = saved_bytes(layer, x.clone())
        with FlopCounterMode(display=False) as counter:
            step(layer, x)
        costs.append((memory, counter.get_total_flops()))
    assert costs[0] == costs[1]


def test_the_layer_saves_little_more_than_the_input_and_the_pre_activation(backend_name):
    count, hidden, width, k = 64, 128, 96, 4
    layer = build(expert=lambda: Gated(hidden, width), hidden=hidden, section={"backend": backend_name}, k=k, **PLAIN)
    needed = 4 * (count * hidden + count * k * 2 * width)
    assert needed <= saved_bytes(layer, tokens(count).repeat(1, hidden // HIDDEN)) < 1.1 * needed


@pytest.mark.parametrize("k", [1, 2, 3])
@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0)])
def test_one_token_or_none_works(backend_name, k, shape):
    result = step(build(section={"backend": backend_name}, k=k), tokens(*shape))
    assert result["output"].shape == (*shape, HIDDEN)
    assert all(value.isfinite().all() for value in result.values())
    assert bool(result["output"].any()) == bool(result["l_aux"]) == (0 not in shape)


@pytest.mark.parametrize("k", [1, 2, 3])
@pytest.mark.parametrize("drop", [True, False])
@pytest.mark.parametrize(
    "form", [lambda m: m, lambda m: m.bfloat16(), lambda m: m.long().flatten(), lambda m: m.float()[..., None]]
)
def test_masked_tokens_are_as_if_absent_even_if_nan(k, drop, form, device):
    arguments = {**PLAIN, "drop_tokens": drop, "min_capacity": 1, "capacity_factor": 0.8}
    layer = build(k=k, expert=two_layer, use_residual=True, shared_mlp=two_layer(), **arguments)
    x, used = tokens(3, 10), (torch.arange(30).view(3, 10) % 3 > 0)
    expected = step(layer, x[used])
    x[0, 0] = torch.nan
    actual = step(layer, x, form(used.to(device)))
    for name in ("output", "input"):
        assert not actual[name][~used].any()
        actual[name] = actual[name][used]
    assert_same(actual, expected)


def test_all_tokens_masked_gives_zeros(device):
    result = step(build(k=2), tokens(6), torch.zeros(6, device=device))
    assert not any(value.any() for value in result.values())


@pytest.mark.parametrize("k", [1, 2, 3])
def test_nan_in_one_token_leaves_the_other_rows_alone(backend_name, k):
    layer, x = build(section={"backend": backend_name}, k=k, **PLAIN), tokens(12)
    clean = layer(x)[0]
    x[0, 3] = torch.nan
    dirty = layer(x)[0]
    assert dirty[0].isnan().all()
    torch.testing.assert_close(dirty[1:], clean[1:])


@pytest.mark.parametrize(
    "arguments", [{"k": 1, "noisy_gate_policy": "RSample"}, {"k": 2, "noisy_gate_policy": "Jitter"}]
)
def test_eval_is_repeatable(arguments):
    layer = build(**arguments).eval()
    assert torch.equal(layer(tokens(64))[0], layer(tokens(64))[0])


def test_without_random_selection_the_earliest_tokens_are_kept():
    layer = build(use_rts=False)
    kept = layer(steer(layer, tokens(20), [1] * 20))[0].any(dim=1)
    assert kept.tolist() == [True] * 5 + [False] * 15


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("k", [1, 2, 3])
def test_checkpointing_takes_the_same_routes_when_scores_tie(reentrant, k):
    layer = build(k=k)
    torch.nn.init.zeros_(layer.deepspeed_moe.gate.wg.weight)
    # First, so that the experts are examined inside the checkpoint.
    actual = step(layer, tokens(20), call=lambda x: checkpoint(layer, x, use_reentrant=reentrant))
    assert_same(actual, step(layer, tokens(20)), tolerance=1e-6)
    assert actual["counts"].sum() == 20 * k


@pytest.mark.parametrize("expert", [Gated, Clamped])
def test_autocast_reaches_the_experts_but_not_the_router(backend_name, expert, device):
    layer = build(expert=expert, section={"backend": backend_name}, k=2, **PLAIN)
    exact = step(layer, tokens(50))
    cast = step(layer, tokens(50), call=torch.autocast(device.type, torch.bfloat16)(layer))
    stock = build(MoE, expert=expert, k=2, **PLAIN)
    gate = stock.deepspeed_moe.gate
    gate.forward = torch.autocast(device.type, enabled=False)(gate.forward)
    stock_call = torch.autocast(device.type, torch.bfloat16)(stock)
    assert cast["output"].dtype == torch.bfloat16
    assert torch.equal(cast["l_aux"], exact["l_aux"])
    assert_same(cast, step(stock, tokens(50), call=stock_call), tolerance=0.03)


def test_inference_mode_and_a_second_backward_work():
    layer, x = build(k=2, **PLAIN), tokens(9).requires_grad_()
    with torch.inference_mode():
        inferred = layer(x)[0]
    output = layer(x)[0]
    torch.testing.assert_close(inferred, output.detach())
    first, second = (torch.autograd.grad(output.sum(), x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda layer, x: layer(x[..., :5]), ValueError, r"shape \[2, 3, 5\], but hidden_size is 8"),
        (lambda layer, x: layer(x, torch.ones(3, 2)), ValueError, r"used_token has shape \[3, 2\]"),
        (lambda layer, x: layer(x.bfloat16()), TypeError, "input is torch.bfloat16, but the weights are torch.float32"),
        (lambda layer, x: layer(x.long()), TypeError, "input is torch.int64"),
        (lambda layer, x: layer(x.tolist()), TypeError, "should be a tensor"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(build(), tokens(2, 3))


@pytest.mark.parametrize("expert", [Gated, Clamped])
def test_gradient_of_a_gradient_is_refused(expert):
    x = tokens(5).requires_grad_()
    with pytest.raises(NotImplementedError, match="no gradients of gradients"):
        torch.autograd.grad(build(expert=expert)(x)[0].sum(), x, create_graph=True)


def test_float64_runs_on_the_torch_back_end():
    layers = (build(cls, section={"backend": "torch"}, k=2).cpu().double() for cls in (NPUMoE, MoE))
    assert_same(*(step(layer, tokens(9).cpu().double()) for layer in layers))
