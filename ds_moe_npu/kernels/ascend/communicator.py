"""The name by which operators with a collective inside find a group's HCCL communicator."""

import torch
import torch.distributed as dist

from ds_moe_npu.private import TORCH


def communicator_name(group: dist.ProcessGroup) -> str:
    """All members call this, as it creates the communicator if the group has not communicated yet.

    The rank is the global one: early releases of torch_npu choose the device by it.
    """
    hccl = TORCH.get("_get_backend", group)(torch.device("npu"))
    return hccl.get_hccl_comm_name(dist.get_rank(), init_comm=True)
