"""What a device supplies to the buffer and to decoding layers."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ds_moe_npu.decode.call import Call, Dispatched, Results, Tokens
from ds_moe_npu.decode.notice import Notice, failure_shared
from ds_moe_npu.dispatch import ExpertGroup


class Unavailable(Exception):
    """The ranks cannot exchange in this way. All of them raise it together, before any row has moved."""


class Exchange(ABC):
    """`dispatch`, `combine` and `share` are collectives. Their tensors have the shapes and dtypes of `call.py`."""

    ep_group: ExpertGroup
    device: torch.device
    group_name: str
    name: str
    reason: str = ""  # why no faster exchange runs
    window_bytes: int = 0
    counts_on_device: bool = False  # whether reading the counts of a dispatch would wait for the device

    @abstractmethod
    def dispatch(self, call: Call, tokens: Tokens) -> Dispatched: ...

    @abstractmethod
    def combine(self, call: Call, results: Results) -> Tensor:
        """[B, H], with zeros for inactive tokens."""

    @abstractmethod
    def share(self, notice: Notice) -> list[Notice]:
        """Every rank's notice."""

    @abstractmethod
    def enter_step(self, notice: Notice) -> list[Notice]:
        """`share` at the start of a model step. It also mends what an interrupted step has left."""

    @abstractmethod
    def abandon_step(self) -> None:
        """This rank will make no more of this step's calls."""

    def refusal(self, call: Call) -> str:
        """Why a layer cannot make such a call, or "". It is the same on all ranks."""
        return ""

    def prepare(self, call: Call, x: Tensor, ids: Tensor, weights: Tensor) -> Tokens:
        """A layer's tokens, whose `ids` are -1 where dropped, ready for both halves. Inactive ones may be appended."""
        return Tokens(x, ids, ids != -1, weights, prepared=True)

    def announce_ordinary(self) -> None:  # noqa: B027
        """Before a layer's ordinary count exchange: raise on all ranks if others wait where they would not see it."""

    def errors_shared(self) -> AbstractContextManager[None]:
        """Around the work before a dispatch or combine: if it raises, the other ranks do not wait for this one."""
        return failure_shared(self.share)
