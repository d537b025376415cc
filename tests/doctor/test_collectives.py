"""The doctor tries every kind of collective that the package uses."""

import contextlib
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ds_moe_npu.cli.doctor import Result, checks
from ds_moe_npu.cli.doctor.checks import exchange
from ds_moe_npu.dispatch import group
from ds_moe_npu.kernels.portable import TorchBackend
from tests.product.commands import ROOT
from tests.support import accelerator

_COLLECTIVE = r"all_\w+|\w*barrier|broadcast\w*|gather\w*|scatter\w*|reduce\w*|i?send\w*|i?recv\w*|batch_\w+|new_group"


def used():
    """The collectives that the package's source names, outside the doctor."""
    sources = (path.read_text() for path in (ROOT / "ds_moe_npu").rglob("*.py") if "doctor" not in path.parts[-3:])
    return {name for text in sources for name in re.findall(rf"\b(?:dist|distributed|comm)\.({_COLLECTIVE})\b", text)}


def _failures():
    plain = TorchBackend()
    site, failed = checks.Site(accelerator.device(), plain, plain, dist.get_world_size(), dist.get_rank()), set()
    for dtype, tolerance in checks.TOLERANCES.items():
        for each in exchange.checks(site, dtype):
            if checks._judge(site, each, Result(each.name, str(dtype), tolerance)).failure:
                failed.add(each.name)
    return failed


def _untried(names):
    with contextlib.ExitStack() as stack:
        spies = {name: stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in names}
        # The dispatcher has looked this one up already.
        stack.enter_context(mock.patch.object(group, "_all_gather", spies["all_gather_into_tensor"]))
        assert not _failures()
    return {name for name, spy in spies.items() if not spy.called}


def test_every_collective_of_the_package_is_tried(ranks):
    assert used() >= {"all_reduce", "all_to_all_single", "all_gather_object", "new_group"}
    assert ranks(4, _untried, used()) == [set()] * 4


def test_no_collective_makes_a_communicator_for_each_peer():
    """HCCL's take 40 MB each, outside torch's allocator."""
    assert not [name for name in used() if re.search("send|recv", name)]


def _failures_without(name):
    with mock.patch.object(dist, name):
        return _failures()


@pytest.mark.parametrize(("name", "failed"), [("broadcast", "broadcast"), ("all_gather", "all-gather into a list")])
def test_collective_that_does_nothing_is_noticed(ranks, name, failed):
    assert set.union(*ranks(4, _failures_without, name)) == {failed}


def test_failure_keeps_its_whole_cause(device):
    def fail():
        raise RuntimeError("HCCL function error\n" + "details " * 100 + "the cause")

    result = checks._judge(checks.Site(device, None, None, 1, 0), checks.Check("", fail, torch.ones), Result("", "", 0))
    assert result.failure.endswith("the cause")
