"""Running the `cuda` back end on the suite's device: on a GPU as it is, and on a CPU in Triton's interpreter."""

import contextlib
import functools
import importlib.util
from unittest import mock

import numpy as np
import pytest
import torch

from ds_moe_npu import kernels
from tests.support import accelerator

INTERPRETED = accelerator.device().type == "cpu"
needs_triton = pytest.mark.skipif(
    accelerator.device().type not in ("cpu", "cuda") or importlib.util.find_spec("triton") is None,
    reason="needs Triton, and a CPU or a GPU",
)


@contextlib.contextmanager
def cuda_backend(*, torch_matmul=True, run=None):
    """Make the back end the default for the suite's device, and give it.

    Args:
        torch_matmul: whether torch's grouped matmul may run. If not, the device is like an A100.
        run: what to call in place of `JITFunction.run`, which launches a kernel.
    """
    from triton import JITFunction

    from ds_moe_npu.kernels.cuda import launch, matmul

    with contextlib.ExitStack() as stack:
        if INTERPRETED:
            table = {"cuda": ("cpu", *kernels._BACKENDS["cuda"][1:]), "torch": kernels._BACKENDS["torch"]}
            stack.enter_context(mock.patch.object(kernels, "_BACKENDS", table))
            stack.enter_context(mock.patch.object(launch, "require_gpu"))
            stack.enter_context(mock.patch.object(kernels, "_load", functools.cache(kernels._load.__wrapped__)))
        if INTERPRETED or not torch_matmul:
            stack.enter_context(mock.patch.object(matmul, "torch_has_kernel", return_value=torch_matmul))
        if INTERPRETED or run:
            stack.enter_context(mock.patch.object(JITFunction, "run", run or _interpret))
        yield kernels.choose(accelerator.device().type, "cuda")[0]


@functools.cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _interpret(kernel, *arguments, **options):
    """`TRITON_INTERPRET=1` does this too, but for the whole process, and only if it is set before the first import."""
    import triton
    import triton.language as tl
    from torch.utils._python_dispatch import _disable_current_modes
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    plain_cast, plain_dot = builder.cast_impl, builder.create_dot

    # The interpreter keeps bf16 as uint16. It truncates where a GPU rounds, and its `tl.dot` multiplies the bits.
    def cast(self, source, target):
        if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
            return interpreter.TensorHandle(rounded, tl.bfloat16)
        if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return plain_cast(self, source, target)

    def dot(self, left, right, *rest):
        return plain_dot(self, cast(self, left, tl.float32), cast(self, right, tl.float32), *rest)

    def call(function, *arguments, **keywords):
        return _interpreted(function.fn).rewrite()(*arguments, **keywords)

    with (
        mock.patch.multiple(builder, cast_impl=cast, create_dot=dot),
        mock.patch.object(triton.JITFunction, "__call__", call),
        _disable_current_modes(),  # a dispatch mode does not see a launch on a GPU either
        np.errstate(all="ignore"),
    ):
        library = interpreter._patch_lang(tl.sum.fn)  # for `tl.sum` and its like, which are written in Triton
        try:
            _interpreted(kernel.fn).run(*arguments, **options)
        finally:
            library.restore()
