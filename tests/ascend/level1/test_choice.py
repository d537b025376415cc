"""What runs when the extension cannot be built, or the chip is too old."""

import pytest

from ds_moe_npu import kernels
from ds_moe_npu.kernels.ascend import hardware as chips
from ds_moe_npu.op_builder.ascend import AscendBuilder
from ds_moe_npu.op_builder.jit import CachedBuilder
from ds_moe_npu.utils.log import warn_once
from tests.ascend.level1.install import EXTENSION_CALLS
from tests.ascend.models import CALLS
from tests.support import layers


@pytest.fixture(autouse=True)
def _choose_afresh():
    kernels._load.cache_clear()
    warn_once.cache_clear()
    yield
    kernels._load.cache_clear()


def two_layers_like_stock():
    layers.assert_like_stock(layers.tokens(12), k=2, expert=layers.Clamped)
    return layers.assert_like_stock(layers.tokens(12), k=2).explain()


@pytest.mark.parametrize(
    ("variable", "cause"), [("CXX", "compiler .* was not found"), ("ASCEND_HOME_PATH", "set_env.sh")]
)
def test_torch_npu_permutes_with_one_warning_if_the_build_fails(monkeypatch, tmp_path, variable, cause):
    monkeypatch.setattr(AscendBuilder, "load", CachedBuilder.load)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv(variable, str(tmp_path / "absent"))
    with pytest.warns(RuntimeWarning, match=f"{cause}.*torch_npu's permute operators run instead") as caught:
        assert "back end: ascend\n" in two_layers_like_stock()
    assert sum("ds_moe_npu:" in str(warning.message) for warning in caught) == 1
    assert not EXTENSION_CALLS
    assert sum("permute" in name for name in CALLS) == 4


@pytest.mark.parametrize("soc", ["Ascend910B", "Ascend910ProA", "Ascend310P3"])
def test_older_chip_gets_the_torch_back_end_unless_ascend_is_named(monkeypatch, soc):
    monkeypatch.setenv("STANDIN_SOC", soc)
    with pytest.warns(RuntimeWarning, match=f"{soc}.*Atlas A2 or later"):
        assert "back end: torch" in two_layers_like_stock()
    assert not CALLS
    with pytest.raises(RuntimeError, match=f"moe_npu.backend is 'ascend'.*{soc}"):
        kernels.choose("cpu", "ascend")


@pytest.mark.parametrize(
    ("soc", "family"),
    [
        ("Ascend910B4-1", "A2"),
        ("Ascend910_9362", "A3"),
        ("Ascend950PR_9599", "950"),
        ("Ascend1000", None),
        (None, None),
    ],
)
def test_current_and_unknown_chips_are_accepted(monkeypatch, soc, family):
    monkeypatch.delenv("STANDIN_SOC")
    if soc is not None:
        monkeypatch.setenv("STANDIN_SOC", soc)
    assert chips.family() == family
    assert kernels.choose("cpu", "ascend")[0].name == "ascend"
