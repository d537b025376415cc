"""`hf.save_pretrained` is all or nothing, whenever it is stopped and on whichever rank."""

import errno
import itertools
import json
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from safetensors.torch import load_file

from ds_moe_npu import convert, hf
from ds_moe_npu.hf import lora, save
from tests.checkpoint.jobs import contents
from tests.hf.models import build, close, logits, reopen, section
from tests.hf.test_lora import with_lora
from tests.support.faults import before_each_change, full_disk, in_a_process, interrupted


def _save(kind, folder, width):
    """Models of two widths differ in their configs and their weights."""
    model = build(num_hidden_layers=1, moe_intermediate_size=width)
    if kind == "transformers":
        return lambda: model.save_pretrained(folder)
    convert(model, section(1))
    return lambda: hf.save_pretrained(model, folder)


def _width(folder):
    """That of the model which transformers finds in the folder. All its weights must be that model's."""
    found = reopen(folder)
    width = found.config.moe_intermediate_size
    close(found.state_dict(), build(num_hidden_layers=1, moe_intermediate_size=width).state_dict(), atol=0, rtol=0)
    return width


def _stop_at_every_moment(root, fault, earlier):
    folder, no_links = root / "model", OSError(errno.EPERM, "Operation not permitted")
    (folder / "logs").mkdir(parents=True)
    for name in ("tokenizer.json", "logs/run.txt"):
        (folder / name).write_text("the user's")
    _save(earlier, folder, 4)()
    shutil.copytree(folder, root / "old")
    save_once, save_again, widths = _save("ours", folder, 6), _save("ours", folder, 8), []
    with mock.patch.object(os, "link", side_effect=no_links), mock.patch.object(os, "symlink", side_effect=no_links):
        for moment in itertools.count():
            shutil.rmtree(folder)
            shutil.copytree(root / "old", folder)
            if not interrupted(fault, moment, folder, save_once):
                return widths
            widths.append(_width(folder))
            save_again()
            assert _width(folder) == 8
            index = json.loads((folder / "model.safetensors.index.json").read_text())
            others = {"config.json", "generation_config.json", "model.safetensors.index.json", "tokenizer.json", "logs"}
            assert set(os.listdir(folder)) == others | set(index["weight_map"].values())
            assert "transformers_weights" not in (folder / "config.json").read_text()
            assert (folder / "logs/run.txt").read_text() == "the user's"


@pytest.mark.parametrize(("fault", "earlier"), [("kill", "ours"), ("error", "transformers")])
def test_folder_is_the_old_model_or_the_new_and_the_next_save_clears_up(tmp_path, fault, earlier):
    widths = in_a_process(_stop_at_every_moment, tmp_path, fault, earlier)
    assert min(widths.count(4), widths.count(6)) > 5


def test_files_that_are_links_are_replaced_and_their_targets_stay(tmp_path):
    _save("ours", tmp_path / "blobs", 4)()
    before, folder = contents(tmp_path / "blobs"), tmp_path / "snapshot"
    folder.mkdir()
    for name in before:
        (folder / name).symlink_to(f"../blobs/{name}")
    _save("ours", folder, 6)()
    assert reopen(folder).config.moe_intermediate_size == 6
    assert contents(tmp_path / "blobs") == before


@pytest.mark.parametrize(
    "earlier",
    ["model.safetensors", "model-00001-of-000163.safetensors", "model.safetensors-00001-of-00014.safetensors"],
    ids=["one file", "as DeepSeek-V3", "as Qwen3.5"],
)
def test_each_save_leaves_only_its_own_weights_for_a_tool_that_reads_every_file(tmp_path, earlier):
    _save("transformers", tmp_path, 4)()
    (tmp_path / "model.safetensors").rename(tmp_path / earlier)
    for width in (6, 8, 10):
        _save("ours", tmp_path, width)()
        assert _width(tmp_path) == width
        index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
        found = [(key, file.name) for file in tmp_path.glob("*.safetensors") for key in load_file(file)]
        assert sorted(found) == sorted(index["weight_map"].items())


def test_weights_under_another_name_stay_and_earn_a_warning(tmp_path):
    (tmp_path / "consolidated.safetensors").write_text("the user's")
    with pytest.warns(RuntimeWarning, match=r"also holds consolidated\.safetensors"):
        _save("ours", tmp_path, 4)()
    assert (tmp_path / "consolidated.safetensors").read_text() == "the user's"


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


@mock.patch("ds_moe_npu.hf.layout.BATCH_BYTES", 2000)  # so that a layer takes several messages
def _fail_on_each_rank(folder):
    model, old = convert(build(), section(2)), contents(folder)
    faults = [
        *((rank, _failing(dist, "all_to_all_single", nth)) for rank in (0, 1) for nth in (0, 3, 11)),
        *((rank, _failing(lora, "pending_deltas", 1)) for rank in (0, 1)),
        (1, _failing(save, "get_accelerator", 1)),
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
