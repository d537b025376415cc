"""Starting the ranks. They are new processes even when there is only one, as glibc reads its settings at start-up."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ds_moe_npu.bench import link
from ds_moe_npu.bench.cases import Case

# By default glibc hands large freed blocks back to the kernel, and a layer that allocates much pays in page faults.
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 * 2**30)}


def measure(
    cases: Sequence[Case], repeats: int, threads: int | None, timeout_s: int, *, warm: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A description of the machine, and each case's measurements by name. Cases that can share their ranks do."""
    machine: dict[str, Any] = {}
    results: dict[str, Any] = {}
    for ranks, slow in dict.fromkeys((case.ranks, case.slow_link) for case in cases):
        batch = [case for case in cases if (case.ranks, case.slow_link) == (ranks, slow)]
        job = {"cases": [*map(dataclasses.asdict, batch)], "repeats": repeats, "threads": threads, "warm": warm}
        try:
            with contextlib.ExitStack() as stack:
                prefix = stack.enter_context(link.slow_link()) if slow else []
                machine, measured = _run_ranks(job, ranks, prefix, timeout_s)
        except link.NoSlowLinkError as error:
            measured = {case.name: {"not_run": str(error)} for case in batch}
        results.update(measured)
    return machine, results


def _run_ranks(job: dict[str, Any], ranks: int, prefix: Sequence[str], timeout_s: int) -> Any:
    environment = {name: value for name, value in os.environ.items() if name not in WARM_ALLOCATOR}
    environment.update(WARM_ALLOCATOR if job["warm"] else {})
    environment.update(WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ds_moe_npu-bench-")))
        (folder / "job.json").write_text(json.dumps(job))
        processes = []
        for rank in range(ranks):
            process = subprocess.Popen(
                [*prefix, sys.executable, "-m", f"{__package__}.worker", folder],
                env={**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=subprocess.DEVNULL,  # DeepSpeed's chatter; progress and warnings are on standard error
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        _wait(processes, folder, timeout_s)
        return json.loads((folder / "results.json").read_text())


def _wait(processes: Sequence[subprocess.Popen[bytes]], folder: Path, timeout_s: int) -> None:
    deadline = time.monotonic() + timeout_s
    while any(statuses := [process.poll() for process in processes]) or None in statuses:
        for rank, status in enumerate(statuses):
            if status:
                error = folder / f"error-{rank}.txt"
                cause = error.read_text() if error.exists() else f"it ended with status {status}"
                raise RuntimeError(f"rank {rank} failed: {cause}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"the ranks did not finish in {timeout_s} s. Raise --timeout, or choose fewer --cases.")
        time.sleep(0.2)
