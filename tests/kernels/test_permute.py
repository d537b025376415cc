"""Permute, unpermute and the activation."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_moe_npu.kernels.mlp import ELEMENTWISE, Activation
from tests.kernels import cases
from tests.kernels.cases import Source, assert_near, exact, examples

routes = st.tuples(cases.token_counts, st.integers(1, 4), st.integers(1, 6), st.booleans())


def routed(backend, source, route):
    """A permutation, and the slot that each row should have."""
    ids, sizes = source.ids(*route)
    _, permutation = backend.sort_and_permute(source.normal(len(ids), 1), cases.as_expert_ids(ids, sizes), sizes)
    return permutation, [slot for slots in cases.slots_by_group(ids, route[2]) for slot in slots]


@examples(40)
@given(cases.seeds, routes, st.sampled_from([torch.int32, torch.int64]), st.booleans())
def test_sort_is_stable_and_inverted_by_row_of_slot(backend, device, seed, route, dtype, strided):
    ids, sizes = Source(seed, dtype, device).ids(*route)
    expert_ids, tokens = (
        cases.as_expert_ids(ids, sizes).to(dtype),
        torch.arange(len(ids), device=device).float()[:, None],
    )
    permuted, permutation = backend.sort_and_permute(
        tokens, expert_ids.T.contiguous().T if strided else expert_ids, sizes
    )

    slots = [slot for slots in cases.slots_by_group(ids, len(sizes)) for slot in slots]
    assert permutation.find_slot_of_row().tolist() == slots
    rows = permutation.row_of_slot.flatten().tolist()
    assert [rows[slot] for slot in slots] == list(range(len(slots)))
    assert sorted(rows) == list(range(ids.numel()))
    assert permutation.row_of_slot.shape == ids.shape
    assert permutation.row_of_slot.dtype == permutation.find_slot_of_row().dtype == torch.int32
    assert permuted.flatten().tolist() == [slot // ids.shape[1] for slot in slots]
    assert permutation._replace(slot_of_row=None).find_slot_of_row().tolist() == slots


@examples(30)
@given(cases.seeds, cases.dtypes, routes, cases.widths, cases.layouts)
def test_permute_copies_each_rows_token(backend, device, seed, dtype, route, width, strides):
    source = Source(seed, dtype, device)
    permutation, slots = routed(backend, source, route)
    tokens = source.normal(route[0], width, layout=strides)
    assert torch.equal(backend.permute(tokens, permutation), tokens[[slot // route[1] for slot in slots]])


@examples(40)
@given(cases.seeds, cases.dtypes, routes, cases.widths | st.just(1100), cases.layouts, st.booleans())
def test_unpermute_ignores_dropped_slots(backend, device, seed, dtype, route, width, strides, weighted):
    source = Source(seed, dtype, device)
    permutation, slots = routed(backend, source, route)
    rows = source.normal(len(slots), width, layout=strides)
    weights = source.weights(*route[:2]).masked_fill(permutation.row_of_slot >= len(slots), math.nan)

    expected = torch.zeros(route[0], width, dtype=torch.float64)
    for row, slot in zip(exact(rows), slots, strict=True):
        expected[slot // route[1]] += row * (float(weights.flatten()[slot]) if weighted else 1)
    assert_near(backend.unpermute(rows, permutation, weights if weighted else None), expected, dtype)


@examples(30)
@given(cases.seeds, cases.dtypes, routes, cases.widths, cases.layouts)
def test_gradients_of_a_weighted_unpermute(backend, device, seed, dtype, route, width, strides):
    source = Source(seed, dtype, device)
    permutation, slots = routed(backend, source, route)
    rows, grad = source.normal(len(slots), width, layout=strides), source.normal(route[0], width, layout=strides)
    weights = source.weights(*route[:2])
    cases.soil_allocator(device, weights.nbytes)
    grad_rows, grad_weights = backend.unpermute_backward(grad, rows, permutation, weights)

    rows, grad, weights = exact(rows), exact(grad), exact(weights)
    expected_rows, expected_weights = torch.zeros_like(rows), torch.zeros_like(weights)
    for row, slot in enumerate(slots):
        token, choice = divmod(slot, route[1])
        expected_rows[row] = grad[token] * weights[token, choice]
        expected_weights[token, choice] = grad[token] @ rows[row]
    assert_near(grad_rows, expected_rows, dtype)
    assert_near(grad_weights, expected_weights, torch.float32, floor=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sums_round_as_torch_does_over_the_whole_range(cpu, dtype):
    rows = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, -1)
    # The processor's bf16 instructions take the smallest numbers for 0.
    rows = rows.masked_fill(rows.float().abs() < 1e-36, 0)
    _, permutation = cpu.sort_and_permute(rows, torch.zeros(1, 1, dtype=torch.long), [1])
    for weight in (1.0, 0.5, 1.5, 0.3, 1.0004):
        actual = cpu.unpermute(rows, permutation, torch.tensor([[weight]]))
        torch.testing.assert_close(actual, (rows.float() * weight).to(dtype), rtol=0, atol=0, equal_nan=True)


@examples(100)
@given(cases.seeds, cases.dtypes, cases.token_counts, cases.widths, cases.activations, cases.layouts)
def test_activation_and_its_gradients(backend, device, seed, dtype, count, width, activation, strides):
    source = Source(seed, dtype, device)
    pre = source.normal(count, width * (1 + activation.gated), layout=strides, scale=2)
    grad, leaf = source.normal(count, width, layout=strides), exact(pre).requires_grad_()
    expected = cases.activated(leaf, activation)
    (expected_pre,) = torch.autograd.grad(expected, leaf, exact(grad))

    assert_near(backend.activate(pre, activation), expected, dtype, 2)
    activate, backward = backend.differentiate(pre, activation)
    assert_near(activate(), expected, dtype, 2)
    assert_near(backward(grad), expected_pre, dtype, 2)


@examples(60)
@given(cases.seeds, cases.dtypes, routes, cases.widths, cases.activations, cases.layouts, st.booleans())
def test_gradients_of_the_weighted_activation(backend, device, seed, dtype, route, width, activation, strides, wanted):
    source = Source(seed, dtype, device)
    permutation, slots = routed(backend, source, route)
    pre = source.normal(len(slots), width * (1 + activation.gated), layout=strides)
    grad, weights = source.normal(len(slots), width, layout=strides), source.weights(*route[:2])
    leaves = exact(pre).requires_grad_(), exact(weights).requires_grad_()
    expected = cases.activated(leaves[0], activation) * leaves[1].flatten()[slots, None]
    expected_pre, expected_weights = torch.autograd.grad(expected, leaves, exact(grad))

    weights = weights.masked_fill(permutation.row_of_slot >= len(slots), math.nan)
    cases.soil_allocator(device, weights.nbytes)
    results = backend.weighted_activate_backward(grad, pre, activation, permutation, weights, wanted)
    assert_near(results[0], expected_pre, dtype, 3, floor=1)
    assert results[1].dtype == torch.float32
    assert_near(results[1].to(dtype), expected_weights, dtype, 3, floor=width**0.5)
    if wanted:
        assert_near(results[2], expected, dtype, 3)
    else:
        assert results[2] is None


@pytest.mark.parametrize("function", ELEMENTWISE)
def test_activation_is_accurate_far_from_zero_and_keeps_nan(backend, device, function):
    sizes = torch.cat([torch.linspace(0, 100, 2001), torch.logspace(-20, 9, 59), torch.tensor([math.nan])])
    pre = torch.stack([sizes, -sizes]).to(device)
    leaf = exact(pre)[:, :-1].requires_grad_()
    expected = cases.FUNCTIONS[function](leaf)
    value = backend.activate(pre, Activation(function))
    slope = backend.differentiate(pre, Activation(function))[1](torch.ones_like(pre))

    assert value[:, -1].isnan().all()
    torch.testing.assert_close(exact(value)[:, :-1], expected, rtol=2e-6, atol=2e-6)
    torch.testing.assert_close(exact(slope)[:, :-1], torch.autograd.grad(expected.sum(), leaf)[0], rtol=5e-6, atol=5e-6)
