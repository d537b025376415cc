"""A checkpoint that does not fit is refused with its cause: on all ranks, before anything is loaded."""

import shutil
import warnings

import pytest
import torch

from ds_moe_npu.utils import log
from tests.checkpoint.jobs import Job, command, launch, resume, succeed, train, train_and_save
from tests.checkpoint.test_interrupted import everything
from tests.support.layers import rank

DATA_FIRST = {"use_data_before_expert_parallelism": True}
MODEL, EXPERT = "mp_rank_00_model_states.pt", "layer_1_expert_{}_mp_rank_00_model_states.pt".format
both_writers = pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])


def refusal(engine, root, **options):
    before = everything(engine)
    with pytest.raises((ValueError, FileNotFoundError)) as error:
        engine.load_checkpoint(root, **options)
    assert everything(engine) == before
    return str(error.value)


def save_two_steps(folder, job):
    engine = launch(job, 2)
    for name in ("early", "late"):
        train(engine, steps=1)
        engine.save_checkpoint(folder / name, "t")


def swap(one, other):
    one.rename(spare := one.with_name("spare"))
    other.rename(one)
    spare.rename(other)


def spoil(folder, stage, stock):
    """Copies of the late checkpoint, each with one fault, and what a refusal may say of it."""
    optimizer = f"{'zero_pp' if stage else 'expp'}_rank_{{}}_mp_rank_00_optim_states.pt".format
    by_values = ("do not belong to its weights",) if stock and stage else ()
    causes = {}

    def copy(*said):
        root = shutil.copytree(folder / "late", folder / f"spoilt-{len(causes)}")
        causes[root] = said
        return root / "t"

    for name in (MODEL, EXPERT(3), optimizer(1)):
        (copy(f"{name} is missing") / name).unlink()
        (path := copy(f"{name} is damaged", f"{name} is truncated") / name).write_bytes(path.read_bytes()[:-99])
        if not stock:
            shutil.copy(folder / "early/t" / name, copy("is of another save (step"))
        elif not stage and name == optimizer(1):  # Nothing else of stock's tells its step.
            shutil.copy(folder / "early/t" / name, copy(f"{name} is of step 1"))
    for one, other in ((EXPERT(2), EXPERT(3)), (optimizer(0), optimizer(1))):
        tag = copy("was saved as", "does not hold the weights of", *by_values)
        swap(tag / one, tag / other)
    return causes


def refusals(job, roots):
    engine = launch(job, 2)
    return [refusal(engine, root) for root in roots]


@both_writers
@pytest.mark.parametrize("stage", [0, 2])
def test_files_that_do_not_belong_are_refused(ranks, tmp_path, stage, stock):
    ranks(2, save_two_steps, tmp_path, Job(stage, stock=stock))
    causes = spoil(tmp_path, stage, stock)
    for (root, said), *messages in zip(causes.items(), *ranks(2, refusals, Job(stage), list(causes)), strict=True):
        commands = [("reshard", "--ep-size", 1, "--world-size", 1)]
        commands += [("export",)] if stage or "expp_rank" not in str(messages) else []  # else it reads no such file
        for how in commands:
            status, text = command(*how, root, tmp_path / "out")
            assert status == 1
            messages.append(text)
        for message in messages:
            assert any(cause in message for cause in said), message


def load_elsewhere(root, job, ep_size, cause):
    engine = launch(job, ep_size)
    assert cause in refusal(engine, root)
    if job.stage:
        with pytest.raises(ValueError, match=cause):
            engine.load_checkpoint(root, load_optimizer_states=False)
    assert engine.load_checkpoint(root, load_module_only=True)[0]


@both_writers
@pytest.mark.parametrize("stage", [0, 2])
def test_another_placement_is_refused_unless_it_does_no_harm(ranks, tmp_path, stage, stock):
    root = tmp_path / "saved"
    (*_, expected), *_ = ranks(4, train_and_save, Job(stage, stock=stock, from_file=True), 2, root)
    for ep_size in (1, 4):
        ranks(4, load_elsewhere, root, Job(stage), ep_size, "ds_moe_npu reshard")
    if stage:
        ranks(2, load_elsewhere, root, Job(stage), 2, "has world size 4, but this job has 2")
        ranks(4, load_elsewhere, root, Job(stage, more=DATA_FIRST), 2, "use_data_before_expert_parallelism")
    else:  # whose files go by the rank in the expert-parallel group
        for losses in (*ranks(2, resume, Job(0), 2, root), *ranks(4, resume, Job(0, more=DATA_FIRST), 2, root)):
            assert losses == pytest.approx(expected, rel=1e-5)


def test_resharded_checkpoint_knows_its_placement(ranks, tmp_path):
    ranks(2, train_and_save, Job(2), 2, tmp_path / "saved")
    succeed("reshard", tmp_path / "saved", tmp_path / "out", "--ep-size", 2, "--world-size", 4)
    ranks(4, load_elsewhere, tmp_path / "out", Job(2, more=DATA_FIRST), 2, "is for expert-parallel rank")


def load_from_own_disks(folder):
    engine = launch(Job(2), 2)
    assert engine.load_checkpoint(folder / "nothing") == (None, None)
    assert "the steps are [1, 2]" in refusal(engine, folder / ("early", "late")[rank()])
    assert "latest is missing" in refusal(engine, folder / ("early", "nothing")[rank()])


def test_ranks_that_find_different_checkpoints_raise(ranks, tmp_path):
    ranks(2, save_two_steps, tmp_path, Job(2))
    ranks(2, load_from_own_disks, tmp_path)


def load_with_a_warning(root, job, warning):
    engine = launch(job, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        log.warn_once.cache_clear()
        engine.load_checkpoint(root)
    assert engine.global_steps == 2
    return any(warning in str(each.message) for each in caught)


@pytest.mark.parametrize("name", [MODEL, EXPERT(0)])
def test_file_that_a_script_has_rebuilt_still_loads(ranks, tmp_path, name):
    ranks(2, save_two_steps, tmp_path, Job(0))
    path = tmp_path / "late/t" / name
    torch.save(dict(torch.load(path, weights_only=False)), path)
    assert ranks(2, load_with_a_warning, tmp_path / "late", Job(0), "edited or copied in")[0] == (name != MODEL)


def test_stock_weights_that_differ_from_their_masters_load_with_a_warning(ranks, tmp_path):
    ranks(2, save_two_steps, tmp_path, Job(2, stock=True))
    shutil.copy(tmp_path / "early/t" / EXPERT(3), tmp_path / "late/t")
    assert ranks(2, load_with_a_warning, tmp_path / "late", Job(2), "do not belong to its weights")[0]


def load_on_one_rank(root):
    engine = launch(Job(2), 2)
    if rank() == 1:
        assert engine.load_checkpoint(root, load_module_only=True)[0]


def test_one_rank_alone_can_load_the_weights(ranks, tmp_path):
    ranks(2, save_two_steps, tmp_path, Job(2))
    ranks(2, load_on_one_rank, tmp_path / "late")
