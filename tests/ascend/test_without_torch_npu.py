"""Choosing the back end where torch_npu cannot be imported. These run in the main environment."""

import sys

import pytest

from ds_moe_npu import kernels
from ds_moe_npu.op_builder.ascend import AscendBuilder
from ds_moe_npu.op_builder.jit import BuildError
from ds_moe_npu.utils.log import warn_once


@pytest.fixture(autouse=True)
def _without_torch_npu(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    monkeypatch.delitem(sys.modules, "ds_moe_npu.kernels.ascend", raising=False)
    monkeypatch.setattr(kernels, "_load", kernels._load.__wrapped__)
    warn_once.cache_clear()


def test_npu_tensors_get_the_torch_back_end_with_one_warning():
    with pytest.warns(RuntimeWarning, match="the ascend back end cannot be used: .*torch_npu") as caught:
        names = [kernels.choose("npu")[0].name for _ in range(2)]
    assert names == ["torch", "torch"]
    assert len(caught) == 1


@pytest.mark.parametrize(("device_type", "cause"), [("npu", "torch_npu"), ("cpu", "the tensors are on 'cpu'")])
def test_ascend_asked_for_by_name_raises(device_type, cause):
    with pytest.raises(RuntimeError, match=f"moe_npu.backend is 'ascend', which cannot be used: .*{cause}"):
        kernels.choose(device_type, "ascend")


def test_builder_says_that_torch_npu_is_missing():
    with pytest.raises(BuildError, match="torch_npu is not installed"):
        AscendBuilder()
