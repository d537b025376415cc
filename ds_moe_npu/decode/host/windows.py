"""Opening a shared-memory window on every rank of a group, or on none.

A window is a file without a name, which the peers open through /proc. So only its owner's user can reach it, and the
kernel frees it when the last rank ends, however that happens.
"""

import contextlib
import fcntl
import json
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ds_moe_npu.decode.exchange import Unavailable
from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.dispatch.agreement import OPERATORS, Header, agree, gather_counts
from ds_moe_npu.dispatch.timeout import timeout_of
from ds_moe_npu.log import inform_once, warn_once
from ds_moe_npu.op_builder.jit import BuildError
from ds_moe_npu.op_builder.window import WindowBuilder

FOLDER = "/dev/shm"
# A rank that has a core to itself spins for this long before it sleeps, since being woken takes tens of microseconds.
SPIN_S = 300e-6
_MESSAGE_BYTES = 1024


def open_windows(ep_group: ExpertGroup, capacity: int) -> tuple[Any, int, Callable[[], object]]:
    """A collective. Gives the extension's `Windows`, for messages of up to `capacity` bytes, and one window's size.

    After a call of the third result, the peers take this rank for gone.
    """
    hosts = _on_all_ranks(ep_group, _host)
    if any(host != hosts[0] for host in hosts):
        reason = "the ranks are not all on one host, in one container and under one user"
        inform_once(f"The decode buffer runs over torch.distributed: {reason}.")
        raise Unavailable(reason)

    with contextlib.ExitStack() as closing:
        windows: Any = None
        extension: Any = None
        size = 0

        def create() -> list[Any]:
            nonlocal extension, size
            extension = _extension()
            size = extension.Windows.bytes(ep_group.size, capacity)
            file = _create(size, ep_group.size, closing)
            return [os.getpid(), file, os.fstat(file).st_ino, f"{sum(1 << n for n in os.sched_getaffinity(0)):x}"]

        def attach() -> None:
            nonlocal windows
            files = [
                owner[1] if rank == ep_group.rank else _open(owner[0], owner[1], owner[2], closing)
                for rank, owner in enumerate(owners)
            ]
            cores = 0
            for owner in owners:
                cores |= int(owner[3], 16)
            spin_s = SPIN_S if cores.bit_count() >= ep_group.size else 0
            windows = extension.Windows(files, ep_group.rank, capacity, spin_s, timeout_s(ep_group))

        owners = _on_all_ranks(ep_group, create)
        _on_all_ranks(ep_group, attach)
        return windows, size, weakref.finalize(windows, closing.pop_all().close)


def timeout_s(ep_group: ExpertGroup) -> float:
    return timeout_of(ep_group.process_group).total_seconds()


def _on_all_ranks(ep_group: ExpertGroup, step: Callable[[], Any]) -> list[Any]:
    """Every rank's result of `step`. If it fails on one, all raise `Unavailable`."""
    try:
        message = json.dumps(["", step()])
    except (OSError, RuntimeError) as error:
        message = json.dumps([" ".join(str(error).split()).rstrip(".").encode("ascii", "replace").decode()[:480], 0])
    padded = torch.frombuffer(bytearray(message.encode().ljust(_MESSAGE_BYTES)), dtype=torch.int32)
    headers, table = gather_counts(ep_group, Header(operator=OPERATORS.index("opening the decode buffer")), padded)
    agree(ep_group, headers)
    replies = [json.loads(row.tobytes()) for row in table]
    for rank, (problem, _) in enumerate(replies):
        if problem:
            reason = f"on rank {ep_group.global_rank(rank)}, {problem}"
            warn_once(f"the decode buffer cannot use shared memory: {reason}. It runs over torch.distributed instead.")
            raise Unavailable(reason)
    return [result for _, result in replies]


def _host() -> list[Any]:
    """Equal for processes that can open each other's files through /proc."""
    return [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid"), os.getuid()]


def _extension() -> ModuleType:
    try:
        return WindowBuilder().load()
    except BuildError as error:
        raise BuildError(f"the window extension cannot be built: {error}") from error


def _create(size: int, ranks: int, closing: contextlib.ExitStack) -> int:
    with tempfile.TemporaryFile(dir=FOLDER) as nameless:
        file = os.dup(nameless.fileno())
    closing.callback(os.close, file)
    # Peers take this lock for a sign of life. Closing any descriptor of the file drops it, so it comes last.
    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    space = os.fstatvfs(file)
    too_small = f"{FOLDER} is too small for {ranks} windows of {size / 2**20:.1f} MiB"
    if space.f_blocks and ranks * size > space.f_blocks * space.f_frsize:
        raise OSError(f"{too_small}: it holds {space.f_blocks * space.f_frsize / 2**20:.1f} MiB")
    try:
        # Pages that are only promised would end the process with SIGBUS when the space runs out.
        os.posix_fallocate(file, 0, size)
    except OSError as error:
        raise OSError(f"{too_small}: {error.strerror}") from error
    return file


def _open(process: int, number: int, inode: int, closing: contextlib.ExitStack) -> int:
    path = f"/proc/{process}/fd/{number}"
    if os.stat(path).st_ino != inode:
        raise OSError(f"{path} is not a peer's window")
    file = os.open(path, os.O_RDWR)
    closing.callback(os.close, file)
    return file
