"""The interfaces behind the decode buffer, and the notices by which the ranks check that they make the same call.

An `Exchange` dispatches and combines on one kind of device. Its `Transport` carries the notices and, except on Ascend,
the rows.
"""

import contextlib
import enum
import functools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ds_moe_npu.decode.call import Call, Dispatched, Inbound, Outbound, Results, Tokens
from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.kernels import DTYPES

NOTICE_LENGTH = 16
Notice = Sequence[int]  # a `Kind`, then its values, padded with zeros
Result = TypeVar("Result")


class Kind(enum.IntEnum):
    FAILED = 1
    ORDINARY = 2
    STEP = 3
    DISPATCH = 4
    COMBINE = 5


_DOING = {
    Kind.ORDINARY: "has failed on its input, or has left the decode path by its mode or its layer",
    Kind.STEP: "is entering decoding()",
    Kind.DISPATCH: "is dispatching",
    Kind.COMBINE: "is combining",
}
_FIELDS = (
    "moe_expert_num",
    "shared_expert_num",
    "shared_expert_rank_num",
    "the hidden size",
    "the number of choices per token",
    "zero_expert_num",
    "copy_expert_num",
    "const_expert_num",
    "the dtype",
    "the use of int8",
    "the largest batch (with unequal batches, global_bs is the largest times the number of ranks)",
    "which layer they are in",
)


def notice(kind: Kind, *values: int) -> Notice:
    return (int(kind), *values, *[0] * (NOTICE_LENGTH - 1 - len(values)))


@functools.lru_cache(maxsize=1024)
def notice_of(kind: Kind, call: Call) -> Notice:
    sizes = call.hidden, call.k, call.zero, call.copy, call.const
    form = DTYPES.index(call.dtype), int(call.int8)
    return notice(kind, *call.roles[1:], *sizes, *form, call.max_tokens, call.layer)


def digest(*values: object) -> int:
    """A number by which ranks can compare these values in a notice."""
    return zlib.crc32(repr(values).encode()) >> 1


@contextlib.contextmanager
def failure_shared(share: Callable[[Notice], object]) -> Iterator[None]:
    """If the block raises, tell the peers with a notice. They may be waiting in shared memory, not in a collective."""
    try:
        yield
    except Exception:
        with contextlib.suppress(RuntimeError):
            share(notice(Kind.FAILED))
        raise


def check_kinds(ep_group: ExpertGroup, notices: Sequence[Notice]) -> None:
    """Raise if a rank has failed, or is in another kind of call."""
    kinds = [Kind(each[0]) for each in notices]
    if Kind.FAILED in kinds:
        rank = ep_group.global_rank(kinds.index(Kind.FAILED))
        raise RuntimeError(f"{ep_group.label}: rank {rank} failed on its input; its own error says why.")
    for peer, kind in enumerate(kinds):
        if kind != kinds[ep_group.rank]:
            raise RuntimeError(
                f"{ep_group.label}: this rank {_DOING[kinds[ep_group.rank]]}, but rank {ep_group.global_rank(peer)} "
                f"{_DOING[kind]}. All ranks must make the same calls in the same order."
            )


def check_calls(ep_group: ExpertGroup, notices: Sequence[Notice]) -> None:
    """Raise unless all ranks are making the same dispatch or combine."""
    check_kinds(ep_group, notices)
    for what, values in zip(_FIELDS, list(zip(*notices, strict=True))[1:], strict=False):
        for peer, value in enumerate(values):
            if value != values[0]:
                one, other = (DTYPES[v] if what == "the dtype" else v for v in (values[0], value))
                raise ValueError(
                    f"{ep_group.label}: the ranks disagree on {what}: {one} on rank {ep_group.global_rank(0)}, "
                    f"{other} on rank {ep_group.global_rank(peer)}."
                )


class Unavailable(Exception):
    """The ranks cannot exchange in this way. All of them raise it together, before any row has moved."""


class Transport(ABC):
    """Moves notices and rows between the ranks. Any of its collectives may raise `Unavailable`."""

    ep_group: ExpertGroup
    name: str
    window_bytes = 0

    @abstractmethod
    def share(self, notice: Notice) -> list[Notice]:
        """Return every rank's notice. A peer that is in `dispatch` or `combine` instead sees it, and raises."""

    @abstractmethod
    def enter_step(self, notice: Notice) -> list[Notice]:
        """`share` at the start of a model step. It also recovers from an interrupted step."""

    @abstractmethod
    def abandon_step(self) -> None:
        """Give up this step: this rank will make no more of its calls."""

    @abstractmethod
    def dispatch(self, call: Call, outbound: Outbound) -> None: ...

    @abstractmethod
    def combine(self, call: Call, inbound: Inbound) -> Tensor: ...

    def mismatch(self) -> ValueError:
        return ValueError(
            f"{self.ep_group.label}: the rows that came back are not those that this rank dispatched. On every rank, "
            "assist_info_for_combine and ep_send_counts must come from the same dispatch."
        )


class Exchange(ABC):
    """`dispatch`, `combine` and `share` are collectives. Their tensors have the shapes and dtypes of `call.py`."""

    group_name: str
    name: str
    reason: str = ""  # why no faster exchange runs
    window_bytes: int = 0
    counts_on_device: bool = False  # whether reading the counts of a dispatch would wait for the device

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self._transport, self.ep_group, self.device = transport, transport.ep_group, device

    @abstractmethod
    def dispatch(self, call: Call, tokens: Tokens) -> Dispatched: ...

    @abstractmethod
    def combine(self, call: Call, results: Results) -> Tensor:
        """[B, H], with zeros for inactive tokens."""

    def share(self, notice: Notice) -> list[Notice]:
        return self._communicate(lambda transport: transport.share(notice))

    def enter_step(self, notice: Notice) -> list[Notice]:
        return self._communicate(lambda transport: transport.enter_step(notice))

    def abandon_step(self) -> None:
        self._transport.abandon_step()

    def _communicate(self, collective: Callable[[Transport], Result]) -> Result:
        return collective(self._transport)

    def refusal(self, call: Call) -> str:
        """Why a layer cannot make such a call, or "". It is the same on all ranks."""
        return ""

    def prepare(self, call: Call, x: Tensor, ids: Tensor, weights: Tensor) -> Tokens:
        """Mask a layer's dropped choices, whose `ids` are -1. An exchange may also pad with inactive tokens."""
        return Tokens(x, ids, ids != -1, weights, prepared=True)

    def announce_ordinary(self) -> None:  # noqa: B027
        """Tell the peers that a layer is about to send its count message. Raises if any of them is in the buffer."""

    def errors_shared(self) -> contextlib.AbstractContextManager[None]:
        """Around the work before a dispatch or combine: if it raises, the other ranks do not wait for this one."""
        return failure_shared(self.share)
