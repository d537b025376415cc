"""Starting the workers that measure, and watching them.

They are new processes, under the launcher too, since glibc reads its settings at start-up. And when an implementation
fails on one rank, the others wait in a collective that nothing can interrupt: all then start again without it.
"""

import contextlib
import dataclasses
import datetime
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ds_moe_npu.cli.bench.cases import Case
from ds_moe_npu.utils.log import how_it_ended, inform_once

_LIMIT = "tc qdisc add dev lo root tbf rate 1gbit burst 1mb latency 200ms"
_SET_UP = f"ip link set lo up && {_LIMIT}"
_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PARTING_S = 10
# By default glibc hands large freed blocks back to the kernel, and a layer that allocates much pays in page faults.
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 * 2**30)}
POLL_S = 0.2

Workers = Mapping[int, subprocess.Popen[bytes]]  # by rank


class NoSlowLinkError(RuntimeError):
    """The slow link cannot be made here."""


@contextlib.contextmanager
def slow_link() -> Iterator[list[str]]:
    """Yield the words to put before a command that shall run behind the link. The namespace ends with its users."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "tc") if shutil.which(tool) is None]:
        raise NoSlowLinkError(f"it needs root, iproute2 and util-linux, and PATH has no {', '.join(missing)}")
    if os.geteuid() != 0:
        raise NoSlowLinkError("it needs root, to make a network namespace")
    # The shell holds the namespace open until its input closes.
    command = ["unshare", "--net", "sh", "-c", f"{_SET_UP} && echo ready && read line"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True) as holder:
        assert holder.stdout is not None
        if (answer := holder.stdout.readline().strip()) != "ready":
            raise NoSlowLinkError(f"its network namespace could not be set up: {answer}")
        yield ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


@contextlib.contextmanager
def unlimited() -> Iterator[None]:
    """For a process behind the link: make it plain loopback for a while."""
    subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True, timeout=30)
    try:
        yield
    finally:
        subprocess.run(_LIMIT.split(), check=True, timeout=30)


def launched_ranks() -> int | None:
    """How many ranks the launcher has started, if this process is one of them."""
    return int(os.environ["WORLD_SIZE"]) if all(name in os.environ for name in _VARIABLES) else None


def local_ranks() -> int:
    """How many of them are on this machine."""
    # torchrun sets the first, and deepspeed the second.
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


class Attempt:
    """One start of a worker on every rank. It has failed as soon as one rank says so."""

    def __init__(self, number: int) -> None:
        import torch.distributed as dist

        client = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        self.store = dist.PrefixStore(_key(number), client)

    def fail(self, failure: str) -> None:
        """The first failure counts, since the later ones follow from it."""
        self.store.compare_set("failure", "", failure)

    def failure(self) -> str | None:
        return self.store.get("failure").decode() if self.store.check(["failure"]) else None

    def finish(self) -> None:
        self.store.add("finished", 1)

    def finished(self) -> bool:
        return self.store.add("finished", 0) == launched_ranks()


@contextlib.contextmanager
def launchers_store(timeout_s: int) -> Iterator[None]:
    """Open the launcher's store. Rank 0 may be its host, so it leaves last."""
    import torch.distributed as dist

    store: Any
    store, rank, size = next(dist.rendezvous("env://", timeout=datetime.timedelta(seconds=max(timeout_s, 300))))
    key = _key("left")
    try:
        yield
    finally:
        with contextlib.suppress(RuntimeError):  # the host has been ended
            left, deadline = store.add(key, 1), time.monotonic() + _PARTING_S
            while rank == 0 and left < size and time.monotonic() < deadline:
                time.sleep(0.1)
                left = store.add(key, 0)


def _key(name: object) -> str:
    # torchrun's store outlives a restart of its ranks.
    return f"ds_moe_npu-bench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{name}"


class Failure(NamedTuple):
    """What ended an attempt, and in whose turn."""

    rank: int
    cause: str
    case: str | None = None
    implementation: str | None = None
    traceback: str = ""


