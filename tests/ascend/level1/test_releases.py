"""What differs between CANN releases: the limits of the decode path, and the torch_npu that goes with each."""

import contextlib
import dataclasses
import itertools
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch_npu

from ds_moe_npu import MoeDistributeBuffer
from ds_moe_npu.cli.doctor import Findings, Problem, Report, examine
from ds_moe_npu.decode import ascend, layers
from ds_moe_npu.decode.call import Call, RankRoles
from ds_moe_npu.kernels.ascend import hardware
from tests.ascend.level1.test_decode import launches
from tests.ascend.level1.watch import on_chip
from tests.ascend.models import RELEASES, Refused, distribute
from tests.ascend.stack import ROOT
from tests.decode.cases import Case, round_trip
from tests.decode.test_layers import decoded, fallbacks, layer_of
from tests.support.layers import Gated, rank
from tests.support.ranks import Pool


@contextlib.contextmanager
def machine(chip, release):
    """Only rank 1 has this release. The others have the newest."""
    with on_chip(chip), mock.patch.dict(os.environ, STANDIN_CANN=release if rank() == 1 else RELEASES[-1]):
        yield


def _decoding(release, per_rank):
    """The warning of a layer that has fallen back, or ""."""
    layers._exchanges.clear()
    experts, x = per_rank * dist.get_world_size(), torch.randn(1 + rank() % 2, 32).bfloat16() / 6
    with machine("A2", release), torch.no_grad(), fallbacks() as logged:
        layer = layer_of(expert=lambda: Gated(32, 2), hidden=32, num_experts=experts).bfloat16()
        launches()
        schedule = decoded(layer, x, tolerance=4e-2)
    warning = "".join(message for message in logged if "do not use the decode buffer" in message)
    assert launches() == [int(not warning)] * 2
    assert ("no decode buffer" in schedule) == bool(warning)
    return warning


@pytest.mark.parametrize(
    ("release", "per_rank", "cause"),
    [
        ("", 2, "number of ranks is 2"),
        ("8.3.RC1", 2, "number of ranks is 2"),
        ("8.5.0", 2, "with CANN 8.5.0 takes 16, 32, 64, 128, 256; CANN 9.0.0 or later on all ranks would serve it"),
        ("9.0.0", 256, ""),
        ("9.0.0", 257, "number of experts is 514"),
        ("9.1.0", 257, ""),
    ],
)
def test_two_a2_ranks_decode_or_fall_back_by_their_oldest_release(ranks, release, per_rank, cause):
    for warning in ranks(2, _decoding, release, per_rank):
        assert cause in warning
        assert bool(warning) == bool(cause)


def accepts(check, *arguments):
    try:
        check(*arguments)
    except (ValueError, Refused):
        return False
    return True


@pytest.mark.parametrize("release", ["", *RELEASES])
def test_a2_limits_are_the_models_on_more_ranks_than_run_here(monkeypatch, release):
    monkeypatch.setenv("STANDIN_CANN", release)
    for world, per_rank, mask_dims in itertools.product((8, 12, 16, 32), (16, 17, 24, 25, 32, 33), (0, 1, 2)):
        call = Call(RankRoles(world, world * per_rank), 1, 32, 2, torch.float16)
        wanted = accepts(distribute.check_a2_sizes, world, 1, world * per_rank, mask_dims)
        assert accepts(ascend.checked_limits, "A2", hardware.release_index(), call, mask_dims, 200) == wanted, call
        if mask_dims == 2:
            assert (ascend.refusal("A2", hardware.release_index(), call, 200) == "") == wanted, call


def _hierarchy():
    case = Case(tokens=2, hidden=1024, per_rank=1, uneven=True, mask=1, algorithm="hierarchy")
    needed = MoeDistributeBuffer.required_hccl_buffsize(16, 2, 1024, 16, 2, comm_alg="hierarchy", chip="A3")
    x, ids = torch.ones(1, 1024).half(), torch.tensor([[0, 1]])
    with machine("A3", "9.0.0"), mock.patch.dict(os.environ, HCCL_BUFFSIZE=str(needed)):
        buffer = MoeDistributeBuffer(dist.group.WORLD)
        with pytest.raises(ValueError, match="Set HCCL_BUFFSIZE=409 or more"):
            round_trip(buffer, dataclasses.replace(case, tokens=128))
        with pytest.raises(ValueError, match="same number of tokens, or an x_active_mask"):
            buffer.npu_moe_distribute_dispatch_v2(
                x, ids, 16, expert_scales=ids.float(), global_bs=32, comm_alg="hierarchy"
            )
        round_trip(buffer, case)
    return needed


def test_a3_hierarchy_needs_equal_batches_and_a_buffer_of_its_own_size():
    with contextlib.closing(Pool(16)) as pool:  # so many idle ranks would slow the other tests down
        assert pool.run(_hierarchy) == [405] * 16


@pytest.mark.parametrize(
    ("version", "release"),
    [
        *((name, name) for name in RELEASES),
        ("", "8.3.RC1"),
        ("8.2.RC1", "8.3.RC1"),
        ("8.3.RC2", "8.3.RC1"),
        ("8.5.0.alpha002", "8.5.0"),
        ("9.0.0-beta.2", "9.0.0"),
        ("10.0.0", "9.1.0"),
    ],
)
def test_version_gives_the_limits_of_the_last_release_before_it(monkeypatch, version, release):
    monkeypatch.setenv("STANDIN_CANN", version)
    assert hardware.RELEASES[hardware.release_index()].name == release


def test_manual_installs_the_torch_npu_that_was_built_for_each_release(monkeypatch):
    page = (ROOT / "docs/ascend.md").read_text()
    rows = re.findall(r"^\| (\d\S+) \| `pip install torch==(\S+) torch_npu==(\S+)` \| (.*)\|$", page, re.MULTILINE)
    assert [row[0] for row in rows] == list(RELEASES)
    for (name, torch_version, build, others), release in zip(rows, hardware.RELEASES, strict=True):
        assert (build, *re.findall(r"[\d.]+(?:post\d+)?", others)) == release.torch_npu
        assert torch_version == build.partition(".post")[0]
        monkeypatch.setenv("STANDIN_CANN", name)
        assert [row[2] for row in rows if not hardware.mismatch(row[2])] == [build]
    assert set(re.findall(r"torch_npu==([\w.*]+)", page)) == {row[2] for row in rows}


@pytest.mark.parametrize(("release", "limits_of"), [("8.5.0", "8.5.0"), ("9.1.0", "9.1.0"), ("", "8.3.RC1")])
def test_doctor_shows_the_release_and_flags_a_torch_npu_for_another(monkeypatch, tmp_path, release, limits_of):
    monkeypatch.setenv("STANDIN_CANN", release)
    monkeypatch.setattr(torch_npu, "__version__", "2.7.1.post8+git1234")
    examine.describe_cann(Findings(tmp_path / "findings"))
    report = Report({})
    report.read(tmp_path / "findings")
    assert report.facts["CANN release"] == f"{release or 'unknown'}, with the limits of {limits_of}"
    flagged = [Problem("torch_npu 2.7.1.post8 was built for CANN 9.1.0, but this is CANN 8.5.0.", mock.ANY)]
    assert report.problems == (flagged if release == "8.5.0" else [])
    assert all("torch_npu==2.7.1.post2" in problem.detail for problem in report.problems)
