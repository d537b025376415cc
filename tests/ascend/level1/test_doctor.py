"""The doctor over the models, and over the real wheel when CANN or the device is missing."""

import pytest
import torch

from ds_moe_npu.cli.doctor import Findings, Report, checks
from ds_moe_npu.kernels import choose
from tests.ascend.level1 import install
from tests.doctor.command import doctor, report_of

# The operator that is made wrong, and how the doctor names it.
NAMES = {
    "npu_moe_token_permute": "(aclnnMoeTokenPermute)",
    "npu_moe_token_permute_grad": "(aclnnMoeTokenPermuteGrad)",
    "npu_moe_token_unpermute": "(aclnnMoeTokenUnpermute)",
    "npu_moe_token_unpermute_grad": "(aclnnMoeTokenUnpermuteGrad)",
    "npu_grouped_matmul": "(npu_grouped_matmul)",
    "npu_swiglu_backward": "(npu_swiglu_backward)",
}


def examine(backend, folder):
    site = checks.Site(torch.device("cpu"), backend, choose("cpu", "torch")[0], 1, 0)
    checks.run_all(site, Findings(folder / "findings"))
    report = Report({})
    report.read(folder / "findings")
    return report


def test_all_checks_pass_on_the_models(backend, chip, tmp_path):
    report = examine(backend, tmp_path)
    assert report.failure() == ""
    assert all(any(name in result.name for result in report.results) for name in NAMES.values())


@pytest.mark.parametrize("wrong", NAMES)
def test_wrong_operator_is_named_and_no_other(backend, tmp_path, monkeypatch, wrong):
    monkeypatch.setenv("STANDIN_WRONG", wrong)
    monkeypatch.setattr(checks, "TOLERANCES", {torch.bfloat16: checks.TOLERANCES[torch.bfloat16]})
    failure = examine(backend, tmp_path).failure()
    assert [name for name in NAMES.values() if name in failure] == [NAMES[wrong]]


def test_command_exits_non_zero_naming_the_operator(tmp_path):
    hook = f"import sys\nif any(word.endswith('.examine') for word in sys.orig_argv):\n    import {install.__name__}\n"
    (tmp_path / "sitecustomize.py").write_text(hook)
    result = doctor(path=tmp_path, STANDIN_WRONG="npu_swiglu", STANDIN_CANN="8.5.0")
    assert result.returncode == 1
    assert "swiglu (npu_swiglu)" in result.stderr
    assert "layer on one rank" in result.stderr
    assert "but this is CANN 8.5.0" in result.stderr
    assert "npu_grouped_matmul" not in result.stderr


@pytest.mark.parametrize(
    ("unset", "what"),
    [
        (["LD_LIBRARY_PATH", "ASCEND_HOME_PATH"], "torch_npu is installed without CANN"),
        (["LD_LIBRARY_PATH"], "its libraries are not on LD_LIBRARY_PATH"),
        (["DS_ACCELERATOR"], "no device is visible"),
    ],
)
def test_real_wheel_without_cann_or_device_is_explained(unset, what):
    result = doctor("--json", **dict.fromkeys(unset))
    assert result.returncode == 1
    assert what in report_of(result)["problems"][0]["what"]
