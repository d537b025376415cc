"""Work with files that all ranks finish or all give up."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

Meet = Callable[..., list[Any]]
_KINDS = (FileNotFoundError, OSError, ValueError)  # that callers tell apart


@contextlib.contextmanager
def together(action: str, *, alone: bool = False) -> Iterator[Meet]:
    """Gives `meet(value=None)`, which waits for all ranks and returns their values. They also meet as they leave.

    A rank that raises goes to the others' next meeting, whichever that is, and they raise there. So inside, any other
    collective must come straight after a meeting.

    Args:
        action: what that rank "could not" do.
        alone: whether this rank may be the only one here. Then it meets no other.
    """
    if alone:
        yield lambda value=None: [value]
        return
    all_know = False

    def meet(value: Any = None) -> list[Any]:
        nonlocal all_know
        reports = _gather((None, value))
        for rank, (kind, said) in enumerate(reports):
            if all_know := kind is not None:
                raise kind(f"Rank {rank} could not {action}. {said}")
        return [said for _, said in reports]

    try:
        yield meet
    except Exception as error:
        if not all_know:
            kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
            with contextlib.suppress(RuntimeError):  # the others are gone
                _gather((kind, f"{type(error).__name__}: {error}"))
        raise
    meet()


def _gather(report: tuple[Any, Any]) -> list[Any]:
    reports = [report] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(reports) > 1:
        dist.all_gather_object(reports, report)
    return reports
