"""The scripts of benchmarks/, on tiny shapes. Nothing here depends on how long anything takes."""

import contextlib
import io
import re
import runpy
import sys

import pytest

from ds_moe_npu.cli.bench import launch
from ds_moe_npu.cli.bench.cases import OURS, STOCK
from tests.product import commands
from tests.product.commands import ROOT
from tests.support import accelerator


def run_script(name, words=("--shape", "256,64,48,16,3")):
    """The rows that a script of benchmarks/ prints, run on a rank that has already joined a job."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        patch.syspath_prepend(ROOT / "benchmarks")
        patch.setattr("common.single_rank", lambda: contextlib.nullcontext(accelerator.device()))
        patch.setattr(sys, "argv", [name, *words])
        for variable, value in launch.WARM_ALLOCATOR.items():
            patch.setenv(variable, value)
        runpy.run_path(str(ROOT / "benchmarks" / name), run_name="__main__")
    return [re.split(r"\s{2,}", line) for line in printed.getvalue().splitlines()]


def test_accuracy_script_finds_bf16_rounding_and_no_more(ranks):
    (rows,) = ranks(1, run_script, "accuracy.py")
    errors = [float(cell) for row in rows[-5:] for cell in row[1:]]
    assert len(errors) == 10
    assert all(1e-4 < error < 2e-2 for error in errors)


def test_operator_script_sees_stock_grow_with_the_experts(ranks):
    (rows,) = ranks(1, run_script, "operator_calls.py")
    calls = {(row[0], int(row[1])): int(row[2]) for row in rows[-4:]}
    assert calls[STOCK, 16] > calls[STOCK, 4] > 0
    assert calls[OURS, 16] > 0


def test_pretrained_script_runs_our_kernels_to_the_same_loss(ranks, tmp_path):
    pytest.importorskip("transformers")
    from tests.tools.commands import write_model

    write_model(tmp_path, hidden_size=32, moe_intermediate_size=24)
    words = ["--model", str(tmp_path), "--tokens", "40", "--new_tokens", "2", "--repeats", "1"]
    (rows,) = ranks(1, run_script, "pretrained.py", words)
    assert any(row[-1].startswith("back end: ") for row in rows)
    assert [(row[0], len(row)) for row in rows[-3:-1]] == [("training, 40 tokens", 4), ("a new token", 4)]
    ours, theirs = map(float, re.findall(r"\d+\.\d+", rows[-1][0]))
    assert ours == pytest.approx(theirs, abs=0.02)


def test_scaling_script_compares_ten_times_the_tokens(ranks):
    (rows,) = ranks(1, run_script, "scaling.py")
    assert rows[-3][1:] == ["256 tokens", "2560 tokens", "skewed", "more tokens, ratio", "skewed, ratio"]
    assert [row[0] for row in rows[-2:]] == ["ms", "peak MiB"]


@pytest.mark.slow
def test_padding_script_sends_about_half_of_a_half_padded_batch(tmp_path):
    pytest.importorskip("transformers")
    words = ["--shape", "256,64,48,16,3", "--repeats", 1]
    printed = commands.launch(ROOT / "benchmarks" / "padding.py", *words, cwd=tmp_path).stdout
    rows = [re.split(r"\s{2,}", line) for line in printed.splitlines()]
    sent = {tuple(row[:2]): float(row[4]) for row in rows if row[0] in ("ours", "skip_padding false")}
    assert sent["ours", "half-padded"] / sent["ours", "full"] == pytest.approx(0.5, abs=0.1)
    assert sent["skip_padding false", "half-padded"] / sent["ours", "full"] > 0.7


@pytest.mark.slow
def test_expert_bits_script_gives_the_share_of_the_bytes(tmp_path):
    pytest.importorskip("transformers")
    from tests.tools.commands import write_model

    write_model(tmp_path, hidden_size=64, moe_intermediate_size=512)
    printed = commands.python(
        ROOT / "benchmarks" / "expert_bits.py", "--model", tmp_path, "--passages", 1, cwd=tmp_path
    )
    shares = {row[0]: float(row[4].rstrip("%")) for row in map(str.split, printed.stdout.splitlines()[-3:])}
    assert shares == {"16": 100, "8": pytest.approx(53, abs=2), "4": pytest.approx(31, abs=2)}
