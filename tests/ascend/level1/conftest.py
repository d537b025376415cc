import pytest

from ds_moe_npu.kernels import choose
from tests.ascend import models, stack
from tests.ascend.level1 import install
from tests.support.ranks import preload

preload(install.__name__, "tests.support.layers")


@pytest.fixture(autouse=True)
def _count_from_zero():
    models.CALLS.clear()
    install.EXTENSION_CALLS.clear()


@pytest.fixture(params=list(stack.SOC_NAMES))
def chip(request, monkeypatch):
    """Each chip in turn. Ranks have their own environment: pass them the name, for `on_chip`."""
    monkeypatch.setenv("STANDIN_SOC", stack.SOC_NAMES[request.param])
    return request.param


@pytest.fixture
def backend():
    found, _ = choose("cpu")
    assert found.name == "ascend"
    return found
