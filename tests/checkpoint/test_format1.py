"""What the first release wrote still opens, and training from it goes the same way."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.checkpoint.jobs import FORMAT_1, Net, batch, command, resume, succeed
from tests.checkpoint.make_fixture import JOB

EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


def test_committed_checkpoint_gives_the_committed_losses(ranks):
    for losses in ranks(2, resume, JOB, 2, FORMAT_1 / "saved"):
        assert losses == pytest.approx(EXPECTED["losses"], rel=1e-4)


def test_committed_checkpoint_can_still_be_resharded(ranks, tmp_path):
    succeed("reshard", FORMAT_1 / "saved", tmp_path, "--ep-size", 4, "--world-size", 4)
    for losses in ranks(4, resume, JOB, 4, tmp_path):
        assert losses == pytest.approx(EXPECTED["losses"], rel=1e-4)


def test_committed_export_gives_the_committed_outputs():
    model = Net(JOB, ep_size=1).eval()
    model.load_state_dict(load_file(FORMAT_1 / "exported/model.safetensors"))
    torch.testing.assert_close(model(batch(9))[0], torch.tensor(EXPECTED["outputs"]), rtol=1e-4, atol=1e-4)


def test_export_is_still_the_committed_one(tmp_path):
    succeed("export", FORMAT_1 / "saved", tmp_path)
    new, old = (load_file(folder / "model.safetensors") for folder in (tmp_path, FORMAT_1 / "exported"))
    torch.testing.assert_close(new, old, rtol=0, atol=0)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "ds_moe_npu_format": "1"}


def test_committed_records_are_still_read(ranks, tmp_path):
    root = shutil.copytree(FORMAT_1.with_name("recorded") / "saved", tmp_path / "saved")
    for losses in ranks(2, resume, JOB, 2, root):
        assert losses == pytest.approx(EXPECTED["losses"], rel=1e-4)
    first, second = (next(root.glob(f"*/layer_0_expert_{number}_*")) for number in (0, 1))
    shutil.copy(first, second)
    assert f"was saved as {first.name}" in command("export", root, tmp_path / "out")[1]
