"""The optional part of the kernel interface: operators that have the all-to-all inside the grouped matmul."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup


class Counts(NamedTuple):
    """W * e row counts each, indexed by peer and then by that expert's place on its rank."""

    source: tuple[int, ...]  # of this rank's rows, for each expert. Such rows lie in this order
    expert: tuple[int, ...]  # of each rank's rows, for this rank's experts. Such rows lie by expert, then by rank


class Product(NamedTuple):
    """`rows @ weight`, or `rows @ weight.mT` if `transposed`. The weight is [e, ., .] if grouped, else a matrix."""

    rows: Tensor
    weight: Tensor
    transposed: bool = False

    def plain(self) -> Tensor:
        """The product, if it is not grouped."""
        return self.rows @ (self.weight.t() if self.transposed else self.weight)


class FusedExchange(ABC):
    """Both operators are collectives. They also compute an unrelated, local `shared` product while rows travel."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether this chip has the operators at all."""

    @abstractmethod
    def refusal(self, ranks: int, local_experts: int, dtype: torch.dtype, widths: tuple[int, ...]) -> str:
        """Why this device cannot serve such a group and matrices of these sizes, or "" if it can."""

    @abstractmethod
    def release(self) -> int:
        """A number for this rank's operator library. A lower one has stricter limits, so a group goes by its least."""

    @abstractmethod
    def volume_refusal(self, release: int, ranks: int, fewest_rows: int, most_rows: int, row_bytes: list[int]) -> str:
        """Why it cannot serve one step, given the least and the most that any rank has for any rank, or "".

        `row_bytes` has an entry for each matrix that an operator takes as its input, in forward or in backward.
        """

    @abstractmethod
    def exchange_then_matmul(
        self, group: ProcessGroup, counts: Counts, routed: Product, shared: Product | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """From source rows to the expert rows' product, the shared product, and the expert rows themselves."""

    @abstractmethod
    def matmul_then_exchange(
        self, group: ProcessGroup, counts: Counts, routed: Product, shared: Product | None
    ) -> tuple[Tensor, Tensor | None]:
        """From expert rows to their product as source rows, and the shared product."""
