"""One rank of the benchmark. `launch.py` starts it with a folder that holds the job."""

import contextlib
import functools
import importlib.metadata
import json
import os
import platform
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import deepspeed
import torch
from cpuinfo import get_cpu_info  # type: ignore[import-untyped]
from deepspeed.accelerator import get_accelerator

from ds_moe_npu.cli.bench import launch
from ds_moe_npu.cli.bench.cases import Case
from ds_moe_npu.cli.bench.launch import POLL_S
from ds_moe_npu.utils.log import inform_once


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
    # Otherwise DeepSpeed spends over a minute compiling a CPU all-reduce that no contender's time depends on.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = accelerator.communication_backend_name()
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    return device


def join_launched() -> None:
    """For a script that the launcher has started. CPU ranks share out the machine's threads."""
    if get_accelerator().device_name() == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which takes over a minute to compile
        torch.set_num_threads(max(torch.get_num_threads() // int(os.environ.get("LOCAL_SIZE", "1")), 1))
    else:
        get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.init_distributed(verbose=False)


@contextlib.contextmanager
def single_rank() -> Iterator[torch.device]:
    """Make this process a job of one rank, with DeepSpeed's chatter on standard error."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        yield join(Path(folder, "meeting"), 0, 1)
        torch.distributed.destroy_process_group()


def device_obstacle(ranks: int, slow_link: bool) -> str | None:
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


def _run(folder: Path, rank: int) -> None:
    # Imported here, so that a broken installation is reported like any other failure.
    import torch

    pass
    from ds_moe_npu.cli.bench.measure import measure_case
    from ds_moe_npu.cli.bench.steps import measure_steps
    from ds_moe_npu.cli.bench.workload import Workload

    job = json.loads((folder / "job.json").read_text())
    cases = [Case.from_json(fields) for fields in job["cases"]]
    ranks, launched = cases[0].ranks, cases[0].tuning
    local_ranks = launch.local_ranks() if launched else ranks
    if advice := idle_device():
        inform_once(advice)
    if obstacle := device_obstacle(local_ranks, cases[0].slow_link):
        if launched:
            raise RuntimeError(obstacle)
        results = {case.name: {"not_run": obstacle} for case in cases}
    else:
        device = join(launch.Attempt(job["attempt"]).store if launched else folder / "meeting", rank, ranks)
        # A launcher that sets this variable has shared out the threads already.
        if job["threads"] or not (launched and "OMP_NUM_THREADS" in os.environ):
            torch.set_num_threads(max((job["threads"] or torch.get_num_threads()) // local_ranks, 1))
        results = {}
        for case in cases:
            inform_once(f"measuring {case.name} on {device.type}, {'warm' if job['warm'] else 'default'} allocator")
            announce = functools.partial(_announce, folder / f"turn-{rank}.json", case)
            dropped = job["dropped"][case.name]
            if case.step:
                results[case.name] = measure_steps(case, device, job["repeats"], dropped, announce)
            else:
                results[case.name] = measure_case(Workload.make(case, device, rank), job["repeats"], dropped, announce)
        torch.distributed.destroy_process_group()
    if rank == 0:
        (folder / "results.json").write_text(json.dumps([describe(), results]))


def _announce(file: Path, case: Case, name: str | None) -> None:
    """Leave word of whose turn it is. The file is replaced, so that it is never read half written."""
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps([case.name, name if name in (*case.settings, *case.peers) else None]))
    draft.replace(file)


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    try:
        _run(folder, rank)
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        cause = str(error).strip() or repr(error)
        (folder / f"error-{rank}.json").write_text(json.dumps([cause, traceback.format_exc()]))
        # If the cause is another rank's death, that shall be noticed first.
        time.sleep(5 * POLL_S)
        # An orderly exit could wait for the other ranks.
        os._exit(1)
    # Engines keep their process groups alive, and a thread of one can abort Python as it shuts down.
    os._exit(0)


if __name__ == "__main__":
    main()
