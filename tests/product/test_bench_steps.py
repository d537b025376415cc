"""The benchmark's whole training steps, on a tiny model. Nothing here depends on how long anything takes."""

import dataclasses
import sys

import pytest

from ds_moe_npu.cli import main
from ds_moe_npu.cli.bench import launch, report, steps
from ds_moe_npu.cli.bench.cases import AUTOEP, CASES, OURS, PHASES, TRANSFORMERS, TRANSFORMERS_EP, Shape
from tests.support import accelerator

pytest.importorskip("transformers")


def measured(name, absent=None, dropped=(), rates=None, dtype="bfloat16"):
    """The results of a case with one layer. `rates` has the learning rates that differ from the benchmark's."""
    case = CASES[name].resized(Shape(tokens=48, hidden=32, width=24, experts=8, k=3))
    case = dataclasses.replace(case, step=dataclasses.replace(case.step, layers=1), dtype=dtype)
    start = steps.start_engine

    def started(name, *rest):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(steps, "RATE", (rates or {}).get(name, steps.RATE))
            return start(name, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gc.collect", lambda: 0)  # ZeRO's memory reports would take longer than the steps
        patch.setattr(steps, "start_engine", started)
        if absent:
            patch.setitem(sys.modules, absent, None)
        figures = steps.measure_steps(case, accelerator.device(), 1, dict.fromkeys(dropped, "-"))
    return report.assemble({}, [case], {name: figures}, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dropped"), [("step-full", ()), ("step-recomputed", ()), ("step-zero3", (TRANSFORMERS_EP,))]
)
def test_every_implementation_trains_to_the_same_losses(ranks, name, dropped):
    # At this rate, an implementation that did not learn would be far from the others.
    rates = dict.fromkeys((OURS, TRANSFORMERS, AUTOEP, TRANSFORMERS_EP), 0.02)
    results = ranks(2, measured, name, dropped=dropped, rates=rates)[0]
    warm = results["cases"][0]["warm"]
    assert "schedule: pipelined" in warm["explain"]
    for implementation in rates.keys() - dropped:
        figures = warm["contenders"][implementation]
        assert figures["difference"] < 0.01
        assert 0 < sum(figures[f"{phase}_ms"] for phase in PHASES) <= figures["ms"]
    assert warm["speedup"] == warm["contenders"][warm["fastest_peer"]]["ms"] / warm["contenders"][OURS]["ms"]
    assert "forward  backward  optimizer" in report.render(results)


@pytest.mark.slow
def test_in_fp32_no_implementation_rounds_to_bf16(ranks):
    implementations = ranks(2, measured, "step-full", dtype="float32")[0]["cases"][0]["warm"]["contenders"]
    assert len(implementations) == 4
    assert max(figures["difference"] for figures in implementations.values()) < 5e-6


def test_other_losses_fail_the_run_and_a_missing_baseline_is_named(ranks):
    faults = {"absent": "deepspeed.module_inject.auto_ep", "dropped": [TRANSFORMERS_EP], "rates": {OURS: 1.0}}
    results = ranks(2, measured, "step-deep", **faults)[0]
    assert [failure.partition(" differs")[0] for failure in results["failures"]] == [f"on step-deep, {OURS}"]
    assert results["cases"][0]["warm"]["contenders"][AUTOEP]["not_run"].endswith("has no AutoEP")


@pytest.mark.parametrize(("name", "package"), [("step-full", "transformers"), ("step-lora", "peft")])
def test_a_case_without_its_package_says_so(ranks, name, package):
    text = report.render(ranks(2, measured, name, absent=package)[0])
    assert text.startswith(f"{name}: not run: it needs ds_moe_npu[hf]: import of {package} halted")


@pytest.mark.parametrize(
    ("words", "launched", "message"),
    [
        (["--tokens", "300"], None, "cannot cut 300 tokens into sequences"),
        (["--tokens", "1"], None, "cannot cut 1 tokens into sequences"),
        (["--chunks", "2"], None, "--chunks needs several ranks and one layer"),
        ([], 2, "The case step-full starts its own ranks"),
    ],
)
def test_what_a_step_cannot_take_is_refused(words, launched, message, monkeypatch, capsys):
    monkeypatch.setattr("ds_moe_npu.cli.bench.launch.launched_ranks", lambda: launched)
    assert main(["bench", "--cases", "step-full", *words]) == 1
    assert message in capsys.readouterr().err


def selected(monkeypatch, *words):
    """The dtype of each case that these arguments would run."""
    asked = {}

    def note(cases, *_, warm):
        asked.update({case.name: case.dtype for case in cases})
        raise KeyboardInterrupt

    monkeypatch.setattr(launch, "measure", note)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    main(["bench", *words])
    return asked


def test_steps_and_prefill_run_only_when_named(monkeypatch):
    assert CASES.keys() - selected(monkeypatch) == {
        "prefill",
        *(f"step-{name}" for name in ("full", "lora", "recomputed", "zero3", "deep")),
    }


def test_dtype_reaches_layers_and_steps(monkeypatch):
    words = ["--cases", "fine-fp32", "odd", "step-lora"]
    assert list(selected(monkeypatch, *words).values()) == ["float32", "bfloat16", "bfloat16"]
    assert list(selected(monkeypatch, *words, "--dtype", "float32").values()) == ["float32"] * 3
