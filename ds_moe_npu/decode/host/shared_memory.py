"""The transport between CPU ranks of one host: the extension writes rows straight into the peers' windows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.decode.call import Call
from ds_moe_npu.decode.host.transport import Inbound, Outbound, Transport
from ds_moe_npu.decode.host.windows import open_windows, timeout_s
from ds_moe_npu.decode.notice import Kind, Notice, check_calls, notice_of
from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.kernels import DTYPES


class SharedMemory(Transport):
    """The extension takes bare addresses, of tensors that `HostExchange` has checked with `in_memory`."""

    name = "shared memory"

    def __init__(self, ep_group: ExpertGroup) -> None:
        self.ep_group = ep_group
        self._windows: Any = None
        self._capacity = -1  # bytes of one message
        self._close: Callable[[], object] = lambda: None
        self._broken = ""

    def share(self, notice: Notice) -> list[Notice]:
        if self._windows is None:
            self._open(0)
        self._exchange(self._windows.announce, notice)
        return self._windows.headers()

    def enter_step(self, notice: Notice) -> list[Notice]:
        if self._broken:
            self.abandon_step()
        try:
            return self._share_twice(notice)
        except RuntimeError as error:
            if not isinstance(error.__cause__, ProcessLookupError):
                raise
        self.abandon_step()  # as that peer has. If it has died, opening new windows says so
        return self._share_twice(notice)

    def _share_twice(self, notice: Notice) -> list[Notice]:
        """A rank that was interrupted as it waited here has left its notice behind, but cannot have left two."""
        notices = self.share(notice)
        return self.share(notice) if all(each[0] == Kind.STEP for each in notices) else notices

    def abandon_step(self) -> None:
        """Peers that wait for this rank raise, and all open new windows for their next step."""
        self._close()
        self._windows, self._capacity, self.window_bytes, self._broken = None, -1, 0, ""

    def dispatch(self, call: Call, outbound: Outbound) -> None:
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

    def combine(self, call: Call, inbound: Inbound) -> Tensor:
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
        if _message_bytes(call, call.most_tokens) > self._capacity:
            # Ranks that make the same call all come here. One that makes another sees this notice, and raises too.
            check_calls(self.ep_group, self.share(notice))
            self._open(_message_bytes(call, 1 << max(call.most_tokens - 1, 0).bit_length()))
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
            raise self.mismatch()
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
