"""The job's timeout, which torch does not pass on to the groups that are made after the first."""

import contextlib
import datetime
import functools
from typing import Any

import torch.distributed as dist

from ds_moe_npu.intercept import replaced
from ds_moe_npu.private import TORCH


def timeout_of(group: dist.ProcessGroup) -> datetime.timedelta:
    options = (backend.options for backend in _backends(group))
    return min((TORCH.get("_timeout", each) for each in options), default=dist.default_pg_timeout)


def inherit_timeout(group: dist.ProcessGroup, parent: dist.ProcessGroup | None = None) -> None:
    """Give `group` the timeout of `parent`, by default the job's."""
    parent = parent or dist.group.WORLD
    assert parent is not None
    timeout = timeout_of(parent)
    if timeout == timeout_of(group):
        return
    for backend in _backends(group):
        if isinstance(backend, dist.ProcessGroupGloo):
            TORCH.get("_set_default_timeout", backend)(timeout)
        else:  # NCCL and HCCL read it for each collective
            TORCH.set("_timeout", backend.options, timeout)


def for_new_groups() -> contextlib.AbstractContextManager[None]:
    """Groups that are made inside start with the job's timeout. On older torch, gloo's cannot be changed afterwards."""
    assert dist.group.WORLD is not None
    return replaced(dist, "new_group", functools.partial(dist.new_group, timeout=timeout_of(dist.group.WORLD)))


def _backends(group: dist.ProcessGroup) -> list[Any]:
    """Those that have a timeout, as MPI does not."""
    backends = []
    for device in TORCH.get("_device_types", group):
        backend = TORCH.get("_get_backend", group)(device)
        with contextlib.suppress(AttributeError, RuntimeError):
            if backend.options is not None:
                backends.append(backend)
    return backends
