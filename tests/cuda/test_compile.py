"""The kernels compile for GPUs, with the arguments that the back end gives them. That takes no GPU."""

import contextlib
import importlib
import pkgutil
import types
from unittest import mock

import pytest
import torch

from ds_moe_npu.kernels.mlp import ELEMENTWISE, Activation, ClampedSwiGLU
from ds_moe_npu.kernels.packed import Packed
from tests.cuda.interpreter import cuda_backend, needs_triton
from tests.kernels.cases import Source

pytestmark = needs_triton
GPT_OSS = Activation(ClampedSwiGLU(7.0, 1.702, 1.0, interleaved=True))


@contextlib.contextmanager
def compiling(capability):
    """The back end and a list. Each launch goes through `triton.compile`, and adds its kernel in place of running."""
    import triton
    from triton.backends.compiler import GPUTarget

    # Triton keeps compiled kernels by device, so this one gets a number that no real device has.
    driver = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    run, compiled = triton.JITFunction.run, []

    def compile_only(kernel, *arguments, warmup, **options):
        compiled.append(run(kernel, *arguments, warmup=True, **options))

    with (
        mock.patch.object(
            importlib.import_module("triton.runtime.jit"), "driver", types.SimpleNamespace(active=driver)
        ),
        cuda_backend(run=compile_only) as backend,
        mock.patch("ds_moe_npu.kernels.cuda.matmul.torch_has_kernel", return_value=True),
        mock.patch.object(torch, "_grouped_mm", lambda a, b, ends: a.new_empty(len(a), b.shape[-1]), create=True),
    ):
        yield backend, compiled


def launch_everything(backend, device, count):
    source = Source(0, torch.bfloat16, device)
    tokens, weights, (ids, sizes) = (
        source.normal(count, 2048),
        source.weights(count + 1, 2),
        source.ids(count, 2, 3, False),
    )
    weights, groups = weights[count % 2 :][:count], backend.groups(sizes, device)  # aligned or not, as chunks are
    rows, permutation = backend.sort_and_permute(tokens, ids, sizes)
    backend.unpermute(rows, permutation)
    backend.unpermute(rows, permutation, weights)
    backend.unpermute_backward(tokens, rows, permutation, weights)

    pre, grad = source.normal(len(rows), 1536), source.normal(len(rows), 768)
    for activation in (Activation("silu", gated=True), GPT_OSS):
        backend.activate(pre, activation)
        backend.weighted_activate_backward(grad, pre, activation, permutation, weights, activation is GPT_OSS)
    for index, name in enumerate(ELEMENTWISE):
        backend.differentiate(pre, Activation(name, index > 1, index > 2))[1](grad if index > 1 else pre)

    for bits in (8, 4):
        backend.unpack(Packed.empty(source.normal(3, 768, 64), bits, device), torch.bfloat16)

    # bf16 with 100 columns is too narrow for torch's alignment, and one column is the thinnest product.
    for dtype, outputs in [(torch.bfloat16, 128), (torch.bfloat16, 100), (torch.float16, 128), (torch.float32, 1)]:
        weight, inputs = source.normal(3, outputs, 2048).to(dtype), rows.to(dtype)
        output = backend.grouped_matmul(inputs, groups, weight, weight[:, :, 0] if outputs == 128 else None)
        backend.grouped_weight_grad(output, inputs, groups)


def kernel_names():
    from triton import JITFunction

    from ds_moe_npu.kernels import cuda

    modules = [importlib.import_module(f"{cuda.__name__}.{each.name}") for each in pkgutil.iter_modules(cuda.__path__)]
    functions = [value for module in modules for value in vars(module).values() if isinstance(value, JITFunction)]
    return {function.__name__ for function in functions if function.do_not_specialize}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_once_for_all_token_counts(device, capability):
    with compiling(capability) as (backend, compiled):
        launch_everything(backend, device, 5)
        first = set(compiled)
        for count in (1, 16, 130):
            launch_everything(backend, device, count)
    assert set(compiled) == first
    assert {kernel.name for kernel in first} == kernel_names()
    for kernel in first:
        assert kernel.asm["cubin"]
        assert f"sm_{capability}" in kernel.asm["ptx"]
        assert "atom." not in kernel.asm["ptx"]
        assert "tf32" not in kernel.asm["ptx"]
        # Of the GPUs of compute capability 8, some give a program only 99 KiB.
        assert kernel.metadata.shared <= 99 << 10
