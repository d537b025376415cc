"""What the release wrote still opens, and training from it goes the same way."""

import json
from pathlib import Path

import pytest
from peft import PeftModel

import ds_moe_npu
from tests.release import jobs
from tests.support import accelerator

STORED = Path(__file__).with_name("0.1.0")
WITH_ADAPTER = "lora-zero1-ready"


def expected(name, key):
    return [pytest.approx(rank[key], abs=5e-5) for rank in json.loads((STORED / name / "expected.json").read_text())]


def _resume(name, **options):
    job = jobs.JOBS[name]
    engine = jobs.start(job, seed=1)
    if job.adapters_only:
        options["load_module_strict"] = False
    engine.load_checkpoint(str(STORED / name), **options)
    return jobs.train(engine, jobs.SAVED_AT, jobs.FOLLOWING)


@pytest.mark.parametrize("name", jobs.JOBS)
def test_checkpoint_resumes_with_the_recorded_losses(ranks, name):
    assert ranks(2, _resume, name) == expected(name, "losses")


def test_the_losses_depend_on_the_stored_optimizer_state(ranks):
    assert ranks(2, _resume, "balanced-zero0", load_optimizer_states=False) != expected("balanced-zero0", "losses")


def _open_adapter(converted):
    job = jobs.JOBS[WITH_ADAPTER]
    model = jobs.pretrained(job.model).to(accelerator.device())
    if converted:
        model = ds_moe_npu.convert(model, jobs.ds_config(job))
    return jobs.logits(PeftModel.from_pretrained(model, STORED / WITH_ADAPTER / "adapter"))


@pytest.mark.parametrize("converted", [True, False], ids=["converted", "plain"])
def test_adapter_gives_the_recorded_logits(ranks, converted):
    assert ranks(2, _open_adapter, converted) == expected(WITH_ADAPTER, "logits")
