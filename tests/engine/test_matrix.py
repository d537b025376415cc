"""Under each engine setting, a model trains, resumes and saves as it does without our layers, or is refused."""

import pytest

from tests.engine.matrix import compare, refuse
from tests.engine.settings import SETTINGS

pytestmark = [pytest.mark.slow, pytest.mark.matrix]


def _try(kind, name, folder):
    setting = SETTINGS[name]
    (refuse if setting.refusal and kind in setting.refused else compare)(kind, setting, folder)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for name in sorted(SETTINGS, key=lambda name: SETTINGS[name].ranks) for kind in SETTINGS[name].kinds],
)
def test_setting_is_right_or_refused(ranks, kind, name, tmp_path, device):
    if "node-local" in name and device.type != "cpu":
        pytest.skip("this setting chooses each rank's LOCAL_RANK, which on an accelerator also names its device")
    ranks(SETTINGS[name].ranks, _try, kind, name, tmp_path)
