"""Moving rows whose targets the host knows: the part in which shared memory and torch.distributed differ."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ds_moe_npu.decode.call import Call
from ds_moe_npu.decode.notice import Notice
from ds_moe_npu.dispatch import ExpertGroup


class Outbound(NamedTuple):
    """A dispatch. The tensors are contiguous, and the last three are to be filled."""

    targets: np.ndarray  # [B, K + shared]
    rows: Tensor  # one per token or, if `per_slot`, one per slot
    scales: Tensor | None  # of `rows`
    per_slot: bool
    waits: Tensor | None
    expanded: Tensor  # [A, H]
    expanded_scales: Tensor  # [A]
    ends: np.ndarray  # [e * W]: running totals of the rows, by expert and then by source


class Inbound(NamedTuple):
    """A combine. The tensors are contiguous."""

    targets: np.ndarray
    rows: Tensor  # [N, H], or their packed blocks
    ends: np.ndarray
    lengths: np.ndarray  # [e, W]
    weights: Tensor  # [B, K] fp32
    addend: Tensor | None  # [B, H] fp32
    waits: Tensor | None


class Transport(ABC):
    """Any of its collectives may raise `Unavailable`."""

    ep_group: ExpertGroup
    name: str
    window_bytes = 0

    @abstractmethod
    def share(self, notice: Notice) -> list[Notice]:
        """Every rank's notice. It pairs with a peer's `dispatch` or `combine` too, which then raises."""

    @abstractmethod
    def enter_step(self, notice: Notice) -> list[Notice]: ...

    @abstractmethod
    def abandon_step(self) -> None: ...

    @abstractmethod
    def dispatch(self, call: Call, outbound: Outbound) -> None: ...

    @abstractmethod
    def combine(self, call: Call, inbound: Inbound) -> Tensor: ...

    def mismatch(self) -> ValueError:
        return ValueError(
            f"{self.ep_group.label}: the rows that came back are not those that this rank dispatched. On every rank, "
            "assist_info_for_combine and ep_send_counts must come from the same dispatch."
        )
