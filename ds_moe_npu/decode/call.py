"""The values that describe one dispatch or combine.

Letters: B tokens on this rank, K choices per token, H hidden size, W ranks, E routed experts, e experts per rank,
A rows that can arrive at this rank.
"""

import operator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.dispatch import ExpertPlacement

ALGORITHMS = ("", "fullmesh", "fullmesh_v1", "fullmesh_v2", "hierarchy")
MAX_SHARED_EXPERTS = 4
MAX_SIZE = 2**20


class RankRoles(NamedTuple):
    """The first `shared_ranks` hold one shared expert each, and the others hold the routed experts."""

    ranks: int
    experts: int
    shared: int = 0
    shared_ranks: int = 0

    @classmethod
    def checked(cls, ranks: int, experts: int, shared: int, shared_ranks: int) -> "RankRoles":
        experts = read_size("The number of experts", experts, 1)
        shared = read_size("The number of shared experts", shared, 0, MAX_SHARED_EXPERTS)
        shared_ranks = read_size("The number of shared-expert ranks", shared_ranks, 0, ranks - 1)
        if (shared, shared_ranks) == (1, 0):  # torch_npu's default, which means none
            shared = 0
        if (shared or shared_ranks) and not (shared and shared_ranks and shared_ranks % shared == 0):
            raise ValueError(
                f"{shared} shared experts cannot be spread over {shared_ranks} ranks. Give each the same number of "
                "ranks, at least one."
            )
        if experts % (ranks - shared_ranks):
            raise ValueError(f"{experts} experts cannot be spread evenly over {ranks - shared_ranks} ranks.")
        return cls(ranks, experts, shared, shared_ranks)

    @property
    def per_rank(self) -> int:
        return ExpertPlacement(self.experts, self.ranks - self.shared_ranks).per_rank

    @property
    def targets(self) -> ExpertPlacement:
        """The destinations of rows, numbered e for each rank. A shared-expert rank uses only its first."""
        return ExpertPlacement(self.per_rank * self.ranks, self.ranks)

    def experts_on(self, rank: int) -> int:
        return 1 if rank < self.shared_ranks else self.per_rank


class Call(NamedTuple):
    """The sizes and options of a dispatch or combine, which must be the same on all ranks."""

    roles: RankRoles
    max_tokens: int  # on any rank
    hidden: int
    k: int
    dtype: torch.dtype
    int8: bool = False
    algorithm: str = ""
    zero: int = 0
    copy: int = 0
    const: int = 0
    layer: int = 0  # its number in the group, if a layer makes the call

    @property
    def id_limit(self) -> int:
        return self.roles.experts + self.zero + self.copy + self.const

    def capacity(self, rank: int) -> int:
        """A: the most rows that this rank can receive."""
        roles = self.roles
        if rank < roles.shared_ranks:
            return self.max_tokens * -(-roles.ranks // (roles.shared_ranks // roles.shared))
        return self.max_tokens * roles.ranks * min(roles.per_rank, self.k)


class Tokens(NamedTuple):
    """The checked tensors of a dispatch."""

    x: Tensor  # [B, H]
    ids: Tensor  # [B, K]
    mask: Tensor | None  # [B] or [B, K] bool
    weights: Tensor | None  # [B, K] fp32
    smoothing: Tensor | None = None  # [shared + E, H] fp32
    waits: Tensor | None = None  # [W] int64
    running_totals: bool = False
    prepared: bool = False  # by `Exchange.prepare`, from a router's ids, which need no check that waits for the device


class Dispatched(NamedTuple):
    expand_x: Tensor
    dynamic_scales: Tensor
    expand_idx: Tensor
    expert_token_nums: Tensor
    ep_recv_counts: Tensor
    expand_scales: Tensor


class LocalTerms(NamedTuple):
    """The inputs of the terms that a combine computes on this rank: shared, copy and constant experts."""

    shared_x: Tensor | None = None  # [B, H]
    x: Tensor | None = None  # [B, H]
    alpha_1: Tensor | None = None  # [const] or [const, H]
    alpha_2: Tensor | None = None
    v: Tensor | None = None  # [const, H]


class Results(NamedTuple):
    """The checked tensors of a combine."""

    rows: Tensor  # [A, H]
    ids: Tensor  # [B, K]
    mask: Tensor | None
    weights: Tensor  # [B, K] fp32
    assist: Tensor
    counts: Tensor
    expand_scales: Tensor | None
    waits: Tensor | None = None
    local: LocalTerms = LocalTerms()
    prepared: bool = False


class Outbound(NamedTuple):
    """A dispatch as a `Transport` takes it. The tensors are contiguous, and the last three are to be filled."""

    targets: np.ndarray  # [B, K + shared]
    rows: Tensor  # one per token or, if `per_slot`, one per slot
    scales: Tensor | None  # of `rows`
    per_slot: bool
    waits: Tensor | None
    expanded: Tensor  # [A, H]
    expanded_scales: Tensor  # [A]
    ends: np.ndarray  # [e * W]: running totals of the rows, by expert and then by source


class Inbound(NamedTuple):
    """A combine as a `Transport` takes it. The tensors are contiguous."""

    targets: np.ndarray
    rows: Tensor  # [N, H], or their packed blocks
    ends: np.ndarray
    lengths: np.ndarray  # [e, W]
    weights: Tensor  # [B, K] fp32
    addend: Tensor | None  # [B, H] fp32
    waits: Tensor | None


def read_size(name: str, value: Any, least: int, most: int = MAX_SIZE) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} should be an integer, not {value!r}.") from None
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, but it should be from {least} to {most}.")
    return value


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but it should be {' or '.join(map(repr, choices))}.")
