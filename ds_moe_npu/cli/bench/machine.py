"""The device that a rank runs on, and its description."""

import os
import platform
import shutil
from pathlib import Path
from typing import Any

import deepspeed
import torch
from cpuinfo import get_cpu_info  # type: ignore[import-untyped]
from deepspeed.accelerator import get_accelerator

from ds_moe_npu.utils.private import installed_version, skip_cpu_all_reduce


def join(meeting: Path | torch.distributed.Store, rank: int, ranks: int) -> torch.device:
    """Join the ranks that name the same file, or the launcher's ranks at their store. Returns this rank's device."""
    store, index = meeting, rank
    if isinstance(store, Path):
        store = torch.distributed.FileStore(str(store), ranks)
    else:
        index = int(os.environ["LOCAL_RANK"])
    accelerator = get_accelerator()
    device = torch.device("cpu")
    if accelerator.device_name() != "cpu":
        accelerator.set_device(index)
        device = torch.device(accelerator.device_name(index))
    skip_cpu_all_reduce()
    backend = accelerator.communication_backend_name()
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    return device


def obstacle(ranks: int, slow_link: bool) -> str | None:
    """Why this machine cannot run that many ranks on its accelerator, if it cannot."""
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        return None
    if slow_link:
        return f"{accelerator.device_name()} devices do not talk over the loopback interface"
    if accelerator.device_count() < ranks:
        return (
            f"it needs {ranks} {accelerator.device_name()} devices, and this machine has {accelerator.device_count()}"
        )
    return None


def idle_device() -> str | None:
    """How to get onto the GPU or NPU that this machine seems to have, if the CPU is used instead."""
    if get_accelerator().device_name() != "cpu":
        return None
    for tool, kind, installed, cure in (
        ("nvidia-smi", "a GPU", torch.version.cuda, "install a CUDA build of torch"),
        ("npu-smi", "an NPU", hasattr(torch, "npu"), "install torch_npu, and source CANN's set_env.sh"),
    ):
        if shutil.which(tool):
            if installed:
                cure = "unset DS_ACCELERATOR" if "DS_ACCELERATOR" in os.environ else f"see that {tool} lists it"
            return f"This runs on the CPU, though the machine seems to have {kind}. To use that, {cure}."
    return None


def describe() -> dict[str, Any]:
    device = get_accelerator().device_name()
    if device != "cpu":
        device = getattr(torch, device).get_device_name()
    packages = ("ds_moe_npu", "torch", "deepspeed", "transformers")
    versions = {package: installed_version(package) or "not installed" for package in packages}
    return {
        "device": device,
        "processor": get_cpu_info().get("brand_raw") or platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "versions": {"python": platform.python_version(), **versions},
    }
