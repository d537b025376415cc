"""`save_checkpoint` is stopped at every moment, on either rank. What is loaded afterwards is one whole checkpoint."""

import itertools
import shutil

import pytest
import torch
import torch.distributed as dist

from ds_moe_npu import convert
from ds_moe_npu.checkpoint.format import STAGING
from tests.checkpoint.jobs import Job, command, launch, train
from tests.support.faults import before_each_change, full_disk, kill
from tests.support.layers import rank
from tests.support.placement import loses_a_rank
from tests.support.ranks import Pool
from tests.support.training import Converted, ds_config, start


def everything(engine):
    """The step, the weights and all tensors of the optimizer."""
    state = engine.global_steps, engine.module.state_dict(), engine.optimizer.state_dict()
    leaves = torch.utils._pytree.tree_leaves(state)
    return [leaves[0], *(leaf.tolist() for leaf in leaves if torch.is_tensor(leaf))]


def from_all(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def save_with_a_fault(engine, root, tag, victim, moment, dies):
    """Whether the victim got that far, and this rank's error. Once a job `dies`, no rank changes a file any more."""
    reached, dead = [], root.with_name("dead")

    def act(number, _event):
        if reached == [False]:  # making the flag below
            return
        if (rank(), number) == (victim, moment):
            reached.append(False)
            if dies:
                dead.touch()
            reached.append(True)
            full_disk()
        if dead.exists():
            full_disk()

    try:
        with before_each_change(root, act):
            engine.save_checkpoint(root, tag)
    except OSError as error:
        return any(from_all(bool(reached))), str(error)
    return any(from_all(bool(reached))), None


def stop_at_every_moment(folder, stage, tag, dies):
    engine, reader, root = launch(Job(stage), 2), launch(Job(stage), 2), folder / "saved"
    train(engine, steps=1)
    engine.save_checkpoint(folder / "old", "same")
    old = everything(engine)
    train(engine, steps=1)
    new, steps = everything(engine), set()
    for victim in (0, 1):
        for moment in itertools.count():
            dist.barrier()
            if rank() == 0:
                (folder / "dead").unlink(missing_ok=True)
                shutil.rmtree(root, ignore_errors=True)
                shutil.copytree(folder / "old", root)
            dist.barrier()
            reached, error = save_with_a_fault(engine, root, tag, victim, moment, dies)
            assert len({each is None for each in from_all(error)}) == 1
            assert error is None or "No space left" in error
            reader.load_checkpoint(root)
            assert dies or not list(root.glob("*/.*/*.pt"))
            assert everything(reader) in ((old, new) if error else (new,)), (victim, moment)
            assert len(set(from_all(reader.global_steps))) == 1
            steps.add((bool(error), reader.global_steps))
            if not reached:
                break
            if dies and moment % 4 == 0:
                engine.save_checkpoint(root, tag)
                assert not list(root.rglob(".*"))
    return steps


@pytest.mark.parametrize(("stage", "tag", "dies"), [(2, "same", True), (0, "new", True), (0, "same", False)])
def test_old_or_new_checkpoint_resumes_and_all_ranks_raise(ranks, tmp_path, stage, tag, dies):
    for steps in ranks(2, stop_at_every_moment, tmp_path, stage, tag, dies):
        assert steps >= {(True, 1), (False, 2)}
        assert tag == "new" or (True, 2) in steps


def disk_is_full_under_zero3(root):
    config = ds_config(3)
    engine = start(convert(Converted(), config | {"moe_npu": {"ep_size": 1}}), config)
    engine.save_checkpoint(root, "old")
    for failing in (0, 1):  # the model's file, and the optimizer's
        writes = itertools.count()

        def act(_number, event, writes=writes, failing=failing):
            if (rank(), event) == (1, "write") and next(writes) == failing:
                full_disk()

        with before_each_change(root, act), pytest.raises(OSError, match="No space left"):
            engine.save_checkpoint(root, "new")
    assert engine.load_checkpoint(root)[0].startswith(str(root / "old"))


def test_all_ranks_raise_under_zero3_too(ranks, tmp_path):
    ranks(2, disk_is_full_under_zero3, tmp_path)


def one_node_cannot_mark(folder):
    engine, root = launch(Job(2), 2), folder / f"node{rank()}"
    engine.save_checkpoint(folder / "old", "same")
    shutil.copytree(folder / "old", root)
    (root / "same" / STAGING).mkdir()
    (root / "same" / STAGING / "late.pt").touch()
    if rank() == 0:
        (root / "same" / STAGING / "complete").touch()
    engine.load_checkpoint(root)
    assert (root / "same/late.pt").exists()


def test_mark_on_one_disk_counts_for_all(ranks, tmp_path):
    ranks(2, one_node_cannot_mark, tmp_path)


def killed_while_moving(root):
    engine = launch(Job(2), 2)
    for _ in range(2):
        train(engine, steps=1)
        renames = itertools.count(1)

        def act(_number, event, renames=renames):
            if (rank(), engine.global_steps, event) == (1, 2, "os.rename") and next(renames) == 2:
                kill()

        try:
            with before_each_change(root, act):
                engine.save_checkpoint(root, "same")
        except RuntimeError:
            return everything(engine)
    return None


def load(root):
    engine = launch(Job(2), 2)
    engine.load_checkpoint(root)
    return everything(engine)


@loses_a_rank
def test_rank_that_is_killed_among_its_renames_leaves_a_save_that_loading_finishes(ranks, tmp_path):
    pool = Pool(2)
    try:
        saved, died = pool.run(killed_while_moving, tmp_path / "saved", may_die=[1])
    finally:
        pool.close()
    assert died == "it died"
    assert "cut short while its files were moved in" in command("export", tmp_path / "saved", tmp_path / "out")[1]
    assert ranks(2, load, tmp_path / "saved")[0] == saved
    assert command("export", tmp_path / "saved", tmp_path / "out")[0] == 0


def save_twice(root):
    launch(Job(2, "bf16"), 2).save_checkpoint(root, "same")
    launch(Job(0), 1).save_checkpoint(root, "same", save_latest=False)


def test_save_over_another_jobs_tag_leaves_none_of_its_optimizer_files(ranks, tmp_path):
    ranks(2, save_twice, tmp_path)
    assert [path.name for path in tmp_path.glob("same/*_optim_*")] == ["expp_rank_0_mp_rank_00_optim_states.pt"]
