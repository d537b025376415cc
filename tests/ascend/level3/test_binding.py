"""A launched rank has its own device before its first collective. HCCL refuses two ranks on one device."""

import pytest

from tests.product.commands import python

_REPORT = "import torch; print('device', torch.npu.current_device())"
_WRAPPED_INITIALIZE = """
import contextlib, deepspeed
from ds_moe_npu.enabling.hooks import enable
enable({"moe_npu": {}})
with contextlib.suppress(AssertionError):
    deepspeed.initialize()
"""


@pytest.mark.parametrize(
    ("program", "local_rank", "expected"),
    [
        ("from ds_moe_npu import initialize", 3, 3),
        ("from ds_moe_npu import hf", 3, 3),
        (_WRAPPED_INITIALIZE, 3, 3),
        ("import torch; torch.npu.set_device(5); from ds_moe_npu import NPUMoE", 3, 5),
        ("from ds_moe_npu import NPUMoE", 8, 0),
    ],
    ids=["layer", "hf", "run", "the program's own choice", "fewer devices than ranks"],
)
def test_first_use_binds_the_device(tmp_path, program, local_rank, expected):
    printed = python("-c", f"{program}\n{_REPORT}", cwd=tmp_path, LOCAL_RANK=local_rank).stdout
    assert f"device {expected}" in printed
