"""The benchmark's method and arithmetic, on tiny shapes. Nothing here depends on how long anything takes."""

import dataclasses
import importlib.machinery
import json
import os
import re
import subprocess
import sys
import types

import pytest
import torch

from ds_moe_npu import MoEConfig
from ds_moe_npu.cli import main
from ds_moe_npu.cli.bench import baselines, launch, machine, measure, report
from ds_moe_npu.cli.bench.cases import (
    AUTOEP,
    BLOCKING,
    CASES,
    FUSED,
    OURS,
    STOCK,
    TRANSFORMERS,
    VENDOR,
    ZENTORCH,
    Case,
    Shape,
    pipelined,
)
from ds_moe_npu.cli.bench.workload import Workload
from ds_moe_npu.cli.model_sizes import read_layer_sizes
from tests.product.commands import ROOT, python
from tests.product.commands import launch as deepspeed
from tests.support import accelerator
from tests.support.ranks import free_port

TINY, TINY_TEXT = Shape(tokens=48, hidden=32, width=24, experts=8, k=3), "48,32,24,8,3"
BASELINES = (STOCK, AUTOEP, TRANSFORMERS)
on_cpu = pytest.mark.skipif(accelerator.device().type != "cpu", reason="what can run depends on the device")


def timed(dense_gflops=100, **milliseconds):
    figures = {name: {"not_run": "absent"} for name in BASELINES}
    for name, ms in milliseconds.items():
        figures[name] = {"ms": ms, "saved_mib": ms / 10, "difference": 0.0, "agrees": True}
    rest = {"threads": 1, "repeats": 3, "imbalance": 1.0, "explain": "", "dense_size": 512}
    return {"dense_gflops": dense_gflops, "contenders": figures, **rest}


def test_ratios_are_against_the_fastest_baseline_that_ran():
    case = Case("x", Shape(tokens=1000, hidden=100, width=50, experts=8, k=2))
    warm, default = timed(2, **{OURS: 100, STOCK: 300, AUTOEP: 150}), timed(2, **{OURS: 100, STOCK: 400})
    results = report.assemble({}, [case], {"x": warm}, {"x": default})
    (row,) = results["cases"]
    assert (row["warm"]["fastest_peer"], row["warm"]["speedup"], row["default"]["speedup"]) == (AUTOEP, 1.5, 4)
    assert row["warm"]["contenders"][OURS]["share_of_dense"] == pytest.approx(0.9)
    text = report.render(results)
    assert f"{TRANSFORMERS}: not run: absent" in text
    assert "dense 2 GFLOP/s per rank at size 512" in text
    assert text.splitlines()[-1].split() == ["x", "2", "of", "3", AUTOEP, "1.50", "4.00", "90%", "0.67"]


