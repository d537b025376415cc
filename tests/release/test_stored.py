"""What each release wrote still opens, and training from it goes the same way."""

import json
from pathlib import Path

import pytest
from peft import PeftModel

import ds_moe_npu
from tests.release import jobs
from tests.support import accelerator

HERE = Path(__file__).parent
STORED = sorted(str(file.parent.relative_to(HERE)) for file in HERE.glob("*/*/expected.json"))  # release/job


def job_of(name):
    return jobs.JOBS[Path(name).name]


def expected(name, key):
    return [pytest.approx(rank[key], abs=5e-5) for rank in json.loads((HERE / name / "expected.json").read_text())]


def _resume(name, **options):
    job = job_of(name)
    engine = jobs.start(job, seed=1)
    if job.adapters_only:
        options["load_module_strict"] = False
    engine.load_checkpoint(str(HERE / name), **options)
    return jobs.train(engine, jobs.SAVED_AT, jobs.FOLLOWING)


@pytest.mark.parametrize("name", STORED)
def test_checkpoint_resumes_with_the_recorded_losses(ranks, name):
    assert ranks(2, _resume, name) == expected(name, "losses")


def test_the_losses_depend_on_the_stored_optimizer_state(ranks):
    name = "0.1.0/balanced-zero0"
    assert ranks(2, _resume, name, load_optimizer_states=False) != expected(name, "losses")


def _open_adapter(name, converted):
    job = job_of(name)
    model = jobs.pretrained(job.model).to(accelerator.device())
    if converted:
        model = ds_moe_npu.convert(model, jobs.ds_config(job))
    return jobs.logits(PeftModel.from_pretrained(model, HERE / name / "adapter"))


@pytest.mark.parametrize("converted", [True, False], ids=["converted", "plain"])
@pytest.mark.parametrize("name", [name for name in STORED if job_of(name).adapters_only])
def test_adapter_gives_the_recorded_logits(ranks, name, converted):
    assert ranks(2, _open_adapter, name, converted) == expected(name, "logits")
