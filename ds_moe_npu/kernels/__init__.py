"""The kernels behind the experts: their interface, their derivatives and the back ends. This module chooses one."""

import functools
import importlib

import torch

from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.utils.log import warn_once

# Name: the device type that it serves by default (None: any other), its module and its class.
_BACKENDS = {
    "cpu": ("cpu", "cpu", "CpuBackend"),
    "cuda": ("cuda", "cuda", "CudaBackend"),
    "ascend": ("npu", "ascend", "AscendBackend"),
    "torch": (None, "portable", "TorchBackend"),
}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@functools.cache
def _load(name: str) -> Backend | str:
    """The back end, or the reason why it cannot be had. A failed build is tried once per process."""
    _, module, class_name = _BACKENDS[name]
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), class_name)()
    except (ImportError, RuntimeError) as error:
        return str(error).strip()


def choose(device_type: str, name: str | None = None, dtype: torch.dtype = torch.float32) -> tuple[Backend, str]:
    """The back end for tensors of this device type, and why no faster one runs ("" if there is none).

    A back end asked for by `name` is returned or raises. The default falls back to `torch`, with one warning.
    """
    for native, (served, _, _) in _BACKENDS.items():  # noqa: B007
        if served in (device_type, None):
            break
    wanted = name or native
    if wanted not in (native, "torch"):
        found: Backend | str = f"the tensors are on {device_type!r}"
    elif wanted != "torch" and dtype not in DTYPES:
        found = f"it has no {dtype} kernels"
    else:
        found = _load(wanted)
    if isinstance(found, Backend):
        return found, "" if wanted == native else f"moe_npu.backend is {name!r}"
    if name is not None:
        raise RuntimeError(
            f"moe_npu.backend is {name!r}, which cannot be used: {found.rstrip('.')}. "
            "Remove the key to take the best back end there is."
        )
    reason = f"the {native} back end cannot be used: {found.rstrip('.')}"
    warn_once(f"{reason}. The slower torch back end runs instead.")
    return choose(device_type, "torch")[0], reason


def backend_for(tensor: torch.Tensor, name: str | None = None) -> Backend:
    """The back end that computes with this tensor."""
    return choose(tensor.device.type, name, tensor.dtype)[0]
