"""Which device each rank gets. By default it has its own. With `SWITCH` set to 1, all ranks share the first GPU."""

import os

import pytest

from tests.support import accelerator

SWITCH = "DS_MOE_NPU_TEST_ONE_DEVICE"


def shares_one_device():
    return os.environ.get(SWITCH) == "1" and accelerator.device().type not in ("cpu", "npu")


def variables(rank, ranks_per_node):
    """The environment variables that put this rank on its device."""
    if not shares_one_device():
        return {"LOCAL_RANK": str(rank % ranks_per_node), "LOCAL_SIZE": str(ranks_per_node)}
    # NCCL refuses two ranks of one host on one GPU, so each rank poses as a host of its own.
    return {"LOCAL_RANK": "0", "LOCAL_SIZE": "1", "NCCL_HOSTID": f"rank-{rank}", "NCCL_SOCKET_IFNAME": "lo"}


def require_ranks(count):
    """Skip the test unless each of `count` ranks can have a device."""
    if not (shares_one_device() or accelerator.has_devices(count)):
        pytest.skip(f"needs {count} devices, or {SWITCH}=1 to put all ranks on one GPU")


def cpu_only(reason):
    """A mark that skips the test on an accelerator."""
    return pytest.mark.skipif(accelerator.device().type != "cpu", reason=reason)


loses_a_rank = cpu_only("when a peer is lost or late, gloo raises, but NCCL ends the process")
