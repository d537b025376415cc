"""The cpu kernels in builds other than this machine's own. `make test-builds` runs these."""

import io
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils import cpp_extension

from ds_moe_npu.kernels.mlp import Activation
from ds_moe_npu.op_builder.cpu import CpuBuilder
from ds_moe_npu.op_builder.jit import CSRC
from tests.kernels import cases
from tests.kernels.cases import Form, Source, assert_near, examples

ROOT = Path(__file__).parents[2]
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
FUNCTIONS = ["silu", "gelu", "gelu_tanh", "relu", "relu_squared"]  # in the order of moe::Function

pytestmark = [pytest.mark.slow, pytest.mark.builds]
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")
needs_emulator = pytest.mark.skipif(
    not all(map(shutil.which, (CROSS_COMPILER, EMULATOR))), reason="needs Debian's g++-aarch64-linux-gnu and qemu-user"
)

BUILD = """
import os, sys, pytest, torch
import tests.support.accelerator
from ds_moe_npu.op_builder.cpu import CpuBuilder

os.environ.pop("LD_PRELOAD", None)  # the compiler needs no sanitizer
flags = CpuBuilder().cxx_args() + sys.argv[1:]
CpuBuilder.cxx_args = lambda self: flags
kernels = CpuBuilder().load()
print("instruction set:", "amx" if kernels.has_matrix_unit() else kernels.instruction_set)
"""
KERNEL_TESTS = """
files = [f"tests/kernels/test_{part}.py" for part in ("permute", "matmul", "mlp", "packed", "cpu_checks")]
sys.exit(pytest.main(["-qx", "--capture=sys", "-p", "no:cacheprovider", "-k", "cpu or fusing or round", *files]))
"""
OVERRUN = """
rows = torch.ones(64, 64)
rows.untyped_storage().resize_(rows.nbytes - 128)
kernels.unpermute(rows, torch.arange(64, dtype=torch.int32)[:, None], None)
"""


def in_build(script, flags, **variables):
    environment = {**os.environ, "DS_ACCELERATOR": "cpu", **variables}
    command = [sys.executable, "-c", BUILD + script, *flags]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=550)
    return result.returncode, result.stdout + result.stderr


@needs_x86
@pytest.mark.parametrize(
    ("name", "capability", "needs", "flags"),
    [
        ("generic", "default", None, []),
        ("avx2", "avx2", "-mavx2", []),
        ("avx512", "avx512", "-mavx512f", ["-UMOE_AVX512_BF16", "-UMOE_AMX"]),
        ("amx", "avx512", "-DMOE_AVX512_BF16", ["-DMOE_AMX", "-DMOE_ASSUME_AMX"]),
    ],
    ids=["generic", "avx2", "avx512", "amx"],
)
def test_kernel_tests_pass_on_another_instruction_set(name, capability, needs, flags):
    if needs is not None and needs not in CpuBuilder().cxx_args():
        pytest.skip(f"this processor cannot run the {name} route")
    status, printed = in_build(KERNEL_TESTS, flags, ATEN_CPU_CAPABILITY=capability)
    assert status == 0, printed
    assert f"instruction set: {name}\n" in printed


def sanitized(script, capability):
    # Python is built without the sanitizer, which has to come first and to find the C++ library that throws.
    names = ("libasan.so", "libstdc++.so")
    libraries = [subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip() for name in names]
    if not all(map(os.path.isabs, libraries)):
        pytest.skip("needs GCC's libasan")
    variables = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0", "ATEN_CPU_CAPABILITY": capability}
    return in_build(script, ["-fsanitize=address", "-O1", "-g1"], **variables)


# The sanitizer cannot see into masked loads and stores, which the generic kernels do without.
@pytest.mark.parametrize("capability", sorted({"default", torch.backends.cpu.get_cpu_capability().lower()}))
def test_kernel_tests_pass_under_address_sanitizer(capability):
    status, printed = sanitized(KERNEL_TESTS, capability)
    assert status == 0, printed


def test_address_sanitizer_sees_a_kernel_read_past_a_tensor():
    status, printed = sanitized(OVERRUN, "default")
    assert status != 0
    assert "heap-buffer-overflow" in printed, printed
    assert "unpermute.cpp" in printed


