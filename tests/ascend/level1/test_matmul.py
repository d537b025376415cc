"""The grouped matmul and SwiGLU at each of the operators' limits."""

from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from ds_moe_npu import ops
from ds_moe_npu.kernels.ascend import matmul
from ds_moe_npu.kernels.indices import Groups
from ds_moe_npu.kernels.mlp import Activation
from ds_moe_npu.utils.log import warn_once
from tests.ascend.models import CALLS
from tests.ascend.models.registry import FLOATS
from tests.support.layers import assert_same

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def strided(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def flipped(tensor):
    return tensor.mT.contiguous().mT


FORMS = {
    "stacked": lambda weight: weight,
    "listed": list,
    "stacked, transposed": flipped,
    "listed, transposed": lambda weight: list(flipped(weight)),
    "listed, mixed": lambda weight: [flipped(weight[0]), *weight[1:]],
    "stacked, strided": strided,
}


def check(sizes, dtype, form="listed", widths=(5, 3), arrange=lambda rows: rows):
    """Output and all three gradients, against one linear layer per group in float64."""
    torch.manual_seed(0)
    (width, out), count = widths, len(sizes)
    values = [torch.randn(shape).to(dtype) for shape in [(sum(sizes), width), (count, out, width), (count, out)]]
    grad = torch.randn(sum(sizes), out).to(dtype)

    rows, weight, bias = ours = [value.clone().requires_grad_() for value in values]
    output = ops.grouped_matmul(arrange(rows), sizes, FORMS[form](weight), bias)
    actual = [output, *torch.autograd.grad(output, ours, arrange(grad))]
    rows, weight, bias = exact = [value.double().requires_grad_() for value in values]
    output = torch.cat([F.linear(*operands) for operands in zip(rows.split(sizes), weight, bias, strict=True)])
    expected = [value.detach().to(dtype) for value in (output, *torch.autograd.grad(output, exact, grad.double()))]
    assert_same(dict(enumerate(actual)), dict(enumerate(expected)), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_weight_with_bias_and_an_idle_group(chip, form, dtype):
    check([4, 0, 1, 7], dtype, form)
    assert CALLS == {"npu_grouped_matmul": 4}


@pytest.mark.parametrize("sizes", [[0, 0, 0], [0], [5], [0, 1], [0, 6, 0]], ids=str)
def test_no_rows_one_row_and_one_group(sizes):
    check(sizes, torch.bfloat16)


@pytest.mark.parametrize("widths", [(1, 3), (3, 1), (1, 1)], ids=str)
@pytest.mark.parametrize("sizes", [[0, 1], [2, 3]], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_sizes_of_one_do_not_pass_for_a_transposition(sizes, widths, form):
    check(sizes, torch.float16, form, widths, flipped)


@pytest.mark.parametrize("arrange", [flipped, strided])
def test_rows_and_gradients_need_not_be_contiguous(arrange):
    check([2, 3], torch.bfloat16, arrange=arrange)


@pytest.mark.parametrize(
    ("count", "form", "calls"), [(128, "listed", 4), (129, "listed", 6), (1024, "stacked", 4), (1025, "stacked", 8)]
)
def test_many_groups_take_as_few_calls_as_the_limits_allow(count, form, calls):
    check([group % 3 for group in range(count)], torch.bfloat16, form)
    assert CALLS["npu_grouped_matmul"] == calls


@pytest.mark.parametrize("first", [0, 1])
def test_a_call_whose_groups_are_all_but_idle(first):
    check([0, first] + [0] * 1021 + [2, 3], torch.bfloat16)


def test_very_wide_experts_run_one_by_one_with_a_warning():
    warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="at most 65535"):
        check([2, 1], torch.float32, widths=(2, 65536))
    assert not CALLS


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("form", ["stacked", "listed", "stacked, transposed", "listed, transposed"])
def test_weights_are_read_in_place(backend, form, backward):
    weight = FORMS[form](torch.ones(2, 4, 6, dtype=torch.bfloat16))
    rows = torch.ones(3, 4 if backward else 6, dtype=torch.bfloat16)
    with mock.patch.object(matmul, "_call", wraps=matmul._call) as call:
        backend.grouped_matmul(rows, Groups((1, 2), torch.tensor([1, 2])), weight, backward=backward)
    passed = call.call_args.args[1]
    assert [matrix.data_ptr() for matrix in passed] == [matrix.data_ptr() for matrix in weight][: len(passed)]


def test_weight_gradient_is_the_operators_own_output(backend):
    results, call = [], matmul._call
    with mock.patch.object(matmul, "_call", lambda *args: results.append(call(*args)) or results[-1]):
        grad = backend.grouped_weight_grad(torch.ones(3, 4), torch.ones(3, 6), Groups((1, 2), torch.tensor([1, 2])))
    assert grad is results[0]
    assert grad.shape == (2, 4, 6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("rows", "gate_last", "fused"), [(5, False, True), (0, False, False), (5, True, False)])
def test_swiglu_runs_only_where_the_gate_is_first_and_there_are_rows(backend, dtype, rows, gate_last, fused):
    torch.manual_seed(0)
    pre, grad = flipped(torch.randn(rows, 6).to(dtype)), flipped(torch.randn(rows, 3).to(dtype))
    exact = pre.double().requires_grad_()
    gate, up = exact.chunk(2, dim=1)[:: -1 if gate_last else 1]
    output = F.silu(gate) * up
    expected = [output.detach().to(dtype), torch.autograd.grad(output, exact, grad.double())[0].to(dtype)]

    activation = Activation("silu", gated=True, gate_last=gate_last)
    actual = [backend.activate(pre, activation), backend.differentiate(pre, activation)[1](grad)]
    assert_same(dict(enumerate(actual)), dict(enumerate(expected)), 2 * TOLERANCE[dtype])
    assert dict(CALLS) == ({"npu_swiglu": 1, "npu_swiglu_backward": 1} if fused else {})
