"""Choosing how the buffer's rows travel."""

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from ds_moe_npu.decode.exchange import Exchange, Unavailable
from ds_moe_npu.decode.host.collectives import Collectives
from ds_moe_npu.decode.host.exchange import HostExchange
from ds_moe_npu.decode.host.shared_memory import SharedMemory
from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.kernels import choose
from ds_moe_npu.log import warn_once


def open_exchange(ep_group: ExpertGroup, plain: bool = False) -> Exchange:
    """The fastest exchange for this group's device; torch.distributed if `plain`. All ranks get the same one."""
    accelerator = get_accelerator()
    on_cpu = dist.get_backend(ep_group.process_group) == "gloo" or accelerator.device_name() == "cpu"
    device = torch.device("cpu" if on_cpu else accelerator.current_device_name())
    collectives = Collectives(ep_group, device)
    if plain:
        return HostExchange(collectives, collectives, "moe_npu.backend is 'torch'")
    backend, reason = choose(device.type)
    if device.type != "npu" and backend.name != "ascend":
        return HostExchange(collectives, SharedMemory(ep_group) if on_cpu else collectives)

    from ds_moe_npu.decode.ascend.exchange import AscendExchange

    try:
        return AscendExchange(collectives, "" if backend.name == "ascend" else reason)
    except Unavailable as error:
        warn_once(f"the decode buffer runs over torch.distributed, which is slower: {error}.")
        return HostExchange(collectives, collectives, str(error))
