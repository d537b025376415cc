"""Finding the checkpoint, refusing bad input, and leaving nothing behind."""

import argparse
import errno
import fcntl
import json
import os
import shutil
import zipfile
from unittest import mock

import numpy
import pytest
import torch
from safetensors.torch import load_file

from ds_moe_npu.checkpoint import export, stored
from ds_moe_npu.utils import atomic_write
from tests.checkpoint.jobs import FORMAT_1, command, contents, succeed

TAG, MODEL = "global_step2", "mp_rank_00_model_states.pt"
EXPERT, ZERO = "layer_1_expert_2_mp_rank_00_model_states.pt", "zero_pp_rank_1_mp_rank_00_optim_states.pt"
RESHARD = ("reshard", "--ep-size", 1, "--world-size", 2)
both_commands = pytest.mark.parametrize("how", [("export",), RESHARD], ids=["export", "reshard"])


def refusal(how, checkpoint, *more, to="out"):
    """The last line of a failure that has changed nothing."""
    root = checkpoint.parent
    before = contents(root), sorted(root.rglob("*"))
    status, text = command(*how, checkpoint, root / to, *more)
    assert status == 1
    assert (contents(root), sorted(root.rglob("*"))) == before
    return text.splitlines()[-1]


def edit(path, change):
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-200]),
    "does not hold": lambda path: torch.save({}, path),
    "old format": lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
}


@both_commands
@pytest.mark.parametrize("file", [EXPERT, ZERO, MODEL])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_file_is_named_and_nothing_is_written(checkpoint, how, file, damage):
    DAMAGE[damage](checkpoint / TAG / file)
    message = refusal(how, checkpoint)
    assert damage in message.partition(file)[2]


@both_commands
def test_expert_file_under_another_number_is_named(checkpoint, how):
    shutil.copy(checkpoint / TAG / EXPERT.replace("_2_", "_3_"), checkpoint / TAG / EXPERT)
    assert EXPERT in refusal(how, checkpoint)


@both_commands
def test_optimizer_state_of_other_experts_is_noticed(checkpoint, how):
    shutil.copy(checkpoint / TAG / ZERO.replace("rank_1", "rank_0"), checkpoint / TAG / ZERO)
    assert "do not belong to its weights" in refusal(how, checkpoint)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@both_commands
@pytest.mark.parametrize("file", [EXPERT, ZERO, MODEL])
def test_code_in_a_checkpoint_is_not_run(checkpoint, how, file):
    edit(checkpoint / TAG / file, lambda state: state.update(extra=MakesAFolder(checkpoint / "ran")))
    status, text = command(*how, checkpoint, checkpoint.parent / "out")
    assert status == (file == EXPERT), text  # which holds nothing but weights
    assert not (checkpoint / "ran").exists()


def test_usual_client_state_survives_resharding(checkpoint, tmp_path):
    extra = {"args": argparse.Namespace(lr=0.1, mask=torch.ones(2)), "seen": {3}, "numpy": numpy.arange(3, dtype="u4")}
    edit(checkpoint / TAG / MODEL, lambda state: state.update(extra, best=numpy.float32(0.5), none=torch.empty(0, 2)))
    succeed(*RESHARD, checkpoint, tmp_path / "out")
    state = torch.load(tmp_path / "out" / TAG / MODEL, weights_only=False, mmap=True)
    assert (state["args"].lr, state["args"].mask.tolist(), state["seen"], state["best"]) == (0.1, [1, 1], {3}, 0.5)
    assert (state["numpy"].tolist(), state["none"].shape) == ([0, 1, 2], (0, 2))
    assert all(tensor.data_ptr() % 64 == 0 for tensor in state["module"].values())
    with zipfile.ZipFile(tmp_path / "out" / TAG / MODEL) as archive:
        assert archive.testzip() is None


@both_commands
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("ZeRO stage 3", "zero_pp_rank_0_mp_rank_00_model_states.pt"),
        ("AutoEP", {"ds_autoep_layers": [{"moe_layer_id": 0}]}),
        ("no MoE layer", {"num_experts": []}),
        ("format 3", {"ds_moe_npu_format": 3}),
    ],
)
def test_other_layout_is_refused_by_name(checkpoint, how, name, change):
    if isinstance(change, str):
        (checkpoint / TAG / MODEL).rename(checkpoint / TAG / change)
    else:
        edit(checkpoint / TAG / MODEL, lambda state: state.update(change))
    assert name in refusal(how, checkpoint).partition(TAG)[2]


