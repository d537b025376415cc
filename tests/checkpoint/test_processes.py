"""The commands as processes of their own: killed half way, and measured."""

import itertools
from pathlib import Path

import pytest
import torch

from ds_moe_npu.checkpoint import export, reshard  # noqa: F401 (so that imports are not counted as moments)
from ds_moe_npu.checkpoint.format import MODEL_FILE, NAMES_KEY, ExpertKey, expert_file, unpartitioned_file
from tests.checkpoint.jobs import contents, succeed
from tests.support.faults import in_a_process, interrupted

both_commands = pytest.mark.parametrize(
    "how", [("export",), ("reshard", "--ep-size", 1, "--world-size", 1)], ids=["export", "reshard"]
)


def stop_at_every_moment(fault, how, checkpoint, root):
    before = contents(checkpoint)
    succeed(*how, checkpoint, root / "whole")
    outcomes = []
    for moment in itertools.count():
        final = root / str(moment) / "out"
        final.parent.mkdir()
        if not interrupted(fault, moment, root, succeed, *how, checkpoint, final):
            return outcomes
        assert contents(checkpoint) == before
        outcomes.append(final.exists())
        if not final.exists():
            succeed(*how, checkpoint, final)
            assert list(final.parent.iterdir()) == [final], "the second run did not clear up after the first"
        assert contents(final) == contents(root / "whole")


@both_commands
@pytest.mark.parametrize("fault", ["kill", "error"])
def test_stopped_command_leaves_the_input_whole_and_the_output_complete_or_absent(checkpoint, tmp_path, how, fault):
    appeared = in_a_process(stop_at_every_moment, fault, how, checkpoint, tmp_path)
    assert fault == "error" or appeared == sorted(appeared)  # Some errors do no harm.
    assert appeared.count(False) >= 5
    assert appeared[-1]


def write_large_checkpoint(folder, experts=4, numel=2**22):
    """Stage 0 at `ep_size` 4, with 16 MiB in each weight and moment: 192 MiB in all."""
    folder.mkdir()
    torch.save({"module": {}, "dp_world_size": experts, "num_experts": [experts]}, folder / MODEL_FILE)
    for number in range(experts):
        weight = torch.full((numel,), float(number))
        torch.save({str(ExpertKey("moe.", number, "w")): weight}, folder / expert_file(0, number))
        group = {"moe": True, "name": f"ep_size_{experts}", "params": [0], NAMES_KEY: [str(ExpertKey("moe.", 0, "w"))]}
        saved = {"state": {0: {"exp_avg": weight + 1, "exp_avg_sq": weight + 2}}, "param_groups": [group]}
        torch.save({"optimizer": saved}, folder / unpartitioned_file(number))


def memory_growth(how, small, large, root):
    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    succeed(*how, small, root / "small")
    Path("/proc/self/clear_refs").write_text("5")  # sets the peak to the present size
    before = peak()
    succeed(*how, large, root / "large")
    return peak() - before


@both_commands
def test_memory_does_not_grow_with_the_model(checkpoint, tmp_path, how):
    write_large_checkpoint(tmp_path / "source")
    assert in_a_process(memory_growth, how, checkpoint, tmp_path / "source", tmp_path) < 32 * 2**20
    assert sum(path.stat().st_size for path in (tmp_path / "large").rglob("*")) > 64 * 2**20
