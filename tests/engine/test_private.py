"""A release of DeepSpeed that lacks a private name, or that no longer calls a method which we wrap."""

import contextlib
import importlib.util
import re
import types
from pathlib import Path
from unittest import mock

import pytest
from deepspeed import DeepSpeedEngine

import ds_moe_npu
from ds_moe_npu.cli.bench import baselines
from ds_moe_npu.cli.bench.cases import OURS, Case, Shape
from ds_moe_npu.cli.bench.workload import Workload
from ds_moe_npu.cli.doctor import Findings, Report, examine
from ds_moe_npu.utils import log
from ds_moe_npu.utils.private import DEEPSPEED, TORCH, MissingNameError, PrivateNames
from tests.support import accelerator
from tests.support.layers import build
from tests.support.training import Model, ds_config, model_of, start, train

BALANCED = {"moe_npu": {"router": {"balance": "bias"}}}


@pytest.mark.parametrize("table", [DEEPSPEED, TORCH], ids=lambda table: table.package)
def test_the_installed_release_is_tested_and_has_every_name(table):
    assert (table.untested, table.missing()) == (None, [])


@pytest.mark.parametrize(
    "use", [r"\b(groups|options)\._[a-z]", r"(from|import) (torch|deepspeed)[\w.]*\._[a-z]", r"\bops\.__"]
)
def test_private_names_are_reached_through_the_tables_alone(use):
    sources = Path(ds_moe_npu.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search(use, path.read_text(encoding="utf-8"))] == []


def test_only_the_missing_name_fails():
    table = PrivateNames(
        "torch", ("2.0", "99"), {"torch": {"_gone": "juggling", "_C": "more"}, "torch.gone": {"_x": ""}}
    )
    assert table.missing() == ["_gone", "_x"]
    assert table.get("_C").__name__ == "torch._C"
    with pytest.raises(MissingNameError, match=r"has no torch\._gone, which .* for juggling\. .* torch: 2\.0 to 99\."):
        table.get("_gone")


@pytest.mark.parametrize(
    ("version", "warnings"), [("2.7.0", 1), ("2.7.1+cpu", 0), ("2.9.0", 0), ("2.13.4", 0), ("2.14.0.dev1", 1)]
)
def test_a_release_outside_the_tested_range_earns_one_warning(recwarn, version, warnings):
    log.warn_once.cache_clear()
    table = PrivateNames("torch", ("2.7.1", "2.13"), {"torch": {"_C": "anything"}})
    table.version = version
    assert table.get("_C") is table.get("_C")
    assert sum(f"torch {version} has not been tested" in str(each.message) for each in recwarn) == warnings


def test_the_doctor_reports_each_table_and_each_missing_name(tmp_path, monkeypatch):
    monkeypatch.delattr(DeepSpeedEngine, "_take_model_step")
    monkeypatch.setattr(TORCH, "untested", "a warning")
    examine.check_private_names(Findings(tmp_path / "findings"))
    report = Report({})
    report.read(tmp_path / "findings")
    assert re.fullmatch(r"missing _take_model_step; \S+ is in the tested range, .+", report.facts["deepspeed names"])
    assert re.fullmatch(r"none missing; \S+ is outside the tested range, .+", report.facts["torch names"])
    for package in ("transformers", "peft"):
        assert (f"{package} names" in report.facts) == bool(importlib.util.find_spec(package))
    (problem,) = report.problems
    assert "_take_model_step, which ds_moe_npu needs for moving balancing biases" in problem.detail


@contextlib.contextmanager
def renamed(name, *, remove):
    """As in a release whose engine calls this method by a new name. The old one is gone, or is left unused."""
    log.warn_once.cache_clear()
    with contextlib.ExitStack() as stack:
        method = vars(DeepSpeedEngine)[name]
        stack.enter_context(mock.patch.object(DeepSpeedEngine, "new_name", method, create=True))
        for caller in vars(DeepSpeedEngine).values():
            caller = getattr(caller, "__wrapped__", caller)
            if isinstance(caller, types.FunctionType) and name in (code := caller.__code__).co_names:
                names = tuple("new_name" if each == name else each for each in code.co_names)
                caller.__code__ = code.replace(co_names=names)
                stack.callback(setattr, caller, "__code__", code)
        if remove:
            delattr(DeepSpeedEngine, name)
            stack.callback(setattr, DeepSpeedEngine, name, method)
        yield rf"{'has no' if remove else 'did not call'} deepspeed\.DeepSpeedEngine\.{name}, .* 0\.16\.9 to "


def step_unseen(remove):
    with renamed("_take_model_step", remove=remove) as message:
        with pytest.warns(RuntimeWarning, match=message):
            losses = train(start(Model(ep_size=2), ds_config(2)))
        engine = start(Model(ep_size=2, config=BALANCED), ds_config(2))
        with pytest.raises(RuntimeError, match=message):
            train(engine, steps=1)
    assert losses == train(start(Model(ep_size=2), ds_config(2)))


@pytest.mark.parametrize("remove", [True, False], ids=["missing", "unused"])
def test_a_bias_that_would_stop_moving_raises_and_other_models_train(ranks, remove):
    ranks(2, step_unseen, remove)


def save_unseen(folder, remove):
    with renamed("_get_non_moe_state_dict", remove=remove) as message:
        engine = start(model_of("converted"), ds_config(2))
        train(engine, steps=1)
        with pytest.raises(RuntimeError, match=message):
            engine.save_checkpoint(folder)


@pytest.mark.parametrize("remove", [True, False], ids=["missing", "unused"])
def test_a_save_that_could_lose_shared_experts_raises(ranks, tmp_path, remove):
    pytest.importorskip("transformers")
    ranks(2, save_unseen, str(tmp_path), remove)
    assert not (tmp_path / "latest").exists()
    assert not list(tmp_path.rglob("*.pt"))


def configure_unseen():
    with renamed("_configure_optimizer", remove=False) as message, pytest.raises(RuntimeError, match=message):
        train(start(model_of("converted"), ds_config(2)), steps=1)


def test_converted_experts_that_the_optimizer_may_lack_raise_at_the_first_step(ranks):
    pytest.importorskip("transformers")
    ranks(2, configure_unseen)


def messages_with_and_without_an_engine():
    counts = []
    workload = Workload.make(Case("x", Shape(4, 8, 8, 2, 1)), accelerator.device())
    for run in (
        lambda: start(Model(ep_size=2), ds_config()),
        lambda: [build(ep_size=2), build(ep_size=2)],
        lambda: baselines.build(OURS, workload),
    ):
        log.inform_once.cache_clear()
        with mock.patch.object(log.logger, "info") as info:
            run()
        counts.append(sum("not by a DeepSpeedEngine" in str(call) for call in info.call_args_list))
    return counts


def test_an_engine_that_is_not_found_is_logged_once_but_not_by_our_bench(ranks):
    assert ranks(2, messages_with_and_without_an_engine) == [[0, 1, 0], [0, 0, 0]]
