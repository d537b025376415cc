import pytest

from tests.cuda.interpreter import cuda_backend


@pytest.fixture
def cuda():
    with cuda_backend() as backend:
        yield backend


@pytest.fixture(params=[True, False], ids=["torch's matmul", "Triton's matmul"])
def either_matmul(request):
    with cuda_backend(torch_matmul=request.param) as backend:
        yield backend
