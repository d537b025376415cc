import gc
import json
import os
import sys
from pathlib import Path

import pytest
from cpuinfo import get_cpu_info

from tests.support import accelerator
from tests.support.long import is_long
from tests.support.ranks import Pools, preload

# On a GPU, transformers would otherwise ask the Hub for kernels. The ranks inherit this.
os.environ.setdefault("USE_HUB_KERNELS", "0")
_SITE = str(Path(__file__).parent / "support" / "site")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _SITE]))
os.environ["DS_MOE_NPU_TEST_CPU_INFO"] = json.dumps(get_cpu_info())


def pytest_itemcollected(item):
    if is_long(item):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    if "transformers" in sys.modules:
        preload("peft", "transformers.trainer")
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's extension reports its objects as leaks


@pytest.fixture(scope="session")
def device():
    return accelerator.device()


@pytest.fixture(scope="session", params=accelerator.backend_names())
def backend_name(request):
    return request.param


@pytest.fixture(scope="session")
def ranks():
    """`ranks(world_size, function, *args)` runs a module-level function on real ranks and returns their results."""
    pools = Pools()
    yield pools.run
    pools.close()
