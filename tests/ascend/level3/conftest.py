import multiprocessing

import pytest

from ds_moe_npu.dispatch.deferred import read_pending
from tests.ascend.level3 import device
from tests.support import ranks

# The server never starts a device, so here ranks can be forked from it.
ranks.CONTEXT = multiprocessing.get_context("forkserver")
ranks.preload(device.__name__, "ds_moe_npu.hf", "transformers.models.qwen3_moe.modeling_qwen3_moe")


@pytest.fixture(autouse=True)
def _leave_nothing_pending():
    """It would be read at exit, when the stand-in no longer computes."""
    yield
    device.computing(read_pending)()
