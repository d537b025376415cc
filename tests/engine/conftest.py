import pytest


@pytest.fixture(params=["NPUMoE", "converted"])
def kind(request):
    """A kind of model, for `model_of`."""
    if request.param == "converted":
        pytest.importorskip("transformers")
    return request.param
