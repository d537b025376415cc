"""Settings that some releases of DeepSpeed get wrong are refused with those releases alone."""

from unittest import mock

import pytest

from ds_moe_npu.engine import config_validation
from ds_moe_npu.utils.private import DEEPSPEED
from tests.engine.settings import MUON
from tests.support.training import ds_config, model_of, start


def refusal(kind, release, config):
    """The engine is the installed one. Only the release's number is another while the settings are checked."""

    def check_as_release(*args, check=config_validation.check):
        with mock.patch.object(DEEPSPEED, "version", release):
            check(*args)

    with mock.patch.object(config_validation, "check", check_as_release):
        try:
            start(model_of(kind), config)
        except ValueError as error:
            return str(error)
    return None


def accumulate(kind):
    accumulating = ds_config(2, gradient_accumulation_steps=2)
    for release in ("0.17.6", "0.18.2"):
        assert f"{release} would keep only the last micro-batch's gradients" in refusal(kind, release, accumulating)
    for release, config in (
        ("0.17.5", accumulating),
        ("0.18.3", accumulating),
        ("0.18.2", ds_config(2, gradient_accumulation_steps=1)),
        ("0.18.2", ds_config(1, gradient_accumulation_steps=2)),
    ):
        assert refusal(kind, release, config) is None


def test_accumulation_at_stage_2_is_refused_where_deepspeed_loses_gradients(ranks, kind):
    ranks(2, accumulate, kind)


@pytest.mark.skipif(DEEPSPEED.is_before("0.19.7"), reason="this DeepSpeed has no Muon for experts")
@pytest.mark.parametrize(("stage", "last_wrong", "needed"), [(1, "0.19.1", "0.19.2"), (0, "0.19.6", "0.19.7")])
def test_muon_is_refused_where_deepspeed_does_not_apply_it(ranks, kind, stage, last_wrong, needed):
    config = ds_config(stage, **MUON)
    assert all(f"Install DeepSpeed {needed}" in each for each in ranks(2, refusal, kind, last_wrong, config))
    assert ranks(2, refusal, kind, needed, config) == [None, None]
