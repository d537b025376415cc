"""Packing weights into 8 and 4 bits, and each back end's unpacking, against a reading of the bytes in float64."""

import math

import pytest
import torch

from ds_moe_npu.kernels.packed import Packed

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def packed_from(matrices, bits):
    packed = Packed.empty(matrices, bits, matrices.device)
    for expert, matrix in enumerate(matrices):
        packed.store(expert, matrix)
    return packed


def read(packed):
    """The matrices [G, out, in], by the layout that the manual gives."""
    codes, scales = packed.codes.cpu().view(torch.int8).long(), packed.scales.cpu().double()
    if packed.bits == 4:
        halves = torch.stack([codes % 16, codes % 256 // 16], 3).flatten(2)[:, :, : scales.shape[2]]
        codes = torch.where(halves < 8, halves, halves - 16)
    return (codes * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)).mT


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 48, 64), (1, 7, 12), (2, 1, 5), (2, 1030, 2)])
def test_unpacking_rounds_each_product_once(backend, device, shape, dtype, bits):
    packed = packed_from(normal(*shape).to(device, dtype), bits)
    unpacked = backend.unpack(packed, dtype).cpu()
    # Triton's interpreter cuts off what a GPU rounds.
    tolerance = torch.finfo(dtype).eps if backend.name == "cuda" and device.type == "cpu" else 0
    torch.testing.assert_close(unpacked, read(packed).to(dtype), rtol=tolerance, atol=0)


def test_only_experts_with_tokens_need_be_unpacked(backend, device):
    packed = packed_from(normal(3, 8, 32).to(device), 4)
    assert backend.unpack(packed, torch.float32, [2, 0, 1])[::2].cpu().equal(read(packed)[::2].float())


@pytest.mark.parametrize(("bits", "most_error", "bits_each"), [(8, 0.008, 8.07), (4, 0.085, 4.5)])
def test_error_and_size(bits, most_error, bits_each):
    matrices = normal(2, 64, 256).bfloat16()
    packed = packed_from(matrices, bits)
    assert (read(packed) - matrices).norm() < most_error * matrices.double().norm()
    assert 8 * (packed.codes.nbytes + packed.scales.nbytes) <= bits_each * matrices.numel()


@pytest.mark.parametrize("extreme", [-8, -7, 7])
def test_weights_that_were_int4_are_kept(extreme):
    codes = normal(2, 6, 2, 32).mul(2).round().clamp(-6, 6)
    codes[..., 5] = extreme
    matrices = (codes * normal(2, 6, 2, 1).abs().bfloat16()).flatten(2)
    assert read(packed_from(matrices, 4)).equal(matrices.double())


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_stay_and_what_is_not_finite_shows(bits):
    matrices = normal(1, 4, 32)
    matrices[0, 0], matrices[0, 1, 3], matrices[0, 2, 3] = 0, math.nan, math.inf
    zeros, with_nan, with_infinity, plain = read(packed_from(matrices, bits))[0]
    assert not zeros.any()
    assert [bool(row.isfinite().all()) for row in (with_nan, with_infinity, plain)] == [False, False, True]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 256, 64), (3, 7, 12), (3, 1, 5), (3, 1157, 72)])
def test_the_cpu_multiplies_by_packed_weights(cpu, shape, dtype, bits):
    packed, counts, experts = packed_from(normal(*shape).to(dtype), bits), [2, 0, 3], [0, 0, 2, 2, 2]
    rows, bias = normal(shape[2], 5).T.to(dtype), normal(*shape[:2]).to(dtype)
    expected, groups = (read(packed)[experts] * rows.double()[:, None]).sum(2), cpu.groups(counts, rows.device)
    tolerance = {"rtol": torch.finfo(dtype).eps, "atol": 1e-4}
    torch.testing.assert_close(cpu.grouped_matmul(rows, groups, packed).double(), expected, **tolerance)
    with_bias = cpu.grouped_matmul(rows, groups, packed, bias)
    torch.testing.assert_close(with_bias.double(), expected + bias[experts], **tolerance)
    assert cpu.grouped_matmul(rows[:0], cpu.groups([0] * 3, rows.device), packed).shape == (0, shape[1])


def test_the_cpu_kernel_refuses_tensors_that_do_not_fit(cpu):
    codes, scales = packed_from(normal(2, 8, 32), 4)
    for arguments in [(codes[:, :, :3], scales), (codes, scales[:1]), (codes[:, :3], scales.repeat(1, 2, 1))]:
        with pytest.raises(ValueError, match=r"codes|scales"):
            cpu.unpack(Packed(*arguments), torch.float32)
    groups = cpu.groups([1, 1], codes.device)
    for name, rows, bias in [
        ("rows", normal(2, 31), None),
        ("rows", normal(3, 32), None),
        ("bias", normal(2, 32), normal(2, 7)),
    ]:
        with pytest.raises(ValueError, match=name):
            cpu.grouped_matmul(rows, groups, Packed(codes, scales), bias)
