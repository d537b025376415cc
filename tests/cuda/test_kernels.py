"""What the tests in `tests/kernels` leave out: several tiles, torch's matmul, and counts that stay on the device."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from ds_moe_npu import kernels
from ds_moe_npu.kernels.mlp import ELEMENTWISE, Activation, ClampedSwiGLU
from tests.cuda.interpreter import INTERPRETED, needs_triton
from tests.kernels.cases import DTYPES, Form, Source, assert_near, exact, forward
from tests.kernels.test_mlp import BIASED, Batch
from tests.kernels.test_permute import routed
from tests.kernels.test_tools import halved

pytestmark = needs_triton


@pytest.fixture
def torch_matmuls(monkeypatch):
    """A mock of torch's grouped matmul, which leaves NaN wherever a GPU's kernel may write nothing."""
    operator = torch._grouped_mm

    def soiling(left, right, ends):
        output = operator(left, right, ends)
        if output.dim() == 3:
            output[ends.diff(prepend=ends[:1] * 0) == 0] = math.nan
        else:
            output[int(ends[-1]) :] = math.nan
        return output

    monkeypatch.setattr(torch, "_grouped_mm", mock.Mock(wraps=soiling))
    return torch._grouped_mm


@pytest.fixture
def _fresh_memory_is_nan(monkeypatch):
    def soiling(allocate):
        def soiled(*arguments, **options):
            tensor = allocate(*arguments, **options)
            return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

        return soiled

    monkeypatch.setattr(torch, "empty_like", soiling(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", soiling(torch.Tensor.new_empty))


@pytest.mark.usefixtures("_fresh_memory_is_nan", "torch_matmuls")
@pytest.mark.parametrize(
    ("form", "count"),
    [
        (replace(BIASED, ranks=(8,)), 30),
        (Form(activation=Activation(torch.sin, gated=True)), 30),
        (Form(experts=1), 1),
        (BIASED, 0),
        # More than one tile of every kernel, in each direction.
        (replace(BIASED, hidden=1032, width=8, experts=1, split=False), 5),
        (Form(hidden=8, width=1032, experts=1), 5),
        (replace(BIASED, hidden=16, width=8, experts=3), 300),
    ],
    ids=["LoRA", "no kernel", "one token", "no tokens", "wide tokens", "wide experts", "many rows"],
)
def test_rows_past_the_last_group_reach_no_result(either_matmul, device, form, count):
    backend, dtype, source = either_matmul, torch.bfloat16, Source(1, torch.bfloat16, device)
    mlp, batch = form.build(source), Batch.draw(source, form, count)
    assert backend.counts_on_device(mlp, batch.ids.shape)
    chunk = batch.chunk._replace(tokens_per_expert=torch.tensor(batch.sizes, dtype=torch.int32, device=device))
    output, saved = forward(backend, chunk, mlp, keep=True)
    assert len(saved.pre) == batch.ids.numel()
    assert torch.equal(saved.row_of_slot >= len(saved.pre), batch.ids < 0)

    backward = backend.mlp_backward([saved], mlp, [True] * len(mlp.stacks()))
    (grad_tokens, grad_weights), grads = backward.input_grads(batch.grad), backward.weight_grads()
    expected_output, _, *expected = batch.expected(mlp)
    results = [output, grad_tokens, grad_weights.to(dtype), *grads]
    for actual, wanted in zip(results, [expected_output, *expected], strict=True):
        assert_near(actual, wanted, dtype, 4, floor=1)
    assert not grad_weights[batch.ids < 0].any()
    for grad in grads:
        assert [bool(matrix.any()) for matrix in grad] == [size > 0 for size in batch.sizes]


@pytest.mark.parametrize(
    ("dtype", "outputs", "layout", "calls"),
    [
        (torch.bfloat16, 24, "plain", 3),
        (torch.bfloat16, 24, "transposed", 3),
        (torch.bfloat16, 24, "padded", 1),  # the weight gradient does not read the weights
        (torch.bfloat16, 20, "plain", 0),
        (torch.bfloat16, 1, "plain", 0),
        (torch.float16, 24, "plain", 0),
        (torch.float32, 24, "plain", 0),
    ],
)
def test_torch_multiplies_only_aligned_bf16(cuda, torch_matmuls, device, dtype, outputs, layout, calls):
    from ds_moe_npu.kernels.cuda.matmul import torch_has_kernel

    source, sizes = Source(0, dtype, device), [3, 0, 70]
    rows, grad, groups = source.normal(73, 72), source.normal(73, outputs), cuda.groups(sizes, device)
    weight = source.normal(3, outputs, 72, layout=layout)
    of_row = torch.arange(3).repeat_interleave(torch.tensor(sizes))
    expected = torch.einsum("ni,noi->no", exact(rows), exact(weight)[of_row])
    assert_near(cuda.grouped_matmul(rows, groups, weight), expected, dtype)
    expected = torch.einsum("no,noi->ni", exact(grad), exact(weight)[of_row])
    assert_near(cuda.grouped_matmul(grad, groups, weight, backward=True), expected, dtype)
    expected = torch.stack([exact(grad)[of_row == group].T @ exact(rows)[of_row == group] for group in range(3)])
    assert_near(cuda.grouped_weight_grad(grad, rows, groups), expected, dtype)
    assert torch_matmuls.call_count == calls * torch_has_kernel(device)


def test_triton_multiplies_for_more_groups_than_torch_takes(cuda, torch_matmuls, device):
    source = Source(0, torch.bfloat16, device)
    rows, weight = source.normal(3, 8), source.normal(1024, 8, 8)
    output = cuda.grouped_matmul(rows, cuda.groups([0] * 1023 + [3], device), weight)
    assert_near(output, exact(rows) @ exact(weight[-1]).T, torch.bfloat16)
    assert not torch_matmuls.called


ACTIVATIONS = [
    *(Activation(name, *gate) for name in ELEMENTWISE for gate in [(False,), (True,), (True, True)]),
    Activation(ClampedSwiGLU(1.5, 1.702, 1.0, interleaved=True)),
    Activation(ClampedSwiGLU(1.5)),
    Activation(ClampedSwiGLU(math.inf, 0.5, 2.0)),
]


@pytest.mark.parametrize(
    ("activation", "dtype", "width"),
    [*((each, torch.float32, 7) for each in ACTIVATIONS), *((ACTIVATIONS[-3], dtype, 1030) for dtype in DTYPES)],
    ids=str,
)
def test_every_activation_has_kernels_that_agree_with_autograd(cuda, device, activation, dtype, width):
    source = Source(0, dtype, device)
    permutation, slots = routed(cuda, source, (4, 2, 3, True))
    halves = 1 + (activation.gated or callable(activation.function))
    pre, grad = source.normal(len(slots), halves * width, scale=2), source.normal(len(slots), width)
    pre[0], pre[1], weights = 1.5, -1.5, source.weights(4, 2)  # a value at the limit still has a gradient
    leaves = exact(pre).requires_grad_(), exact(weights).requires_grad_()
    hidden = activation(leaves[0])
    weighted = hidden * leaves[1].flatten()[slots, None]

    assert cuda.has_kernel(activation)
    assert_near(cuda.activate(pre, activation), hidden, dtype)
    (expected,) = torch.autograd.grad(hidden, leaves[0], exact(grad), retain_graph=True)
    assert_near(cuda.differentiate(pre, activation)[1](grad), expected, dtype)
    results = cuda.weighted_activate_backward(grad, pre, activation, permutation, weights, True)
    for actual, expected in zip(results, [*torch.autograd.grad(weighted, leaves, exact(grad)), weighted], strict=True):
        assert_near(actual, expected, actual.dtype)
    assert cuda.activate(pre * math.nan, activation).isnan().all()


@pytest.mark.parametrize("wrap", [AsyncCollectiveTensor, lambda x: torch._neg_view(-x)], ids=["collective", "negated"])
def test_kernels_read_the_values_of_a_deferred_tensor(either_matmul, device, wrap):
    backend, source = either_matmul, Source(0, torch.bfloat16, device)
    rows, weight, groups = source.normal(3, 8), source.normal(2, 8, 8), backend.groups([1, 2], device)
    expected = backend.grouped_matmul(rows, groups, weight)
    assert torch.equal(backend.grouped_matmul(wrap(rows), groups, wrap(weight)), expected)
    assert torch.equal(backend.grouped_matmul(rows, groups, list(map(wrap, weight))), expected)
    assert torch.equal(backend.activate(wrap(rows), Activation("relu")), rows.relu())


def test_tensor_that_stores_other_numbers_is_refused(cuda, device):
    with pytest.raises(ValueError, match=r"Halved has no data of its own.*dequantize"):
        cuda.activate(halved(torch.ones(2, 2, device=device)), Activation("relu"))


@pytest.mark.parametrize(
    ("version", "capability", "reason"),
    [("3.2.0", (9, 0), "Triton 3.3 or later"), ("3.10.0", (7, 5), "compute capability 8")],
)
def test_machine_that_cannot_run_the_kernels_is_refused(monkeypatch, version, capability, reason):
    monkeypatch.setattr("triton.__version__", version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert reason in kernels._load.__wrapped__("cuda")


@pytest.mark.skipif(not INTERPRETED, reason="needs a machine without a GPU")
def test_machine_without_a_gpu_is_refused():
    with pytest.raises(RuntimeError, match="cannot be used: it needs an NVIDIA GPU"):
        kernels.choose("cuda", "cuda")


def test_only_hosts_apart_get_a_pipeline(cuda):
    assert cuda.chunk_policy(2, one_host=True) == cuda.chunk_policy(8, one_host=True) == (1, False)
    assert cuda.chunk_policy(16, one_host=False) == (2, False)