@pytest.mark.parametrize(("ep_size", "world_size"), [(3, 3), (4, 2), (8, 8), (0, 2), (-1, 2)])
def test_impossible_ep_size_is_refused_with_the_possible_ones(checkpoint, ep_size, world_size):
    message = refusal(("reshard", "--ep-size", ep_size, "--world-size", world_size), checkpoint)
    assert f"--ep-size is {ep_size}" in message
    assert "Use 1" in message


@pytest.mark.parametrize("world_size", [0, 10**9])
def test_impossible_world_size_is_refused(checkpoint, world_size):
    assert "from 1 to 65536" in refusal(("reshard", "--ep-size", 1, "--world-size", world_size), checkpoint)


@both_commands
def test_output_never_replaces_anything(checkpoint, tmp_path, how):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes").write_text("mine")
    (tmp_path / "link").symlink_to(checkpoint)
    for name in ("out", "out/notes"):
        assert "never overwritten" in refusal(how, checkpoint, to=name)
    for name in ("checkpoint", "checkpoint/new", "link/new"):
        assert "would change the checkpoint" in refusal(how, checkpoint, to=name)


@both_commands
def test_second_writer_of_one_output_is_refused(checkpoint, tmp_path, how):
    with atomic_write.staged(tmp_path / "out"):
        assert "Another command is writing" in refusal(how, checkpoint)


def test_file_system_without_locks_is_written_with_a_warning_after_a_kill(checkpoint, tmp_path):
    (tmp_path / ".out.partial/new").mkdir(parents=True)
    (tmp_path / ".out.partial/lock").write_text("of a killed run")
    no_locks = mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    with no_locks, pytest.warns(RuntimeWarning, match="cannot be locked"):
        succeed("export", checkpoint, tmp_path / "out")
    assert not (tmp_path / ".out.partial").exists()


@both_commands
def test_full_disk_leaves_nothing(checkpoint, how):
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert "No space left" in refusal(how, checkpoint)


def test_tag_comes_from_the_flag_or_latest_or_the_folder(checkpoint, tmp_path):
    assert "Use --tag with one of: global_step2" in refusal(RESHARD, checkpoint, "--tag", "other")
    assert "leads out of" in refusal(RESHARD, checkpoint, "--tag", f"../checkpoint/{TAG}")
    (checkpoint / "latest").write_text(f"{TAG}\r\n")
    succeed(*RESHARD, checkpoint, tmp_path / "a")
    (checkpoint / "latest").unlink()
    assert "no file 'latest'" in refusal(RESHARD, checkpoint)
    succeed(*RESHARD, checkpoint, tmp_path / "b", "--tag", TAG)
    succeed(*RESHARD, checkpoint / TAG, tmp_path / "new/c é")
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "new/c é")


def test_checkpoint_without_optimizer_files_exports_and_says_so(checkpoint, tmp_path):
    for path in checkpoint.glob("*/zero_*"):
        path.unlink()
    assert "no optimizer state" in refusal(RESHARD, checkpoint)
    assert "there are no master weights" in succeed("export", checkpoint, tmp_path / "out")
    expected = load_file(FORMAT_1 / "exported/model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected, rtol=0, atol=0)


def test_large_export_is_sharded_with_an_index_and_shows_progress(checkpoint, tmp_path):
    with mock.patch.object(export, "SHARD_BYTES", 2000), mock.patch.object(stored, "CHUNK_BYTES", 24):
        assert "100%" in succeed("export", checkpoint, tmp_path / "out")
    files = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 2
    exported = {name: load_file(tmp_path / "out" / file)[name] for name, file in files.items()}
    torch.testing.assert_close(exported, load_file(FORMAT_1 / "exported/model.safetensors"), rtol=0, atol=0)


def test_buffers_of_any_dtype_and_stride_are_exported(checkpoint, tmp_path):
    buffers = {
        "flags": torch.tensor([True, False, True]),
        "count": torch.tensor(5),
        "transposed": torch.arange(6, dtype=torch.bfloat16).view(2, 3).t(),
        "view": torch.arange(9.0, dtype=torch.float64)[4:7],
        "nothing": torch.empty(0, 3),
    }
    edit(checkpoint / TAG / MODEL, lambda state: state["module"].update(buffers))
    succeed("export", checkpoint, tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    torch.testing.assert_close({name: exported[name] for name in buffers}, buffers, rtol=0, atol=0)