@pytest.fixture(scope="module")
def neon_program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aarch64")
    with mock.patch.object(torch.backends.cpu, "get_cpu_capability", return_value="DEFAULT"):
        flags, sources = CpuBuilder().cxx_args(), CpuBuilder().sources()
    # Debian's pyconfig.h picks a header by architecture. This machine's will do for compiling.
    (folder / "aarch64-linux-gnu").symlink_to(f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}")
    headers = [*cpp_extension.include_paths(), sysconfig.get_path("include"), folder]
    flags += ["-Wall", "-Werror", f"-iquote{CSRC / 'cpu'}", *(f"-idirafter{path}" for path in headers)]

    def compile_(source):
        # The bindings would need a torch for aarch64 to link with, so they are only checked.
        mode = ["-std=c++20", "-fsyntax-only"] if Path(source).parent.name == "bindings" else ["-std=c++17", "-c"]
        subprocess.run([CROSS_COMPILER, *flags, *mode, "-DTORCH_EXTENSION_NAME=cross", source], cwd=folder, check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_, [*sources, Path(__file__).with_name("standalone.cpp")]))
    subprocess.run([CROSS_COMPILER, "-static", *folder.glob("*.o"), "-o", folder / "kernels"], check=True)
    return folder / "kernels"


@needs_x86
@needs_emulator
@examples(120)
@given(
    cases.dtypes,
    st.builds(Activation, st.sampled_from(FUNCTIONS), st.booleans(), st.booleans()),
    st.tuples(cases.token_counts, st.integers(1, 3), cases.widths, cases.widths, st.integers(1, 5)),
)
# More rows, columns and depth than one block holds.
@example(torch.bfloat16, Activation("silu", gated=True), (20, 2, 1100, 70, 1))
@example(torch.float16, Activation("gelu"), (20, 2, 66, 1101, 1))
@example(torch.float32, Activation("silu", gated=True), (1000, 2, 33, 17, 1))
def test_neon_kernels_match_a_float64_loop_under_qemu(neon_program, dtype, activation, shape):
    count, choices, hidden, width, experts = shape
    source = Source(sum(shape), dtype, "cpu")
    mlp = Form(hidden, width, experts, activation, split=False, biases=(True,) * 3, listed=False).build(source)
    tokens, grad, weights = source.normal(count, hidden), source.normal(count, hidden), source.weights(count, choices)
    ids, sizes = source.ids(count, choices, experts)
    function = FUNCTIONS.index(activation.function), activation.gated, activation.gate_last
    header = torch.tensor([cases.DTYPES.index(dtype), *function, *shape, *sizes])
    arrays = [header, ids.where(ids >= 0, experts), weights, tokens, grad, *mlp.stacks()]
    case = b"".join(array.flatten().view(torch.uint8).numpy().tobytes() for array in arrays if array.numel())
    # The Cortex-A72 has no more than ARMv8.0, which every aarch64 server has.
    results = io.BytesIO(subprocess.check_output([EMULATOR, "-cpu", "cortex-a72", neon_program], input=case))
    assert results.readline() == b"neon\n"

    def read(like, dtype=dtype):
        data = bytearray(results.read(like.numel() * dtype.itemsize))
        return torch.frombuffer(data, dtype=dtype).view(like.shape) if data else like.to(dtype)

    up, down = (projection.weight for projection in mlp.projections)
    for _fused in (True, False):
        likes = tokens, torch.empty(sum(sizes), up.shape[1]), tokens, up, down
        (output, pre, grad_tokens, grad_up, grad_down), grad_weights = [*map(read, likes)], read(weights, torch.float32)
        expected = cases.expected_mlp(tokens, weights, ids, mlp, grad, pre)
        assert_near(pre, expected[1], dtype, floor=1)
        for actual, index in [(output, 0), (grad_tokens, 2), (grad_up, 4), (grad_down, 6)]:
            assert_near(actual, expected[index], dtype, 3, floor=1)
        assert_near(grad_weights.to(dtype), expected[3], dtype, 3, floor=hidden**0.5)
    assert results.read() == b""
