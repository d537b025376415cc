"""Sorting, gathering and summing rows, and the activation."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_moe_npu.kernels.values import ELEMENTWISE, Activation
from tests.kernels import cases
from tests.kernels.cases import Source, assert_near, exact, examples

routes = st.tuples(cases.token_counts, st.integers(1, 4), st.integers(1, 6), st.booleans())


def routed(backend, source, route):
    """A layout, and the slot that each row should have."""
    ids, sizes = source.ids(*route)
    _, layout = backend.permute(source.normal(len(ids), 1), cases.as_keys(ids, sizes), sizes)
    return layout, [slot for slots in cases.slots_by_group(ids, route[2]) for slot in slots]


@examples(40)
@given(cases.seeds, routes, st.sampled_from([torch.int32, torch.int64]), st.booleans())
def test_sort_is_stable_and_inverted_by_row_of_slot(backend, device, seed, route, dtype, strided):
    ids, sizes = Source(seed, dtype, device).ids(*route)
    keys, tokens = cases.as_keys(ids, sizes).to(dtype), torch.arange(len(ids), device=device).float()[:, None]
    permuted, layout = backend.permute(tokens, keys.T.contiguous().T if strided else keys, sizes)

    slots = [slot for slots in cases.slots_by_group(ids, len(sizes)) for slot in slots]
    assert layout.slot_of_row.tolist() == slots
    rows = layout.row_of_slot.flatten().tolist()
    assert [rows[slot] for slot in slots] == list(range(len(slots)))
    assert sorted(rows) == list(range(ids.numel()))
    assert layout.row_of_slot.shape == ids.shape
    assert layout.row_of_slot.dtype == layout.slot_of_row.dtype == torch.int32
    assert permuted.flatten().tolist() == [slot // ids.shape[1] for slot in slots]
    assert layout._replace(inverse=None).slot_of_row.tolist() == slots


@examples(30)
@given(cases.seeds, cases.dtypes, routes, cases.widths, cases.layouts)
def test_gather_copies_each_rows_token(backend, device, seed, dtype, route, width, strides):
    source = Source(seed, dtype, device)
    layout, slots = routed(backend, source, route)
    tokens = source.normal(route[0], width, layout=strides)
    assert torch.equal(backend.gather_rows(tokens, layout), tokens[[slot // route[1] for slot in slots]])


@examples(40)
@given(cases.seeds, cases.dtypes, routes, cases.widths | st.just(1100), cases.layouts, st.booleans())
def test_sum_ignores_dropped_slots(backend, device, seed, dtype, route, width, strides, weighted):
    source = Source(seed, dtype, device)
    layout, slots = routed(backend, source, route)
    rows = source.normal(len(slots), width, layout=strides)
    weights = source.weights(*route[:2]).masked_fill(layout.row_of_slot >= len(slots), math.nan)

    expected = torch.zeros(route[0], width, dtype=torch.float64)
    for row, slot in zip(exact(rows), slots, strict=True):
        expected[slot // route[1]] += row * (float(weights.flatten()[slot]) if weighted else 1)
    assert_near(backend.sum_rows(rows, layout, weights if weighted else None), expected, dtype)


@examples(30)
@given(cases.seeds, cases.dtypes, routes, cases.widths, cases.layouts)
def test_gradients_of_the_weighted_sum(backend, device, seed, dtype, route, width, strides):
    source = Source(seed, dtype, device)
    layout, slots = routed(backend, source, route)
    rows, grad = source.normal(len(slots), width, layout=strides), source.normal(route[0], width, layout=strides)
    weights = source.weights(*route[:2])
    cases.soil_allocator(device, weights.nbytes)
    grad_rows, grad_weights = backend.sum_rows_backward(grad, rows, layout, weights)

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
    _, layout = cpu.permute(rows, torch.zeros(1, 1, dtype=torch.long), [1])
    for weight in (1.0, 0.5, 1.5, 0.3, 1.0004):
        actual = cpu.sum_rows(rows, layout, torch.tensor([[weight]]))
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
    assert_near(backend.activate_backward(grad, pre, activation), expected_pre, dtype, 2)


@pytest.mark.parametrize("function", ELEMENTWISE)
def test_activation_is_accurate_far_from_zero_and_keeps_nan(backend, device, function):
    sizes = torch.cat([torch.linspace(0, 100, 2001), torch.logspace(-20, 9, 59), torch.tensor([math.nan])])
    pre = torch.stack([sizes, -sizes]).to(device)
    leaf = exact(pre)[:, :-1].requires_grad_()
    expected = cases.FUNCTIONS[function](leaf)
    value = backend.activate(pre, Activation(function))
    slope = backend.activate_backward(torch.ones_like(pre), pre, Activation(function))

    assert value[:, -1].isnan().all()
    torch.testing.assert_close(exact(value)[:, :-1], expected, rtol=2e-6, atol=2e-6)
    torch.testing.assert_close(exact(slope)[:, :-1], torch.autograd.grad(expected.sum(), leaf)[0], rtol=5e-6, atol=5e-6)