def measured_at(gflops):
    """The yardstick's figures on a machine whose clock only `torch.mm` moves."""
    clock = [0.0]

    def product(left, right):
        clock[0] += 2 * left.numel() * right.size(1) / gflops / 1e9

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(measure, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
        patch.setattr(torch, "mm", product)
        workload = Workload.make(Case("x", TINY), accelerator.device())
        measured = measure.measure_case(workload, 1, dict.fromkeys([OURS, *BASELINES], "-"))
    return measured["dense_size"], measured["dense_gflops"]


@pytest.mark.parametrize(("gflops", "size"), [(1, 512), (10, 1024), (100, 2048), (1e5, 2048)])
def test_dense_matmul_shrinks_where_its_product_is_slow(ranks, gflops, size):
    assert ranks(1, measured_at, gflops) == [(size, pytest.approx(gflops))]


def test_hidden_share_and_cost_of_overlap():
    measured = {
        "loopback": timed(**{OURS: 104, BLOCKING: 100}),
        "slow-link": timed(**{OURS: 150, BLOCKING: 300, pipelined(1): 200}),
    }
    for name, ms in ((OURS, 103), (BLOCKING, 100), (pipelined(1), 50)):
        measured["slow-link"]["contenders"][name]["loopback_ms"] = ms
    cases = [CASES["loopback"], dataclasses.replace(CASES["slow-link"], chunks=(1,))]
    results = report.assemble({}, cases, measured, None)
    assert "pipeline with chunks = 1 hides 40% of the exchange" in report.render(results)
    assert results["overlap"].pop("hidden_share_by_chunks") == pytest.approx({"1": 0.4})
    assert results["overlap"].pop("within_noise") == []
    assert results["overlap"] == pytest.approx({"loopback_cost": 0.04, "hidden_share": 0.75})


@pytest.mark.parametrize(("ours", "blocking"), [(78, 200), (120, 90)], ids=["more than all hidden", "nothing to hide"])
def test_impossible_hidden_share_is_put_down_to_noise(ours, blocking):
    measured = timed(**{OURS: ours, BLOCKING: blocking})
    for name in (OURS, BLOCKING):
        measured["contenders"][name]["loopback_ms"] = 100
    results = report.assemble({}, [CASES["slow-link"]], {"slow-link": measured}, None)
    assert (results["overlap"]["hidden_share"], results["overlap"]["within_noise"]) == (None, [OURS])
    assert "lost in the noise" in report.render(results)


def test_default_wins_if_no_setting_is_faster():
    case = Case("x", TINY, ranks=2, chunks=(1,), tuning=True)
    measured = timed(None, **{OURS: 100, BLOCKING: 130, pipelined(1): 101, FUSED: 100, VENDOR: 150})
    results = report.assemble({}, [case], {"x": measured}, None)
    assert f"Best setting: the default; 1.50 times as fast as {VENDOR}." in report.render(results)
    assert MoEConfig.load(results["cases"][0]["warm"]["settings"]) == MoEConfig()


def test_winner_is_the_fastest_setting_with_right_values():
    case = Case("x", TINY, ranks=2, chunks=(1, 2), tuning=True)
    measured = timed(None, **{OURS: 120, BLOCKING: 130, pipelined(1): 50, pipelined(2): 100, VENDOR: 90})
    measured["contenders"][FUSED] = {"not_run": "no such operator"}
    measured["contenders"][pipelined(1)].update(agrees=False, difference=0.5)
    results = report.assemble({}, [case], {"x": measured}, None)
    *_, verdict, _, pasted = report.render(results).splitlines()
    assert json.loads(pasted) == {"moe_npu": {"schedule": "pipelined", "chunks": 2}}
    assert f"1.20 times as fast as the default; 0.90 times as fast as {VENDOR}" in verdict
    assert results["failures"] == [f"on x, {pipelined(1)} differs from the reference by 0.5"]


QWEN = {"hidden_size": 64, "intermediate_size": 999, "moe_intermediate_size": 24, "num_experts": 8}
QWEN["num_experts_per_tok"] = 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_is_read_as_people_save_it(encoding, tmp_path):
    text = json.dumps({"_name_or_path": "modèle", "text_config": QWEN}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert read_layer_sizes(tmp_path) == read_layer_sizes(tmp_path / "config.json")
    assert Shape(5, **read_layer_sizes(tmp_path)) == Shape(5, 64, 24, 8, 2)


def test_config_in_a_code_page_is_refused_with_the_cause(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"name": "modèle", **QWEN}, ensure_ascii=False), "cp1252")
    with pytest.raises(ValueError, match=r"is not valid JSON: 'utf-8' codec.* save the file as UTF-8"):
        read_layer_sizes(tmp_path)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mixtral", (4096, 14336, 8, 2)),
        ("qwen3_moe", (2048, 768, 128, 8)),
        ("deepseek_v3", (7168, 2048, 256, 8)),
        ("gpt_oss", (2880, 2880, 128, 4)),
        ("llama4", (5120, 8192, 16, 1)),
        ("qwen3_omni_moe", (2048, 768, 128, 8)),
        ("ernie4_5_moe", (2560, 1536, 64, 6)),
        ("longcat_flash", (6144, 2048, 512, 12)),
        ("dbrx", (2048, 3584, 4, 1)),
    ],
)
def test_shape_comes_from_what_transformers_saves(family, sizes, tmp_path):
    pytest.importorskip("transformers").AutoConfig.for_model(family).save_pretrained(tmp_path)
    assert Shape(5, **read_layer_sizes(tmp_path)) == Shape(5, *sizes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "config.json cannot be read: No such file"),
        ("", "is not valid JSON"),
        ("[1]", "is not one JSON object"),
        ('{"hidden_size": 64, "num_experts": null}', "describes no model with experts"),
        (json.dumps({**QWEN, "num_experts_per_tok": None}), "sets none of num_experts_per_tok"),
        (json.dumps({**QWEN, "hidden_size": "64"}), 'hidden_size is "64", but it should be a whole number'),
        (json.dumps({**QWEN, "num_experts_per_tok": 9}), "K is 9, more than the 8 experts"),
    ],
)
def test_bad_config_is_refused_in_one_line(text, message, tmp_path, capsys):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    assert main(["bench", "--model", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("sizes", [(32, 8, 3), (16, 64, 8), (256, 1024, 8)], ids=str)
def test_rounding_the_logits_changes_no_route(sizes):
    hidden, experts, k = sizes
    workload = Workload.make(Case("x", Shape(512, hidden, 1, experts, k)), torch.device("cpu"))
    exact = workload.tokens[0].double() @ workload.router.double().T
    assert torch.equal(*(logits.topk(k).indices.sort().values for logits in (exact, exact.bfloat16())))


@on_cpu
def test_a_gpu_that_torch_cannot_use_is_pointed_out(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", None)
    assert machine.idle_device() is None
    (tmp_path / "nvidia-smi").touch(0o755)
    assert "install a CUDA build of torch" in machine.idle_device()


def test_busiest_expert_of_the_skewed_case_gets_six_times_the_mean():
    shape = Shape(tokens=2048, hidden=64, width=8, experts=64, k=8)
    assert 5.5 < Workload.make(CASES["skewed"].resized(shape), torch.device("cpu")).imbalance() < 6.5
    assert Workload.make(CASES["fine"].resized(shape), torch.device("cpu")).imbalance() < 1.3


def measure_with_faulty_baselines():
    build = baselines.build

    def faulty(name, workload):
        layer = build(name, workload)
        if name == STOCK:
            torch.nn.init.zeros_(layer.deepspeed_moe.experts.deepspeed_experts[5].down_proj.weight)
        if name == OURS:  # a right output, and a gradient of the right size with the wrong sign
            layer.deepspeed_moe.experts.deepspeed_experts[2].up_proj.weight.register_hook(torch.neg)
        return layer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(baselines, "build", faulty)
        patch.setattr(measure, "DENSE_SIZES", (128,))
        patch.setitem(sys.modules, "transformers.models.qwen3_moe.modeling_qwen3_moe", None)
        return measure.measure_case(Workload.make(Case("x", TINY), accelerator.device()), repeats=1)


def test_wrong_output_or_gradient_fails_the_run_and_missing_baseline_is_named(ranks):
    (measured,) = ranks(1, measure_with_faulty_baselines)
    results = report.assemble({}, [Case("x", TINY)], {"x": measured}, None)
    assert [failure.partition(" differs")[0] for failure in results["failures"]] == [f"on x, {OURS}", "on x, stock"]
    assert re.search(r"transformers: not run: .*modeling_qwen3_moe", report.render(results))


def measure_with_zentorch(stale):
    """With a stand-in for its operator. A stale one is right only for the first routes that it sees."""
    seen = []

    def fused_moe(output, tokens, gate_up, down, gate_up_bias, down_bias, weights, ids, skip_weighted, activation):
        seen.append(ids.long())
        chosen = seen[0 if stale else -1].repeat(len(ids), 1)[: len(ids)]
        gate, up = torch.einsum("tkfh,th->tkf", gate_up[chosen].float(), tokens.float()).chunk(2, dim=2)
        output.copy_(torch.einsum("tkhf,tkf,tk->th", down[chosen].float(), gate * gate.sigmoid() * up, weights))

    package = types.ModuleType("zentorch")
    package.__spec__ = importlib.machinery.ModuleSpec("zentorch", None)
    operators = types.SimpleNamespace(zentorch_fused_moe=fused_moe, zentorch_flush_moe_weight_cache=seen.clear)
    case = CASES["prefill"].resized(TINY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "zentorch", None)
        assert case.baselines == BASELINES
        patch.setitem(sys.modules, "zentorch", package)
        assert CASES["fine"].baselines == dataclasses.replace(case, ranks=2).baselines == BASELINES
        patch.setattr(torch.ops, "zentorch", operators, raising=False)
        patch.setattr(measure, "DENSE_SIZES", (128,))
        measured = measure.measure_case(Workload.make(case, torch.device("cpu")), 1, dict.fromkeys(BASELINES, "-"))
        return report.assemble({}, [case], {"prefill": measured}, None)


@on_cpu
@pytest.mark.parametrize("stale", [False, True], ids=["right", "stale"])
def test_zentorch_is_a_baseline_where_it_is_installed_and_right(ranks, stale):
    (results,) = ranks(1, measure_with_zentorch, stale)
    warm = results["cases"][0]["warm"]
    assert (results["failures"], warm["repeats"], warm["fastest_peer"]) == ([], 1, None if stale else ZENTORCH)
    assert ("ms" in warm["contenders"][ZENTORCH]) != stale
    assert warm["contenders"][ZENTORCH].get("not_run", "").startswith("its values are wrong") == stale


def measure_with_idle_experts(experts, k):
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    case = Case("x", Shape(1, 32, 24, experts, k), "float32", ranks=size, chunks=(2,), tuning=True)
    measured = measure.measure_case(Workload.make(case, accelerator.device(), rank), 1, {STOCK: "-", AUTOEP: "-"})
    return report.render(report.assemble({}, [case], {"x": measured}, None)), measured["contenders"]


@pytest.mark.parametrize(("size", "experts", "k"), [(1, 8, 2), (2, 2, 1), (2, 16, 1)])
def test_one_token_a_rank_gives_right_values(size, experts, k, ranks):
    text, figures = ranks(size, measure_with_idle_experts, experts, k)[0]
    assert figures[OURS]["agrees"]
    assert figures[VENDOR]["agrees"]
    assert ("no schedule to choose" in text) == (size == 1)


@pytest.mark.slow
@on_cpu
def test_four_ranks_of_the_launcher_choose_settings_for_a_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**QWEN, "hidden_size": 32, "num_experts": 40}))
    words = ["ds_moe_npu", "bench", "--model", tmp_path, "--tokens", 48, "--repeats", 1, "--output", "out.json"]
    printed = deepspeed("--module", *words, ranks=4, cwd=tmp_path).stdout
    (case,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert (case["ranks"], Shape(**case["shape"])) == (4, Shape(48, 32, 24, 40, 2))
    figures = case["warm"]["contenders"]
    assert figures.pop(FUSED)["not_run"].startswith("the layer falls back to pipelined")
    assert list(figures) == [OURS, BLOCKING, *map(pipelined, (1, 2, 4, 8)), STOCK, AUTOEP, VENDOR]
    assert all(each["agrees"] and "ms" in each for each in figures.values())
    (pasted,) = (line for line in printed.splitlines() if line.startswith('{"moe_npu"'))
    assert json.loads(pasted) == case["warm"]["settings"]


# On rank 1 alone, while rank 0 waits in a collective: an error in a first step, and death in a timed one.
FAULTS = """
import os, sys
if os.environ.get("RANK") == "1" and "ds_moe_npu.cli.bench.worker" in sys.orig_argv:
    import torch
    from ds_moe_npu.cli.bench.baselines import _BASELINES, STOCK, VendorLayer

    def no_memory(*_):
        raise torch.OutOfMemoryError("out of memory\\non device 1")

    def failing(workload, build=_BASELINES[STOCK]):
        layer = build(workload)
        layer.forward = no_memory
        return layer

    def once(layer, tokens, forward=VendorLayer.forward):
        VendorLayer.forward = lambda *_: os.kill(os.getpid(), 9)
        return forward(layer, tokens)

    _BASELINES[STOCK], VendorLayer.forward = failing, once
"""


@pytest.mark.slow
@on_cpu
def test_two_ranks_of_torchrun_go_on_without_implementations_that_fail_on_one(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port(), "-m"]
    words = ["ds_moe_npu", "bench", "--json", "--shape", TINY_TEXT, "--repeats", 1, "--chunks", 3]
    printed = python(*torchrun, *words, cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{ROOT}").stdout
    figures = json.loads(printed)["cases"][0]["warm"]["contenders"]
    assert figures[STOCK] == {"not_run": "failed on rank 1: out of memory\non device 1"}
    assert figures[VENDOR] == {"not_run": "failed on rank 1: it was killed (probably for lack of memory)"}
    assert {name for name in figures if "ms" in figures[name]} == {OURS, BLOCKING, pipelined(3), AUTOEP}


def test_a_stalled_turn_is_blamed_on_its_implementation(tmp_path, monkeypatch):
    for name, value in {
        "RANK": 0,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }.items():
        monkeypatch.setenv(name, str(value))
    (tmp_path / "turn-0.json").write_text(json.dumps(["x", STOCK]))
    with launch.launchers_store(1), subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        failure = launch._wait_for_all_ranks({0: worker}, tmp_path, 0, launch.Attempt(0))
    assert (failure.implementation, failure.cause.partition(".")[0]) == (STOCK, "it made no progress for 0 s")


def test_slow_link_without_its_tools_says_what_it_needs(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["bench", "--cases", "slow-link"]) == 1
    assert "slow-link: not run: it needs root, iproute2" in capsys.readouterr().out


def test_slow_link_is_shaped_in_a_namespace_of_its_own():
    show = ["tc", "qdisc", "show", "dev", "lo"]
    try:
        with launch.slow_link() as prefix:
            inside, outside = (subprocess.check_output(command, text=True) for command in (prefix + show, show))
    except launch.NoSlowLinkError as error:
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
def test_results_survive_an_abort_at_shutdown(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, os, sys\nif 'ds_moe_npu.cli.bench.worker' in sys.orig_argv:\n    atexit.register(os.abort)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    case = CASES["fine"].resized(TINY)
    _, results = launch.measure([case], repeats=1, threads=None, timeout_s=300, warm=True)
    assert results["fine"]["contenders"][OURS]["agrees"]


@pytest.mark.slow
@on_cpu
def test_bench_runs_every_baseline_and_its_results_make_a_chart(tmp_path):
    cases = ["skewed", "fine-fp32", "decode-8", "prefill", "loopback", "step-lora"]
    words = ["--cases", *cases, "--shape", TINY_TEXT, "--repeats", 1]
    printed = python("-m", "ds_moe_npu", "bench", "--json", "--warm-only", *words, cwd=tmp_path).stdout
    results = json.loads(printed)
    assert results["machine"]["versions"]["torch"] == torch.__version__
    *layers, step = results["cases"]
    assert [case["shape"]["tokens"] for case in results["cases"]] == [48, 48, 8, 48, 48, 48]
    assert {name for name, each in step["warm"]["contenders"].items() if each["agrees"]} == {OURS, TRANSFORMERS}
    for case in layers:
        agreeing = {name for name, figures in case["warm"]["contenders"].items() if figures.get("agrees")}
        assert agreeing - {ZENTORCH} == ({OURS, *BASELINES} if case["ranks"] == 1 else {OURS, BLOCKING, *BASELINES})
        assert (case["warm"]["contenders"][OURS]["saved_mib"] == 0) == (case["decode"] or case["prefill"])

    (tmp_path / "bench.json").write_text(printed)
    python(ROOT / "benchmarks" / "chart.py", "bench.json", "bench.png", cwd=tmp_path)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
