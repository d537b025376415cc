import pytest

from tests.decode.cases import DISTRIBUTED, SHARED_MEMORY
from tests.support import accelerator

# These tests are about the transports between CPU ranks. On other devices, `ds_moe_npu doctor` checks the buffer.
collect_ignore_glob = [] if accelerator.device().type == "cpu" else ["test_*.py"]


@pytest.fixture(params=[SHARED_MEMORY, DISTRIBUTED])
def transport(request):
    return request.param
