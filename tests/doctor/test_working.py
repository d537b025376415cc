"""The doctor on this machine's own installation."""

import pytest
import torch

from ds_moe_npu.kernels import choose
from tests.doctor.command import doctor, report_of
from tests.support import accelerator
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow


def test_json_report_passes_and_covers_kernels_and_layer(device):
    result = doctor("--json")
    assert result.returncode == 0, result.stdout + result.stderr
    report = report_of(result)
    assert report["ok"]
    assert torch.__version__.startswith(report["facts"]["torch"])
    assert report["facts"]["back end"] == choose(device.type)[0].name
    assert report["facts"].keys() >= {"deepspeed", "torch_npu", "CANN", "compiler", "chip", "extension"}
    for name in ("permute", "unpermute gradient", "matmul weight gradient", "swiglu", "layer on one rank"):
        checks = [check for check in report["checks"] if check["name"].partition(" (")[0] == name]
        assert [check["dtype"] for check in checks] == ["float32", "bfloat16", "float16"]
        assert all(check["error"] <= check["tolerance"] and check["ms"] > 0 for check in checks)


@pytest.mark.skipif(not accelerator.has_devices(2), reason="needs 2 devices")
def test_launcher_adds_the_exchanges_and_one_rank_prints():
    launcher = ["deepspeed.launcher.runner", "--num_gpus", "2", "--master_port", str(free_port()), "--module"]
    result = doctor(launcher=launcher)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("checks passed") == 1
    assert "not by a DeepSpeedEngine" not in result.stderr
    for name in ("all-to-all of empty tensors", "layer, blocking exchange", "layer, pipelined exchange"):
        assert [line.split()[-1] for line in result.stdout.splitlines() if line.startswith(name)] == ["ok"] * 3
