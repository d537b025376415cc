"""The examples and the benchmark, under the launcher."""

import re

import pytest

from tests.hf.models import reopen
from tests.product.commands import ROOT, launch
from tests.tools.commands import write_model

pytestmark = pytest.mark.slow


def _loss_fell(output):
    first, last = re.search(r"loss went from (\S+) to (\S+)", output).groups()
    return float(first) - float(last)


def test_the_example_trains_offline_and_tunes_its_own_export_with_lora(tmp_path):
    script, options = ROOT / "examples" / "finetune_hf.py", {"cwd": tmp_path, "HF_HUB_OFFLINE": 1}
    assert _loss_fell(launch(script, "--steps", 10, "--out", "first", **options).stdout) > 1

    (tmp_path / "text").write_text("Ein Text, der sich wiederholt. " * 100)
    words = ["--model", "first/model", "--data", "text", "--lora", 4, "--lr", 0.02, "--steps", 10, "--out", "second"]
    assert _loss_fell(launch(script, *words, **options).stdout) > 0.05
    before, after = (reopen(tmp_path / run / "model").state_dict() for run in ("first", "second"))
    assert {key for key in before if not before[key].equal(after[key])} == {key for key in before if ".experts." in key}


def test_the_chat_example_lowers_the_held_out_loss_and_writes_a_whole_model(tmp_path):
    before = write_model(tmp_path / "model").state_dict()
    words = ["--model", "model", "--steps", 4, "--lr", 0.02]
    output = launch(ROOT / "examples" / "finetune_chat.py", *words, cwd=tmp_path, HF_HUB_OFFLINE=1).stdout
    assert _loss_fell(output) > 0.05
    assert "answer after: " in output
    after = reopen(tmp_path / "out" / "chat").state_dict()
    assert {key for key in before if not before[key].equal(after[key])} == {key for key in before if ".experts." in key}
