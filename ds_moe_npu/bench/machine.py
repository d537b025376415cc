"""The device that a rank runs on, and its description."""

import contextlib
import importlib.metadata
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import deepspeed
import torch
from cpuinfo import get_cpu_info  # type: ignore[import-untyped]
from deepspeed.accelerator import get_accelerator


def join(meeting_file: Path, rank: int, ranks: int) -> torch.device:
    """Join the ranks that name the same file, and return this rank's device."""
    accelerator = get_accelerator()
    device = torch.device("cpu")
    if accelerator.device_name() != "cpu":
        accelerator.set_device(rank)
        device = torch.device(accelerator.device_name(rank))
    # Otherwise DeepSpeed spends over a minute compiling a CPU all-reduce that no contender's time depends on.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = accelerator.communication_backend_name()
    torch.distributed.init_process_group(
        backend, store=torch.distributed.FileStore(str(meeting_file), ranks), rank=rank, world_size=ranks
    )
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    return device


@contextlib.contextmanager
def single_rank() -> Iterator[torch.device]:
    """Make this process a job of one rank, with DeepSpeed's chatter on standard error."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        yield join(Path(folder, "meeting"), 0, 1)
        torch.distributed.destroy_process_group()


def obstacle(ranks: int, slow_link: bool) -> str | None:
    """Why this accelerator cannot run such a case, if it cannot."""
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        return None
    if slow_link:
        return f"{accelerator.device_name()} devices do not talk over the loopback interface"
    if accelerator.device_count() < ranks:
        return f"it needs {ranks} devices, and there is {accelerator.device_count()}"
    return None


def describe() -> dict[str, Any]:
    device = get_accelerator().device_name()
    if device != "cpu":
        device = getattr(torch, device).get_device_name()
    packages = ("ds_moe_npu", "torch", "deepspeed", "transformers")
    return {
        "device": device,
        "processor": get_cpu_info().get("brand_raw") or platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "versions": {"python": platform.python_version(), **{package: _version(package) for package in packages}},
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
