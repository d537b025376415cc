"""The newest torch_npu offers what we use of the one that the levels run on.

It is read, and not imported: that would take a CPU build of its own torch, which PyPI and conda-forge lack.
"""

import re
import subprocess

import pytest
import torch

from ds_moe_npu.op_builder.ascend import AscendBuilder
from tests.ascend import stack

NEWEST = "2.15.0.post1"
SOURCE = "".join(path.read_text() for path in (stack.ROOT / "ds_moe_npu").rglob("*.py"))

pytestmark = pytest.mark.skipif(stack.VERSION.startswith("2.7."), reason="the main environment compares them")


@pytest.fixture(scope="module")
def newest():
    return stack.unpacked(NEWEST) / "torch_npu"


def _schemas(package):
    library = (package / "lib" / "libtorch_npu.so").read_bytes()
    return {name.decode(): rest.decode() for name, rest in re.findall(rb"\0(npu_\w+)(\([ -~]*\) -> [ -~]*)", library)}


def test_operators_take_the_same_arguments(newest):
    """A release may add keywords with defaults."""
    ours, theirs = _schemas(stack.WHEEL / "torch_npu"), _schemas(newest)
    used = set(re.findall(r"\bnpu_\w+", SOURCE)) & ours.keys()
    assert used >= {"npu_grouped_matmul", "npu_swiglu_backward", "npu_moe_distribute_dispatch_v2"}
    for name in used:
        old, new = (torch._C.parse_schema(name + schemas[name]) for schemas in (ours, theirs))
        assert new.is_backward_compatible_with(old), f"{old} has become {new}"


def _symbols(library, kind):
    return set(subprocess.check_output(["nm", "-D", "-j", f"--{kind}-only", library], text=True).split())


def test_extension_finds_its_symbols(newest):
    AscendBuilder().load()
    needed = _symbols(AscendBuilder().cached_library(), "undefined")
    needed &= _symbols(stack.WHEEL / "torch_npu" / "lib" / "libtorch_npu.so", "defined")
    assert needed
    assert needed <= _symbols(newest / "lib" / "libtorch_npu.so", "defined")


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("npu/utils.py", "def get_cann_version("),
        ("npu/utils.py", "_C._npu_getDeviceWithoutSet("),
        ("utils/storage.py", "def _rebuild_npu_tensor("),
    ],
)
def test_python_names_are_there(newest, file, name):
    assert name in (newest / file).read_text()
