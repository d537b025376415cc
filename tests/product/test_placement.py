"""The suite's own placing of ranks, on a mock of a machine with one GPU."""

from unittest import mock

import pytest
import torch

from tests.support import accelerator, placement
from tests.support.ranks import Pool


@pytest.fixture(autouse=True)
def _one_gpu(monkeypatch):
    monkeypatch.setattr(accelerator, "device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(accelerator, "get_accelerator", lambda: mock.Mock(device_count=lambda: 1))


def test_more_ranks_than_devices_are_skipped_with_the_way_out(monkeypatch):
    monkeypatch.delenv(placement.SWITCH, raising=False)
    with pytest.raises(pytest.skip.Exception, match=f"needs 2 devices, or {placement.SWITCH}=1"):
        Pool(2)


def test_the_switch_makes_each_rank_a_host_of_its_own_on_the_first_gpu(monkeypatch):
    monkeypatch.setenv(placement.SWITCH, "1")
    environments = [placement.variables(rank, 4) for rank in range(4)]
    assert {each["LOCAL_RANK"] for each in environments} == {"0"}
    assert len({each["NCCL_HOSTID"] for each in environments}) == 4
