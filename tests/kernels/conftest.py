import pytest
import torch

from ds_moe_npu.kernels import choose


@pytest.fixture(scope="session")
def backend(device, backend_name):
    return choose(device.type, backend_name)[0]


@pytest.fixture(scope="session")
def cpu():
    return choose("cpu", "cpu")[0]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
