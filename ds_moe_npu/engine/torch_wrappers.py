"""Refusing torch's own data parallelism, which takes it that all its ranks hold the same weights.

DistributedDataParallel and FSDP ask a module nothing, and have overwritten it before its first forward pass. So once a
process has experts that are sharded, their constructors first check the parameters that they are to manage.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist
from deepspeed.moe.utils import is_moe_param
from torch import nn

from ds_moe_npu.log import warn_once
from ds_moe_npu.private import DEEPSPEED, TORCH, MissingNameError

# Given a constructor's arguments: the parameters that it would make alike, and the ranks across which.
Managed = tuple[Iterable[nn.Parameter], Iterable[int]]


class Guard:
    """Experts that are sharded hold one. It also takes effect in a process that unpickles them."""

    def __init__(self) -> None:
        _guard_constructors()

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, ()


@functools.cache
def _guard_constructors() -> None:
    from torch.distributed.fsdp import FullyShardedDataParallel

    _guard(nn.parallel.DistributedDataParallel, "DistributedDataParallel", _managed_by_ddp)  # `replicate` makes one
    _guard(FullyShardedDataParallel, "FSDP", _managed_by_fsdp1)
    try:
        _guard(TORCH.get("FSDPParamGroup"), "FSDP", _managed_by_fsdp2)
    except MissingNameError as error:
        warn_once(str(error))


def _guard(wrapper: Any, name: str, managed: Callable[..., Managed]) -> None:
    construct = wrapper.__init__

    @functools.wraps(construct)
    def checked(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(construct).bind(*args, **kwargs)
        # Both the check and the constructor read what is to be ignored.
        call.arguments.update(
            {key: list(value) for key, value in call.arguments.items() if isinstance(value, Iterator)}
        )
        if dist.is_initialized():  # else the constructor says what is missing
            _check(name, *managed(**call.arguments))
        construct(*call.args, **call.kwargs)

    wrapper.__init__ = checked


def _check(wrapper: str, parameters: Iterable[Any], ranks: Iterable[int]) -> None:
    for name in {getattr(weight, "group_name", None) or "ep_size_1" for weight in parameters if is_moe_param(weight)}:
        size = int(name.rpartition("_")[2])
        group = DEEPSPEED.get("_get_expert_data_parallel_group_dict")().get(name)
        replicas = range(dist.get_rank() % size, dist.get_world_size(), size) if group is None else _ranks(group)
        if size > 1 and not set(ranks) <= set(replicas):
            raise ValueError(
                f"moe_npu.ep_size is {size}, so the ranks hold different experts, and {wrapper} would overwrite or "
                "average them as if they were copies. Train with DeepSpeed: call ds_moe_npu.initialize, or give "
                "Trainer deepspeed=<your ds_config>. Or set ep_size to 1."
            )


def _ranks(group: Any, mesh: Any = None) -> list[int]:
    if mesh is not None:
        return mesh.mesh.flatten().tolist()
    if isinstance(group, tuple):  # FSDP shards within the first and replicates across the second
        return [rank for each in group for rank in _ranks(each)]
    return dist.get_process_group_ranks(group or dist.group.WORLD)


def _managed_by_ddp(module: nn.Module, init_sync: bool = True, **given: Any) -> Managed:
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    named = module.named_parameters()
    parameters = [weight for name, weight in named if name not in ignored and (init_sync or weight.requires_grad)]
    return parameters, _ranks(given.get("process_group"), given.get("device_mesh"))


def _managed_by_fsdp1(module: nn.Module, **given: Any) -> Managed:
    from torch.distributed.fsdp import FullyShardedDataParallel

    ignored = {*(given.get("ignored_modules") or ()), *(given.get("ignored_states") or ())}

    def walk(module: nn.Module) -> Iterator[nn.Parameter]:
        if module not in ignored and not isinstance(module, FullyShardedDataParallel):
            yield from (weight for weight in module.parameters(recurse=False) if weight not in ignored)
            for child in module.children():
                yield from walk(child)

    return walk(module), _ranks(given.get("process_group"), given.get("device_mesh"))


def _managed_by_fsdp2(params: list[nn.Parameter], mesh_info: Any, **_: Any) -> Managed:
    return params, _ranks(None, mesh_info.mesh)
