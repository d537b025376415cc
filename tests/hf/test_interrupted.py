"""`hf.save_pretrained` is all or nothing, whenever it is stopped and on whichever rank."""

import errno
import itertools
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel

from ds_moe_npu import convert, hf
from ds_moe_npu.huggingface import gather
from tests.checkpoint.jobs import contents
from tests.hf.models import build, close, logits, reopen, section
from tests.hf.test_lora import with_lora
from tests.support.faults import before_each_change, full_disk, in_a_process, interrupted


def _shown(folder):
    """What a program that opens the folder finds."""
    return {name: digest for name, digest in contents(folder).items() if not name.startswith(".")}


def _save(kind, folder, width):
    """Models of two widths differ in every file."""
    model = build(num_hidden_layers=1, moe_intermediate_size=width, eos_token_id=width)
    if kind == "transformers":
        return lambda: model.save_pretrained(folder)
    with mock.patch.dict(os.environ, WORLD_SIZE="2"):  # An adapter on dense weights is saved by one rank alone.
        convert(model, section(2 if kind == "adapter" else 1))
    if kind == "adapter":
        model.add_adapter(LoraConfig(r=width, target_modules=["q_proj"]))
        return lambda: model.save_pretrained(folder)
    return lambda: hf.save_pretrained(model, folder)


def _stop_at_every_moment(root, fault, earlier):
    folder = root / "model"
    (folder / "logs").mkdir(parents=True)
    for name in ("tokenizer.json", "logs/run.txt"):
        (folder / name).write_text("the user's")
    _save(earlier, folder, 4)()
    old, save = _shown(shutil.copytree(folder, root / "old")), _save(earlier.replace("transformers", "ours"), folder, 6)
    save()
    new, outcomes, opened = contents(folder), [], set()
    assert {name for name in old if old[name] == new.get(name)} == {"tokenizer.json", "logs/run.txt"}
    for moment in itertools.count():
        shutil.rmtree(folder)
        shutil.copytree(root / "old", folder)
        if not interrupted(fault, moment, folder, save):
            return outcomes, opened
        assert _shown(folder) in (old, new), moment
        outcomes.append(is_new := _shown(folder) == new)
        if (folder / "config.json").is_symlink() and is_new not in opened:
            assert reopen(folder).config.moe_intermediate_size == (6 if is_new else 4)
            opened.add(is_new)
        save()
        assert contents(folder) == new
        assert not [path for path in folder.iterdir() if path.is_symlink() or path.name.startswith(".")]


@pytest.mark.parametrize(
    ("fault", "earlier"), [("kill", "transformers"), ("kill", "ours"), ("kill", "adapter"), ("error", "ours")]
)
def test_folder_is_the_old_model_or_the_new_and_the_next_save_clears_up(tmp_path, fault, earlier):
    outcomes, opened = in_a_process(_stop_at_every_moment, tmp_path, fault, earlier)
    assert min(outcomes.count(False), outcomes.count(True)) > 5
    assert (fault, earlier) != ("kill", "ours") or opened == {False, True}


def test_without_links_the_model_is_still_replaced_and_never_mixed(tmp_path):
    _save("transformers", tmp_path, 4)()
    (tmp_path / ".saving-of-the-release").mkdir()
    old, seen, save = _shown(tmp_path), [], _save("ours", tmp_path, 6)
    with (
        mock.patch.object(os, "link", side_effect=OSError(errno.EPERM, "Operation not permitted")),
        before_each_change(tmp_path, lambda *_: seen.append(_shown(tmp_path))),
        pytest.warns(RuntimeWarning, match="does not allow links"),
    ):
        save()
    assert reopen(tmp_path).config.moe_intermediate_size == 6
    opening = [files for files in seen if {"model.safetensors", "model.safetensors.index.json"} & files.keys()]
    assert all(files in (old, _shown(tmp_path)) for files in opening)
    assert not list(tmp_path.glob(".*"))


def test_files_that_are_links_are_replaced_and_their_targets_stay(tmp_path):
    _save("ours", tmp_path / "blobs", 4)()
    before, folder = contents(tmp_path / "blobs"), tmp_path / "snapshot"
    folder.mkdir()
    for name in before:
        (folder / name).symlink_to(f"../blobs/{name}")
    _save("ours", folder, 6)()
    assert reopen(folder).config.moe_intermediate_size == 6
    assert contents(tmp_path / "blobs") == before


def test_an_adapter_in_the_folder_stays_and_earns_a_warning(tmp_path):
    model = with_lora(convert(build(), section(1)))
    model.save_pretrained(tmp_path)
    with pytest.warns(RuntimeWarning, match="also holds an adapter"):
        hf.save_pretrained(model, tmp_path)
    close(logits(PeftModel.from_pretrained(build(), tmp_path)), logits(model))


def _failing(owner, name, nth):
    real, calls = getattr(owner, name), itertools.count()

    def call(*args, **kwargs):
        if next(calls) == nth:
            raise torch.OutOfMemoryError("out of memory")
        return real(*args, **kwargs)

    return mock.patch.object(owner, name, call)


@mock.patch("ds_moe_npu.huggingface.layout.BATCH_BYTES", 2000)  # so that a layer takes several messages
def _fail_on_each_rank(folder):
    model, old = convert(build(), section(2)), contents(folder)
    faults = [
        *((rank, _failing(dist, "all_to_all_single", nth)) for rank in (0, 1) for nth in (0, 3, 11)),
        *((rank, _failing(gather.lora, "pending_updates", 1)) for rank in (0, 1)),
        (1, _failing(gather, "get_accelerator", 1)),
        *((0, before_each_change(folder, lambda n, _, nth=nth: n == nth and full_disk())) for nth in (2, 8, 14)),
    ]
    for victim, fault in faults:
        with pytest.raises((OSError, RuntimeError), match=r"out of memory|No space left"):  # noqa: PT012
            if dist.get_rank() == victim:
                with fault:
                    hf.save_pretrained(model, folder)
            else:
                hf.save_pretrained(model, folder)
        dist.barrier()
        assert contents(folder) == old
        dist.barrier()
    for each in (model, convert(build(), section(4))):
        hf.save_pretrained(each, folder)
        close(reopen(folder).state_dict(), build().state_dict(), atol=0, rtol=0)


def test_all_ranks_raise_with_the_cause_and_can_save_afterwards(ranks, tmp_path):
    _save("transformers", tmp_path, 4)()
    ranks(4, _fail_on_each_rank, tmp_path)
