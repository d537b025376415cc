"""torch_npu's dispatch and combine v2 on a communicator of their own, and the experts that run between them."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_moe_npu.backends.ascend import matmul
from ds_moe_npu.backends.ascend.communicator import communicator_name
from ds_moe_npu.backends.interface import Backend
from ds_moe_npu.backends.values import MLP, Groups

_DEFAULT_BUFFER_MIB = 200


def buffer_mib() -> int:
    """What HCCL gives a communicator that is created now."""
    setting = os.environ.get("HCCL_BUFFSIZE", "").strip() or str(_DEFAULT_BUFFER_MIB)
    return min(int(setting), 2**31 - 1) if setting.isdecimal() else 0


def groups_joined() -> int:
    return len(dist.distributed_c10d._world.pg_names)


class Communicator:
    """The ranks of `group` in a group of their own: the operators' buffer may carry no other collective.

    Only the members construct it. `most_joined` is the largest `groups_joined()` among them.
    """

    def __init__(self, group: dist.ProcessGroup, most_joined: int) -> None:
        backend = dist.get_backend(group)
        # torch names such a group after its ranks and the number of groups joined, and the names must be equal.
        while groups_joined() < most_joined:
            dist.new_group([dist.get_rank()], backend=backend, use_local_synchronization=True)
        members = dist.get_process_group_ranks(group)
        if members != sorted(members):
            raise ValueError(f"The decode buffer needs a group whose ranks ascend, not {members}.")
        self.group = dist.new_group(members, backend=backend, use_local_synchronization=True)
        self.name = communicator_name(self.group)
        self._identity = self.name, len(members), dist.get_rank(self.group)

    def dispatch(self, x: Tensor, ids: Tensor, experts: int, **keywords: Any) -> tuple[Tensor, ...]:
        """The operator's outputs, without `tp_recv_counts`."""
        operator = torch.ops.npu.npu_moe_distribute_dispatch_v2
        *outputs, _, expand_scales = operator(x, ids, *self._identity, experts, **keywords)
        return *outputs, expand_scales

    def combine(self, *tensors: Tensor, experts: int, **keywords: Any) -> Tensor:
        return torch.ops.npu.npu_moe_distribute_combine_v2(*tensors, *self._identity, experts, **keywords)


def fits_one_call(mlp: MLP) -> bool:
    """Whether each projection of these experts is one call of the grouped matmul."""
    widest = max(max(projection.weight[0].shape) for projection in (*mlp.ups, mlp.down))
    return 1 < len(mlp.down.weight) <= matmul.MOST_LISTED_WEIGHTS and widest <= matmul.MOST_WIDTH


def run_experts(backend: Backend, mlp: MLP, rows: Tensor, counts: Tensor) -> Tensor:
    """The results of such experts for the first `counts.sum()` of `rows`. The host never learns the counts."""
    # Within one call, the host's sizes only say which rows to hand over. The kernel goes by `counts`.
    groups = Groups((rows.shape[0], *[0] * (len(counts) - 1)), counts)
    return mlp.run(rows, groups, lambda *operands: matmul.grouped_matmul(*operands, False), backend.activate).rows
