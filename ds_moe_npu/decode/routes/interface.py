"""What a route supplies to the buffer."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ds_moe_npu.decode.call import Answers, Call, Dispatched, Tokens
from ds_moe_npu.decode.header import Header
from ds_moe_npu.dispatch import Batch, Link


class Route(ABC):
    """The methods that exchange or announce are collectives. Arguments have passed the checks of `arguments.py`."""

    link: Link
    device: torch.device
    group_name: str
    name: str
    reason: str = ""  # why no faster route runs
    window_bytes: int = 0

    @abstractmethod
    def dispatch(self, call: Call, tokens: Tokens, trusted: bool) -> Dispatched:
        """If the ids and the mask are `trusted`, a route need not wait for the device to check them."""

    @abstractmethod
    def combine(self, call: Call, answers: Answers) -> Tensor:
        """[B, H], with zeros for inactive tokens."""

    @abstractmethod
    def share(self, header: Header) -> list[Header]:
        """Every rank's header."""

    def refusal(self, call: Call) -> str:
        """Why this route cannot make such a call with a mask per slot, or "". It is the same on all ranks."""
        return ""

    def experts_on_device(self, batch: Batch) -> Callable[[Tensor, Tensor], Tensor] | None:
        """The batch's experts as a function of all A rows and the counts, if they can run without the host's help."""
        return None

    def announce_failure(self) -> None:  # noqa: B027
        """In place of a dispatch or combine: make the other ranks raise, if this route has a way to."""

    def announce_ordinary(self) -> None:  # noqa: B027
        """Before a layer's ordinary count exchange: raise on all ranks if others wait where they would not see it."""

    @contextlib.contextmanager
    def errors_shared(self) -> Iterator[None]:
        """Around the work before an exchange: if it raises, the other ranks do not wait for this one."""
        try:
            yield
        except Exception:
            with contextlib.suppress(RuntimeError):
                self.announce_failure()
            raise
