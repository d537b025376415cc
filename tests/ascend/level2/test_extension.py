"""The real extension, built against the wheel and run through its allocator, streams and task queue.

Ordinary arithmetic on this device computes nothing, so values are made and checked on the CPU.
"""

import ctypes
import subprocess

import pytest
import torch
import torch_npu
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder.npu.builder import NPUOpBuilder
from torch.testing import assert_close

import ds_moe_npu
from ds_moe_npu import cli, kernels
from ds_moe_npu.kernels.ascend import TorchNpuPermute
from ds_moe_npu.kernels.autograd import Permute, Unpermute
from ds_moe_npu.op_builder.ascend import AscendBuilder

CANN = ctypes.CDLL("libopapi.so")
CANN.standin_last_stream.restype = ctypes.c_void_p
CANN.standin_take_records.restype = ctypes.c_char_p
ENTRY_POINTS = [f"aclnnMoeToken{name}" for name in ("Permute", "Unpermute", "UnpermuteGrad", "PermuteGrad")]
KEYS = torch.tensor([[2, 0], [1, 2], [0, 1]])
ROW_OF_SLOT = torch.tensor([[4, 0], [2, 5], [1, 3]], dtype=torch.int32)


@pytest.fixture(scope="module")
def backend():
    found, reason = kernels.choose("npu")
    assert (found.name, reason) == ("ascend", "")
    return found


@pytest.fixture(scope="module")
def extension(backend):
    assert backend.operators.__name__ == AscendBuilder().library_name()
    return backend.operators


def launches():
    """Of each entry point, since the last call."""
    torch.npu.synchronize()
    records = CANN.standin_take_records().decode().split()
    return [records.count(name) for name in ENTRY_POINTS]


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).npu()


def test_deepspeed_chooses_the_npu_and_the_first_import_builds_for_it():
    assert get_accelerator().device_name() == "npu"
    assert ds_moe_npu.NPUMoE
    assert isinstance(AscendBuilder(), NPUOpBuilder)
    assert AscendBuilder().cached_library().is_file()


def test_build_command_names_the_library(capsys):
    assert cli.main(["build"]) == 0
    assert str(AscendBuilder().cached_library()) in capsys.readouterr().out


def test_library_is_bound_to_neither_the_operators_nor_the_host_cpu(extension):
    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", AscendBuilder().cached_library()], text=True)
    assert "RunOpApi" in undefined
    assert "aclnn" not in undefined
    assert not any(flag.startswith("-march") for flag in AscendBuilder().cxx_args())


def test_named_back_end_refuses_cpu_tensors_on_an_npu_machine():
    with pytest.raises(RuntimeError, match="the tensors are on 'cpu'"):
        kernels.backend_for(torch.ones(1), "ascend")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_permute_gives_the_documented_example(extension, dtype):
    rows, row_of_slot = extension.permute(torch.arange(3.0)[:, None].npu(), KEYS.to(dtype).npu(), 6)
    assert rows.cpu().flatten().tolist() == [0, 2, 1, 2, 0, 1]
    assert_close(row_of_slot.cpu(), ROW_OF_SLOT)


