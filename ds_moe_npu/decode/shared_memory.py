"""The exchange between CPU ranks of one host: the extension writes rows straight into the peers' windows.

A window is a file without a name, which the peers open through /proc. So only its owner's user can reach it, and the
kernel frees it when the last rank ends, however that happens.
"""

import contextlib
import fcntl
import functools
import json
import operator
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.decode.call import Call
from ds_moe_npu.decode.exchange import (
    Exchange,
    Inbound,
    Kind,
    Notice,
    Outbound,
    Unavailable,
    check_calls,
    check_kinds,
    notice,
    notice_of,
)
from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.dispatch.agreement import OPERATORS, Header, agree, gather_counts
from ds_moe_npu.dispatch.group import timeout_of
from ds_moe_npu.kernels import DTYPES
from ds_moe_npu.op_builder.cpu import WindowBuilder
from ds_moe_npu.op_builder.jit import BuildError
from ds_moe_npu.utils.log import inform_once, warn_once

FOLDER = "/dev/shm"
# A rank that has a core to itself spins for this long before it sleeps, since being woken takes tens of microseconds.
SPIN_S = 300e-6
_MESSAGE_BYTES = 1024


def open_windows(ep_group: ExpertGroup, capacity: int) -> tuple[Any, int, Callable[[], object]]:
    """Create this rank's window for messages of up to `capacity` bytes, and open the peers'. All ranks call this.

    Returns the extension's `Windows`, a window's size in bytes, and a function that closes this rank's window.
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
            cores = functools.reduce(operator.or_, (int(owner[3], 16) for owner in owners))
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
    # This lock shows the peers that the rank is alive. Closing any descriptor of the file drops it, so it comes last.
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


def _or_over_distributed(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run this method until shared memory turns out to be unavailable, and that of `Exchange` from then on."""

    def call(exchange: "SharedMemory", *arguments: Any) -> Any:
        if exchange.name != Exchange.name:
            try:
                return method(exchange, *arguments)
            except Unavailable as error:
                exchange.name, exchange.reason = Exchange.name, str(error)
        return getattr(Exchange, method.__name__)(exchange, *arguments)

    return call


