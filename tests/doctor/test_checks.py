"""The doctor passes a back end that works, and notices a kernel that is broken."""

import pytest
import torch

from ds_moe_npu.cli.doctor import Result, checks
from ds_moe_npu.cli.doctor.checks import kernels, layer
from ds_moe_npu.kernels import choose
from ds_moe_npu.kernels.indices import Permutation
from ds_moe_npu.kernels.portable import TorchBackend
from tests.cuda.interpreter import cuda_backend, needs_triton

EXPERTS = "experts, counts on the device"


def failures(backend, device, module=kernels, dtype=torch.bfloat16):
    site, failed = checks.Site(device, backend, TorchBackend(), 1, 0), set()
    torch.manual_seed(0)
    for each in module.checks(site, dtype):
        if checks._judge(site, each, Result(each.name, str(dtype), checks.TOLERANCES[dtype])).failure:
            failed.add(each.name)
    return failed


def spoil(monkeypatch, backend, kernel):
    """Make the first result of one kernel a fifth too large."""
    right = getattr(backend, kernel)

    def wrong(*arguments, **options):
        result = right(*arguments, **options)
        return (result[0] * 1.2, *result[1:]) if isinstance(result, tuple) else result * 1.2

    monkeypatch.setattr(backend, kernel, wrong)


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    monkeypatch.setattr(checks, "_milliseconds", lambda *_: 1.0)


@pytest.fixture
def cuda():
    with cuda_backend() as backend:
        yield backend


@pytest.mark.parametrize("module", [kernels, layer], ids=["kernels", "layer"])
@pytest.mark.parametrize("dtype", checks.TOLERANCES, ids=str)
def test_this_devices_back_end_passes(device, module, dtype):
    assert not failures(choose(device.type)[0], device, module, dtype)


@needs_triton
@pytest.mark.parametrize("dtype", checks.TOLERANCES, ids=str)
def test_cuda_back_end_passes(cuda, device, dtype):
    assert not failures(cuda, device, kernels, dtype) | failures(cuda, device, layer, dtype)


@needs_triton
@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("unpermute_backward", {"unpermute gradient"}),
        ("activate", {"swiglu", "clamped swiglu", EXPERTS}),
        ("weighted_activate_backward", {"weighted swiglu gradient", "weighted clamped swiglu gradient", EXPERTS}),
        ("grouped_weight_grad", {"matmul weight gradient", "matmul bias gradient", EXPERTS}),
    ],
)
def test_broken_kernel_fails_its_checks_and_no_others(cuda, device, monkeypatch, kernel, expected):
    spoil(monkeypatch, cuda, kernel)
    assert failures(cuda, device) == expected


@needs_triton
def test_broken_kernel_fails_the_layer(cuda, device, monkeypatch):
    spoil(monkeypatch, cuda, "unpermute")
    assert failures(cuda, device, layer) == {"layer on one rank"}


@needs_triton
def test_unpermute_that_reads_a_dropped_slots_row_is_noticed(cuda, device, monkeypatch):
    right = cuda.unpermute

    def wrong(rows, permutation, weights=None):
        if permutation.rows == permutation.row_of_slot.numel():  # only with the counts on the device
            permutation = Permutation(permutation.rows, permutation.row_of_slot % permutation.rows)
        return right(rows, permutation, weights)

    monkeypatch.setattr(cuda, "unpermute", wrong)
    assert failures(cuda, device) == {EXPERTS}


def test_references_are_computed_on_the_cpu_in_fp32(device, monkeypatch):
    """Or the `torch` back end on an accelerator would be compared with itself."""
    site, seen, multiply = checks.Site(device, choose(device.type)[0], TorchBackend(), 1, 0), set(), torch.mm

    def watched(left, right, **options):
        seen.add((left.device.type, left.dtype))
        return multiply(left, right, **options)

    monkeypatch.setattr(torch, "mm", watched)
    for module in (kernels, layer):
        for each in module.checks(site, torch.bfloat16):
            each.reference()
        assert seen == {("cpu", torch.float32)}
        seen.clear()
