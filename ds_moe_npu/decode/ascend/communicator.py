"""The HCCL communicators of dispatch and combine v2, whose buffer may carry no other collective."""

import os
import weakref
from typing import NamedTuple

import torch.distributed as dist

from ds_moe_npu.decode.host.collectives import Collectives
from ds_moe_npu.decode.notice import Kind, digest, notice
from ds_moe_npu.dispatch.timeout import inherit_timeout
from ds_moe_npu.kernels.ascend.communicator import communicator_name
from ds_moe_npu.private import TORCH

_DEFAULT_BUFFER_MIB = 200


class Communicator(NamedTuple):
    name: str
    members: list[int]
    buffer_mib: int  # the least among the members


# A communicator holds twice HCCL_BUFFSIZE of device memory, so it serves one owner after another. Destroying it would
# make torch give its name, and so its stale keys in the store, to a later group.
_idle: "weakref.WeakKeyDictionary[dist.ProcessGroup | None, list[Communicator]]" = weakref.WeakKeyDictionary()


def acquire(collectives: Collectives, owner: object) -> Communicator:
    """A communicator of these ranks that is `owner`'s alone for as long as that lives. Only the members call this."""
    group = collectives.ep_group.process_group
    members, idle = dist.get_process_group_ranks(group), _idle.setdefault(dist.group.WORLD, [])
    if members != sorted(members):
        raise ValueError(f"The decode buffer needs a group whose ranks ascend, not {members}.")
    _, buffers, joined, *_ = zip(*collectives.share(notice(Kind.STEP, _buffer_mib(), _groups_joined())), strict=True)
    found = next((each for each in reversed(idle) if each[1:] == (members, min(buffers))), None)
    # An owner may live longer on one rank than on another.
    offers = {each[1] for each in collectives.share(notice(Kind.STEP, digest(found)))}
    if found is not None and len(offers) == 1:
        idle.remove(found)
    else:
        backend = dist.get_backend(group)
        # torch names such a group after its ranks and the number of groups joined, and the names must be equal.
        while _groups_joined() < max(joined):
            dist.new_group([dist.get_rank()], backend=backend, use_local_synchronization=True)
        own = dist.new_group(members, backend=backend, use_local_synchronization=True)
        inherit_timeout(own, group)
        found = Communicator(communicator_name(own), members, min(buffers))
    weakref.finalize(owner, idle.append, found)
    return found


def _buffer_mib() -> int:
    """What HCCL gives a communicator that is created now."""
    setting = os.environ.get("HCCL_BUFFSIZE", "").strip() or str(_DEFAULT_BUFFER_MIB)
    return min(int(setting), 2**31 - 1) if setting.isdecimal() else 0


def _groups_joined() -> int:
    return len(TORCH.get("_world").pg_names)
