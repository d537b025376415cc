"""What each rank says about itself in every exchange, so that all of them raise together."""

import contextlib
import enum
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence

from ds_moe_npu.decode.call import Call
from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.kernels import DTYPES

LENGTH = 16
Notice = Sequence[int]  # a `Kind`, then what that kind has to tell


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
    return (int(kind), *values, *[0] * (LENGTH - 1 - len(values)))


@functools.lru_cache(maxsize=1024)
def notice_of(kind: Kind, call: Call) -> Notice:
    sizes = call.hidden, call.k, call.zero, call.copy, call.const
    form = DTYPES.index(call.dtype), int(call.int8)
    return notice(kind, *call.roles[1:], *sizes, *form, call.most_tokens, call.layer)


def digest(*values: object) -> int:
    """A number by which ranks can compare these values in a notice."""
    return zlib.crc32(repr(values).encode()) >> 1


@contextlib.contextmanager
def failure_shared(share: Callable[[Notice], object]) -> Iterator[None]:
    """`dispatch.errors_shared` for peers that may be waiting at a window, where they see no collective."""
    try:
        yield
    except Exception:
        with contextlib.suppress(RuntimeError):
            share(notice(Kind.FAILED))
        raise


def check_kinds(ep_group: ExpertGroup, notices: Sequence[Notice]) -> None:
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
