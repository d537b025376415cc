"""The ranks that `deepspeed` or `torchrun` has started. They agree on how each attempt ended, through its store."""

import contextlib
import datetime
import os
import time
from collections.abc import Iterator
from typing import Any

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PARTING_S = 10


def ranks() -> int | None:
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
        return self.store.add("finished", 0) == ranks()


@contextlib.contextmanager
def meeting(timeout_s: int) -> Iterator[None]:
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
