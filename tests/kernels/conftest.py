import pytest
import torch
from hypothesis import Phase, settings

from ds_moe_npu.kernels import choose
from tests.cuda.interpreter import INTERPRETED, cuda_backend, needs_triton
from tests.support.accelerator import backend_names

_SETTINGS = "_hypothesis_internal_use_settings"


@pytest.fixture(params=backend_names() + [pytest.param("interpreted", marks=needs_triton)] * INTERPRETED)
def backend_name(request):
    return request.param


@pytest.fixture
def backend(request, monkeypatch, device, backend_name):
    if backend_name != "interpreted":
        yield choose(device.type, backend_name)[0]
        return
    # Triton's interpreter is slow, so it gets a fifth of the random examples, and none of the large explicit ones.
    if usual := getattr(request.function, _SETTINGS, None):
        fewer = settings(usual, max_examples=usual.max_examples // 5, phases=[Phase.generate])
        monkeypatch.setattr(request.function, _SETTINGS, fewer)
    with cuda_backend(torch_matmul=False) as interpreted:
        yield interpreted


@pytest.fixture(scope="session")
def cpu():
    return choose("cpu", "cpu")[0]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
