"""The grouped matmul and its gradients."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels import cases
from tests.kernels.cases import Source, assert_near, exact, examples


@examples(120)
@given(
    cases.dtypes,
    cases.group_sizes,
    st.tuples(cases.widths, cases.widths),
    st.tuples(cases.layouts, cases.layouts),
    st.booleans(),
    st.sampled_from(["plain", "biased", "backward"]),
)
# More rows, columns and depth than one block of the cpu kernels holds.
@example(torch.bfloat16, [800, 0, 3], (70, 1101), ("plain", "plain"), True, "biased")
@example(torch.bfloat16, [40, 5], (2100, 1100), ("plain", "plain"), False, "backward")
@example(torch.float32, [35], (1100, 600), ("padded", "plain"), True, "biased")
@example(torch.float16, [790], (600, 140), ("plain", "transposed"), False, "backward")
def test_each_group_is_multiplied_by_its_own_weight(backend, device, dtype, sizes, shape, strides, listed, kind):
    source, backward = Source(sum(sizes), dtype, device), kind == "backward"
    rows = source.normal(sum(sizes), shape[0 if backward else 1], layout=strides[0])
    weight = source.stack(len(sizes), *shape, listed=listed, layout=strides[1], scale=rows.shape[1] ** -0.5)
    bias = source.stack(len(sizes), shape[0], listed=listed, layout=strides[1]) if kind == "biased" else None

    expected = [
        part @ (matrix if backward else matrix.T) + (0 if bias is None else exact(bias[group]))
        for group, (part, matrix) in enumerate(zip(exact(rows).split(sizes), exact(weight), strict=True))
    ]
    actual = backend.grouped_matmul(rows, backend.groups(sizes, device), weight, bias, backward=backward)
    assert_near(actual, torch.cat(expected), dtype, floor=1)


@examples(60)
@given(cases.dtypes, cases.group_sizes, cases.widths, cases.widths, cases.layouts)
@example(torch.bfloat16, [2101, 0, 33], 70, 150, "plain")
@example(torch.bfloat16, [9], 801, 1100, "padded")
@example(torch.float32, [1, 1100], 33, 300, "plain")
def test_weight_and_bias_gradients(backend, device, dtype, sizes, outputs, inputs, strides):
    source = Source(sum(sizes), dtype, device)
    grad, rows = source.normal(sum(sizes), outputs, layout=strides), source.normal(sum(sizes), inputs, layout=strides)
    pairs = zip(exact(grad).split(sizes), exact(rows).split(sizes), strict=True)
    expected, groups = torch.stack([left.T @ right for left, right in pairs]), backend.groups(sizes, device)
    assert_near(backend.grouped_weight_grad(grad, rows, groups), expected, dtype, floor=1)
    sums = torch.stack([part.sum(dim=0) for part in exact(grad).split(sizes)])
    assert_near(backend.grouped_weight_grad(grad, grad.new_ones(len(grad), 1), groups).squeeze(2), sums, dtype, floor=1)


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
@pytest.mark.parametrize("inputs", [1056, 1050], ids=["aligned", "unaligned"])
def test_cpu_gradient_larger_than_the_caches_equals_that_of_each_group_alone(cpu, dtype, inputs):
    source, sizes = Source(0, dtype, "cpu"), [2, 0, 3, 1] * (8 // dtype.itemsize)
    grad, rows = source.normal(sum(sizes), 512), source.normal(sum(sizes), inputs)
    whole = cpu.grouped_weight_grad(grad, rows, cpu.groups(sizes, grad.device))
    assert whole.nbytes > 16 << 20
    for matrix, left, right in zip(whole, grad.split(sizes), rows.split(sizes), strict=True):
        assert torch.equal(matrix, cpu.grouped_weight_grad(left, right, cpu.groups([len(left)], left.device))[0])


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [[5, 0, 9, 0], [0, 0]], ids=str)
def test_empty_group_gets_an_exactly_zero_gradient(backend, device, dtype, sizes):
    source = Source(0, dtype, device)
    grad, rows = source.normal(sum(sizes), 33), source.normal(sum(sizes), 70)
    cases.soil_allocator(device, len(sizes) * 33 * 70 * dtype.itemsize)
    result = backend.grouped_weight_grad(grad, rows, backend.groups(sizes, device))
    assert [bool(matrix.any()) for matrix in result] == [size > 0 for size in sizes]
    assert result.isfinite().all()


@pytest.mark.parametrize("count", [2, 40])
def test_weights_changed_in_place_are_read_again(backend, device, count):
    source = Source(0, torch.bfloat16, device)
    rows, weight = source.normal(count, 64), source.stack(1, 48, 64, listed=True)
    groups = backend.groups([count], device)
    before = backend.grouped_matmul(rows, groups, weight)
    weight[0].data.mul_(2)
    assert torch.equal(backend.grouped_matmul(rows, groups, weight), 2 * before)