@pytest.mark.parametrize("kept", [6, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("through", ["extension", "torch_npu"])
def test_forward_and_backward_use_each_entry_point_once(backend, extension, monkeypatch, through, dtype, kept):
    monkeypatch.setattr(backend, "operators", extension if through == "extension" else TorchNpuPermute())
    torch.manual_seed(0)
    tokens, grad = torch.randint(-8, 8, (2, 3, 5)).to(dtype)
    weights = torch.randint(1, 5, (3, 2)) / 4  # exact in every dtype, as all the results are
    weights = weights if through == "extension" else weights.to(dtype)  # a cast would compute nothing here
    # Masking the weights of dropped slots takes arithmetic.
    monkeypatch.setattr(torch.Tensor, "masked_fill", lambda self, *_: self)

    launches()
    leaves = [tokens.npu().requires_grad_(), weights.npu().requires_grad_()]
    rows, permutation = Permute.apply(backend, leaves[0], ROW_OF_SLOT.npu(), [1] * kept)
    output = Unpermute.apply(backend, permutation, rows, leaves[1])
    grad_tokens, grad_weights = torch.autograd.grad(output, leaves, grad.npu())
    assert launches() == [1, 1, 1, 1]

    live = kept > ROW_OF_SLOT
    scale = (weights * live).sum(dim=1, keepdim=True)
    assert_close(output.cpu(), (tokens * scale).to(dtype))
    assert_close(grad_tokens.cpu(), (grad * scale).to(dtype))
    assert_close(grad_weights.cpu(), ((tokens.float() * grad).sum(dim=1, keepdim=True) * live).to(weights.dtype))
    assert CANN.standin_descriptors() == 0


def test_view_with_an_offset_is_read_in_place(extension):
    tokens = torch.arange(10.0).view(5, 2).npu()[2:]
    assert extension.permute(tokens, KEYS.npu(), 2)[0].cpu().tolist() == [[4, 5], [8, 9]]


def test_tensor_that_has_been_freed_is_refused(extension):
    tokens = ones(3, 4)
    tokens.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="tokens has no data of its own"):
        extension.permute(tokens, KEYS.npu(), 6)


def test_kernels_run_on_the_current_stream(extension):
    for stream in (torch_npu.npu.Stream(), torch.npu.default_stream()):
        with torch.npu.stream(stream):
            extension.permute(ones(3, 4), KEYS.npu(), 6)
        torch.npu.synchronize()
        assert CANN.standin_last_stream() == stream.npu_stream


def test_cann_error_is_readable_and_launches_nothing(extension):
    tokens, keys = ones(3, 4), KEYS.npu()
    launches()
    CANN.standin_refuse_next()
    with pytest.raises(RuntimeError, match="aclnnMoeTokenPermute refused its arguments with CANN error 161002: EZ1001"):
        extension.permute(tokens, keys, 6)
    assert launches() == [0, 0, 0, 0]
    assert CANN.standin_descriptors() == 0


BAD_CALLS = {
    "tokens is on cpu": lambda e, slots: e.permute(torch.ones(3, 4), slots, 6),
    "keys is on cpu": lambda e, slots: e.permute(ones(3, 4), KEYS, 6),
    "tokens is Char": lambda e, slots: e.permute(ones(3, 4, dtype=torch.int8), slots, 6),
    "keys is Float": lambda e, slots: e.permute(ones(3, 4), ones(3, 2), 6),
    "a matrix that is not empty": lambda e, slots: e.permute(ones(3, 0), slots, 6),
    r"keys has shape \[3, 2\], but it should be \[4, 2\]": lambda e, slots: e.permute(ones(4, 4), slots, 6),
    "There are 0 rows": lambda e, slots: e.permute(ones(3, 4), slots, 0),
    "There are -6 rows": lambda e, slots: e.permute(ones(3, 4), slots, -6),
    "There are 7 rows": lambda e, slots: e.permute_grad(ones(7, 4), slots),
    "512 per token": lambda e, slots: e.permute(ones(1, 4), ones(1, 513, dtype=torch.int32), 1),
    "row_of_slot is Long": lambda e, slots: e.unpermute(ones(6, 4), KEYS.npu(), ones(3, 2)),
    "weights has shape": lambda e, slots: e.unpermute(ones(6, 4), slots, ones(2, 3)),
    "grad has shape": lambda e, slots: e.unpermute_grad(ones(6, 4), ones(3, 5), slots, ones(3, 2)),
    "grad is Half": lambda e, slots: e.unpermute_grad(ones(6, 4), ones(3, 4, dtype=torch.half), slots, ones(3, 2)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_never_reach_cann(extension, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](extension, ROW_OF_SLOT.npu())
