"""Which rank holds which expert."""

from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

Ids = TypeVar("Ids", int, np.ndarray, Tensor)


class ExpertPlacement(NamedTuple):
    """The experts lie on the ranks of their group in equal, consecutive runs, as DeepSpeed's checkpoints require."""

    experts: int
    ranks: int

    @property
    def per_rank(self) -> int:
        return self.experts // self.ranks

    def held_by(self, rank: int) -> range:
        """The global ids of a rank's experts, in the order of their local ids."""
        return range(rank * self.per_rank, (rank + 1) * self.per_rank)

    def rank_of(self, ids: Ids) -> Ids:
        return ids // self.per_rank

    def local_id(self, ids: Ids) -> Ids:
        """Where on its rank each expert is."""
        return ids % self.per_rank