def measure(
    cases: Sequence[Case], repeats: int, threads: int | None, timeout_s: int, *, warm: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A description of the machine, and each case's measurements by name. Cases that can share their ranks do.

    Under the launcher all ranks call this, and only rank 0 gets the answer.
    """
    machine: dict[str, Any] = {}
    results: dict[str, Any] = {}
    batches: dict[object, list[Case]] = {}
    for case in cases:
        # Engines do not give their memory back, so a whole step gets ranks of its own.
        batches.setdefault(case.name if case.step else (case.ranks, case.slow_link), []).append(case)
    for batch in batches.values():
        job = {"cases": [*map(dataclasses.asdict, batch)], "repeats": repeats, "threads": threads, "warm": warm}
        try:
            with contextlib.ExitStack() as stack:
                prefix = stack.enter_context(slow_link()) if batch[0].slow_link else []
                if batch[0].tuning:
                    stack.enter_context(launchers_store(timeout_s))
                machine, measured = _run_until_done(job, batch, prefix, timeout_s)
        except NoSlowLinkError as error:
            measured = {case.name: {"not_run": str(error)} for case in batch}
        results.update(measured)
    return machine, results


def _run_until_done(job: dict[str, Any], cases: Sequence[Case], prefix: Sequence[str], timeout_s: int) -> Any:
    by_name = {case.name: case for case in cases}
    dropped: dict[str, dict[str, str]] = {name: {} for name in by_name}
    while True:
        number = sum(map(len, dropped.values()))
        outcome = _attempt({**job, "dropped": dropped, "attempt": number}, cases[0], prefix, timeout_s)
        if not isinstance(outcome, Failure):
            return outcome
        rank, cause, case, implementation, traceback = outcome
        if case is None or implementation is None or by_name[case].needs(implementation):
            raise RuntimeError(f"rank {rank} failed: {cause}") from RuntimeError(traceback)
        dropped[case][implementation] = reason = f"failed on rank {rank}: {cause}"
        inform_once(f"starting again without {implementation}, which {reason}")


def _attempt(job: dict[str, Any], case: Case, prefix: Sequence[str], timeout_s: int) -> Any:
    """The workers' results, or a `Failure`. Either way none of them is left running."""
    environment = {name: value for name, value in os.environ.items() if name not in WARM_ALLOCATOR}
    environment.update(WARM_ALLOCATOR if job["warm"] else {})
    variables: dict[int, dict[str, str]] = {int(os.environ.get("RANK", "0")): {}}
    if not case.tuning:
        environment.update(WORLD_SIZE=str(case.ranks), LOCAL_SIZE=str(case.ranks), GLOO_SOCKET_IFNAME="lo")
        variables = {rank: {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(case.ranks)}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ds_moe_npu-bench-")))
        (folder / "job.json").write_text(json.dumps(job))
        workers = {}
        for rank, own in variables.items():
            process = subprocess.Popen(
                [*prefix, sys.executable, "-m", f"{__package__}.worker", folder],
                env={**environment, **own},
                stdout=subprocess.DEVNULL,  # DeepSpeed's chatter; progress and warnings are on standard error
            )
            workers[rank] = stack.enter_context(process)
            stack.callback(process.kill)
        if case.tuning:
            failure = _wait_for_all_ranks(workers, folder, timeout_s, Attempt(job["attempt"]))
        else:
            failure = _wait(workers, folder, timeout_s)
        return failure or (json.loads((folder / "results.json").read_text()) if 0 in workers else ({}, {}))


def _wait(workers: Workers, folder: Path, timeout_s: int) -> Failure | None:
    """For workers that are all this process's own."""
    deadline = time.monotonic() + timeout_s
    while not (failure := _failure(workers, folder)) and any(worker.returncode != 0 for worker in workers.values()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the ranks did not finish in {timeout_s} s. Raise --timeout, or choose fewer --cases.")
        time.sleep(POLL_S)
    return failure


def _wait_for_all_ranks(workers: Workers, folder: Path, timeout_s: int, attempt: Attempt) -> Failure | None:
    """For one worker among the launcher's. All ranks get the same answer. Each turn has `timeout_s` anew."""
    ((rank, worker),) = workers.items()
    started, turn, finished = time.time(), folder / f"turn-{rank}.json", False
    while not (failure := attempt.failure()):
        if attempt.finished():
            return None
        if own := _failure(workers, folder):
            attempt.fail(json.dumps(own))
        elif worker.returncode == 0:
            if not finished:
                attempt.finish()
            finished = True
        elif time.time() - (turn.stat().st_mtime if turn.exists() else started) > timeout_s:
            cause = f"it made no progress for {timeout_s} s. Raise --timeout, or lower --tokens."
            attempt.fail(json.dumps(Failure(rank, cause, *_turn(folder, rank))))
        time.sleep(POLL_S)
    return Failure(*json.loads(failure))


def _failure(workers: Workers, folder: Path) -> Failure | None:
    for rank, worker in workers.items():
        if status := worker.poll():
            error = folder / f"error-{rank}.json"
            cause, traceback = json.loads(error.read_text()) if error.exists() else (f"it {how_it_ended(status)}", "")
            case, implementation = _turn(folder, rank)
            return Failure(rank, cause, case, implementation, traceback)
    return None


def _turn(folder: Path, rank: int) -> list[Any]:
    """The case and the implementation that a worker has last announced."""
    file = folder / f"turn-{rank}.json"
    return json.loads(file.read_text()) if file.exists() else [None, None]
