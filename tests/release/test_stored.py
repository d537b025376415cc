"""What each release wrote still opens, and training from it goes the same way."""

import json
import re
from pathlib import Path

import pytest
from peft import PeftModel
from safetensors.torch import load_file

import ds_moe_npu
from tests.checkpoint.jobs import succeed
from tests.release import jobs
from tests.support import accelerator

HERE = Path(__file__).parent
STORED = sorted(str(file.parent.relative_to(HERE)) for file in HERE.glob("*/*/expected.json"))  # release/job


def job_of(name):
    return jobs.JOBS[Path(name).name]


TO_MIGRATE = [name for name in STORED if job_of(name).model != "balanced" and not name.startswith("format2")]


def expected(name, key):
    return [pytest.approx(rank[key], abs=5e-5) for rank in json.loads((HERE / name / "expected.json").read_text())]


def first_losses(name):
    """These depend on the stored weights alone."""
    return pytest.approx(
        [rank["losses"][0] for rank in json.loads((HERE / name / "expected.json").read_text())], abs=5e-5
    )


def _resume(name, folder=None, **options):
    job = job_of(name)
    engine = jobs.start(job, seed=1)
    if job.adapters_only:
        options["load_module_strict"] = False
    engine.load_checkpoint(str(folder or HERE / name), **options)
    return jobs.train(engine, jobs.SAVED_AT, jobs.FOLLOWING)


@pytest.mark.parametrize("name", [name for name in STORED if name not in TO_MIGRATE])
def test_checkpoint_resumes_with_the_recorded_losses(ranks, name):
    assert ranks(2, _resume, name) == expected(name, "losses")


def _advice(name):
    """The command that the refusal names."""
    with pytest.raises(ValueError, match="has format 1") as refusal:
        _resume(name)
    return re.search("`ds_moe_npu (.*)`", str(refusal.value))[1].split()


@pytest.mark.parametrize("name", TO_MIGRATE)
def test_format_1_of_a_converted_model_resumes_after_the_command_that_it_names(ranks, tmp_path, name):
    succeed(*(tmp_path if word == "NEW_DIR" else word for word in ranks(2, _advice, name)[0]))
    assert ranks(2, _resume, name, tmp_path) == expected(name, "losses")


@pytest.mark.parametrize("name", [name for name in TO_MIGRATE if job_of(name).stage < 3])
def test_format_1_weights_alone_load_without_migration(ranks, name):
    assert [losses[0] for losses in ranks(2, _resume, name, load_module_only=True)] == first_losses(name)


@pytest.mark.parametrize("name", [name for name in STORED if job_of(name).model != "balanced"])
def test_converted_model_is_exported_under_the_names_of_the_unconverted_model(tmp_path, name):
    succeed("export", HERE / name, tmp_path)
    job = job_of(name)
    model = jobs.pretrained(job.model, 0 if job.adapters_only else 1)
    model = jobs.adapted(model) if job.lora else model
    result = model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=not job.adapters_only)
    assert not result.unexpected_keys
    losses = [model(**jobs.batch(100 * jobs.SAVED_AT + rank, "cpu")).loss.item() for rank in range(2)]
    assert losses == first_losses(name)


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
