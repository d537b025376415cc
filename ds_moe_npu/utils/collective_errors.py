"""Collective errors: when one rank fails in a block, all ranks raise, and none is left waiting."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

Barrier = Callable[..., list[Any]]
_KINDS = (FileNotFoundError, OSError, ValueError)  # the errors that keep their class on the other ranks


@contextlib.contextmanager
def together(action: str, *, alone: bool = False) -> Iterator[Barrier]:
    """Run a block on all ranks. If it raises on one, it raises on all.

    It yields `barrier(value=None)`, which waits for all ranks and returns their values. The block also ends with a
    barrier. A rank that raises reports its error at the others' next barrier, and they raise there. So inside the
    block, any other collective must come straight after a barrier.

    Args:
        action: what that rank "could not" do.
        alone: whether this rank may be the only one here. Then the barrier waits for no other.
    """
    if alone:
        yield lambda value=None: [value]
        return
    all_know = False

    def barrier(value: Any = None) -> list[Any]:
        nonlocal all_know
        reports = gather_objects((None, value))
        for rank, (kind, said) in enumerate(reports):
            if all_know := kind is not None:
                raise kind(f"Rank {rank} could not {action}. {said}")
        return [said for _, said in reports]

    try:
        yield barrier
    except Exception as error:
        if not all_know:
            kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
            with contextlib.suppress(RuntimeError):  # the others are gone
                gather_objects((kind, f"{type(error).__name__}: {error}"))
        raise
    barrier()


def gather_objects(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Every rank's `value`. A collective of the group, by default of the whole job."""
    values = [value] * (dist.get_world_size(group) if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group)
    return values
