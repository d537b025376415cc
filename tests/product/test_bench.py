"""The benchmark's method and arithmetic, on tiny shapes. Nothing here depends on how long anything takes."""

import contextlib
import io
import json
import re
import runpy
import subprocess
import sys

import pytest
import torch

from ds_moe_npu.bench import contenders, launch, link, measure, report, table
from ds_moe_npu.bench.cases import AUTOEP, BLOCKING, CASES, OURS, PEERS, STOCK, TRANSFORMERS, Case, Shape
from ds_moe_npu.bench.workload import Workload
from ds_moe_npu.cli import main
from tests.product.commands import ROOT, python
from tests.support import accelerator

TINY, TINY_TEXT = Shape(tokens=48, hidden=32, width=24, experts=8, k=3), "48,32,24,8,3"


def timed(dense_gflops=100, **milliseconds):
    figures = {name: {"not_run": "absent"} for name in PEERS}
    for name, ms in milliseconds.items():
        figures[name] = {"ms": ms, "saved_mib": ms / 10, "difference": 0.0, "agrees": True}
    rest = {"threads": 1, "repeats": 3, "imbalance": 1.0, "explain": ""}
    return {"dense_gflops": dense_gflops, "contenders": figures, **rest}


def test_ratios_are_against_the_fastest_peer_that_ran():
    case = Case("x", Shape(tokens=1000, hidden=100, width=50, experts=8, k=2))
    warm, default = timed(2, **{OURS: 100, STOCK: 300, AUTOEP: 150}), timed(2, **{OURS: 100, STOCK: 400})
    results = report.assemble({}, [case], {"x": warm}, {"x": default})
    (row,) = results["cases"]
    assert (row["warm"]["fastest_peer"], row["warm"]["speedup"], row["default"]["speedup"]) == (AUTOEP, 1.5, 4)
    assert row["warm"]["contenders"][OURS]["share_of_dense"] == pytest.approx(0.9)
    text = table.render(results)
    assert f"{TRANSFORMERS}: not run: absent" in text
    assert text.splitlines()[-1].split() == ["x", "2", "of", "3", AUTOEP, "1.50", "4.00", "90%", "0.67"]


def test_hidden_share_and_cost_of_overlap():
    measured = {"loopback": timed(**{OURS: 104, BLOCKING: 100}), "slow-link": timed(**{OURS: 150, BLOCKING: 300})}
    for name, ms in ((OURS, 103), (BLOCKING, 100)):
        measured["slow-link"]["contenders"][name]["loopback_ms"] = ms
    results = report.assemble({}, [CASES[name] for name in measured], measured, None)
    assert results["overlap"] == pytest.approx({"loopback_cost": 0.04, "hidden_share": 0.75})


def test_busiest_expert_of_the_skewed_case_gets_six_times_the_mean():
    shape = Shape(tokens=2048, hidden=64, width=8, experts=64, k=8)
    assert 5.5 < Workload.make(CASES["skewed"].resized(shape), torch.device("cpu")).imbalance() < 6.5
    assert Workload.make(CASES["fine"].resized(shape), torch.device("cpu")).imbalance() < 1.3


def measure_with_faulty_peers():
    build = contenders.build

    def faulty(name, workload):
        layer = build(name, workload)
        if name == STOCK:
            torch.nn.init.zeros_(layer.deepspeed_moe.experts.deepspeed_experts[5].down_proj.weight)
        return layer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contenders, "build", faulty)
        patch.setitem(sys.modules, "transformers.models.qwen3_moe.modeling_qwen3_moe", None)
        return measure.measure_case(Workload.make(Case("x", TINY), accelerator.device()), repeats=1)


def test_wrong_peer_fails_the_run_and_missing_peer_is_named(ranks):
    (measured,) = ranks(1, measure_with_faulty_peers)
    results = report.assemble({}, [Case("x", TINY)], {"x": measured}, None)
    (failure,) = results["failures"]
    assert failure.startswith("on x, stock differs")
    assert re.search(r"transformers: not run: .*modeling_qwen3_moe", table.render(results))


def test_slow_link_without_its_tools_says_what_it_needs(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["bench", "--cases", "slow-link"]) == 1
    assert "slow-link: not run: it needs root, iproute2" in capsys.readouterr().out


def test_slow_link_is_shaped_in_a_namespace_of_its_own():
    show = ["tc", "qdisc", "show", "dev", "lo"]
    try:
        with link.slow_link() as prefix:
            inside, outside = (subprocess.check_output(command, text=True) for command in (prefix + show, show))
    except link.NoSlowLinkError as error:
        pytest.skip(str(error))
    assert re.search("tbf .* rate 1Gbit", inside)
    assert "tbf" not in outside


def test_ranks_that_overrun_are_ended(monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    with pytest.raises(TimeoutError, match="Raise --timeout"):
        launch.measure([CASES["loopback"]], repeats=1, threads=None, timeout_s=0, warm=True)
    assert [process.returncode for process in started] == [-9, -9]


@pytest.mark.slow
@pytest.mark.skipif(accelerator.device().type != "cpu", reason="which peers run depends on the device")
def test_bench_runs_every_peer_and_its_results_make_a_chart(tmp_path):
    words = ["--cases", "skewed", "fine-fp32", "decode-8", "loopback", "--shape", TINY_TEXT, "--repeats", 1]
    printed = python("-m", "ds_moe_npu", "bench", "--json", "--warm-only", *words, cwd=tmp_path).stdout
    results = json.loads(printed)
    assert results["machine"]["versions"]["torch"] == torch.__version__
    for case in results["cases"]:
        agreeing = {name for name, figures in case["warm"]["contenders"].items() if figures.get("agrees")}
        assert agreeing == ({OURS, *PEERS} if case["ranks"] == 1 else {OURS, BLOCKING, STOCK, AUTOEP})
        assert (case["warm"]["contenders"][OURS]["saved_mib"] == 0) == case["decode"]

    (tmp_path / "bench.json").write_text(printed)
    python(ROOT / "benchmarks" / "chart.py", "bench.json", "bench.png", cwd=tmp_path)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def run_script(name):
    """The rows that a script of benchmarks/ prints, run on a rank that has already joined a job."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        patch.setattr("ds_moe_npu.bench.machine.single_rank", lambda: contextlib.nullcontext(accelerator.device()))
        patch.setattr(sys, "argv", [name, "--shape", "256,64,48,16,3"])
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


def test_scaling_script_compares_ten_times_the_tokens(ranks):
    (rows,) = ranks(1, run_script, "scaling.py")
    assert rows[-3][1:] == ["256 tokens", "2560 tokens", "skewed", "more tokens, ratio", "skewed, ratio"]
    assert [row[0] for row in rows[-2:]] == ["ms", "peak MiB"]