class SharedMemory(Exchange):
    """The extension takes bare addresses, of tensors that `dispatch` and `combine` have checked with `in_memory`."""

    name = "shared memory"
    _windows: Any = None
    _capacity = -1  # bytes of one message
    _close: Callable[[], object] | None = None
    _broken = ""

    @_or_over_distributed
    def share(self, notice: Notice) -> list[Notice]:
        return self._announce(notice)

    @_or_over_distributed
    def enter_step(self, notice: Notice) -> list[Notice]:
        if self._broken:
            self.abandon_step()
        try:
            return self._announce_twice(notice)
        except RuntimeError as error:
            if not isinstance(error.__cause__, ProcessLookupError):
                raise
        self.abandon_step()  # that peer has left the step. If it has died, opening new windows raises
        return self._announce_twice(notice)

    @_or_over_distributed
    def abandon_step(self) -> None:
        """Peers that wait for this rank raise, and all open new windows for their next step."""
        if self._close:
            self._close()
        self._windows, self._capacity, self.window_bytes, self._broken = None, -1, 0, ""

    @_or_over_distributed
    def announce_ordinary(self) -> None:
        """Peers that wait in a window would not see the count message. Raises if there are any."""
        check_kinds(self.ep_group, self.share(notice(Kind.ORDINARY)))

    @_or_over_distributed
    def refusal(self, call: Call) -> str:
        return ""

    def _announce(self, notice: Notice) -> list[Notice]:
        if self._windows is None:
            self._open(0)
        self._exchange(self._windows.announce, notice)
        return self._windows.headers()

    def _announce_twice(self, notice: Notice) -> list[Notice]:
        """Announce twice, to skip the one stale notice of a rank that was interrupted as it waited here."""
        notices = self._announce(notice)
        return self._announce(notice) if all(each[0] == Kind.STEP for each in notices) else notices

    @_or_over_distributed
    def _send(self, call: Call, outbound: Outbound) -> None:
        notice = self._make_room(Kind.DISPATCH, call)
        arrived = self._exchange(
            self._windows.dispatch,
            notice,
            _targets(call, outbound.targets),
            _rows(outbound.rows),
            _address(outbound.scales),
            outbound.per_slot,
            outbound.expanded.data_ptr(),
            outbound.expanded_scales.data_ptr(),
            outbound.ends.ctypes.data,
            outbound.ends.size // self.ep_group.size,
        )
        self._finish(arrived, outbound.waits)

    @_or_over_distributed
    def _bring_back(self, call: Call, inbound: Inbound) -> Tensor:
        notice = self._make_room(Kind.COMBINE, call)
        output = inbound.weights.new_empty(len(inbound.targets), call.hidden, dtype=call.dtype)
        arrived = self._exchange(
            self._windows.combine,
            notice,
            _targets(call, inbound.targets),
            _rows(inbound.rows),
            inbound.ends.ctypes.data,
            len(inbound.lengths),
            DTYPES.index(call.dtype),
            call.int8,
            call.hidden,
            call.k,
            inbound.weights.data_ptr(),
            _address(inbound.addend),
            output.data_ptr(),
        )
        self._finish(arrived, inbound.waits)
        return output

    def _make_room(self, kind: Kind, call: Call) -> Notice:
        """Grow the windows if this call could overflow them. Returns the call's notice."""
        notice = notice_of(kind, call)
        if _message_bytes(call, call.max_tokens) > self._capacity:
            # Ranks that make the same call all come here. One that makes another sees this notice, and raises too.
            check_calls(self.ep_group, self._announce(notice))
            self._open(_message_bytes(call, 1 << max(call.max_tokens - 1, 0).bit_length()))
        return notice

    def _open(self, capacity: int) -> None:
        # The old windows go first, since the new ones may need their memory.
        self._windows, self._capacity, self.window_bytes = None, -1, 0
        self._windows, self.window_bytes, self._close = open_windows(self.ep_group, capacity)
        self._capacity = capacity

    def _exchange(self, function: Callable[..., bool], *arguments: Any) -> bool:
        ep_group = self.ep_group
        if self._broken:
            raise RuntimeError(f"{ep_group.label} cannot be used any more: {self._broken}.")
        try:
            return function(*arguments)
        except ProcessLookupError as error:
            self._broken = f"rank {ep_group.global_rank(error.args[0])} has died, left the step or dropped its buffer"
            raise RuntimeError(f"{ep_group.label}: {self._broken}.") from error
        except TimeoutError as error:
            self._broken = (
                f"rank {ep_group.global_rank(error.args[0])} did not answer within the group's timeout of "
                f"{timeout_s(ep_group):g} s. It is stuck, or has not made the same calls as this rank"
            )
        except BaseException:
            self._broken = "an exchange was interrupted"
            raise
        raise RuntimeError(f"{ep_group.label}: {self._broken}.")

    def _finish(self, arrived: bool, waits: Tensor | None) -> None:
        if not arrived:
            check_calls(self.ep_group, self._windows.headers())
            raise self._mismatch()
        if waits is not None:
            waits += torch.tensor(self._windows.microseconds_waited(), device=waits.device)


def _message_bytes(call: Call, tokens: int) -> int:
    """The most that one rank can have for another, in a dispatch or in the combine after it, int8 or not."""
    entry, alignment = 12, 64  # of a dispatch message; a packed row is within the same bound
    return tokens * min(call.roles.per_rank, call.k) * (call.hidden * call.dtype.itemsize + entry) + alignment


def _targets(call: Call, targets: np.ndarray) -> tuple[int, ...]:
    return targets.ctypes.data, *targets.shape, call.roles.per_rank


def _rows(rows: Tensor) -> tuple[int, int]:
    return rows.data_ptr(), rows.shape[1] * rows.element_size()


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
