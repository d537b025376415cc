"""Messages to the user. Imports nothing heavy, so that it works where torch does not."""

import functools
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

logger = logging.getLogger("ds_moe_npu")
_handler = logging.StreamHandler(sys.stderr)
_handler.setFormatter(logging.Formatter("[ds_moe_npu] %(message)s"))
logger.addHandler(_handler)
logger.setLevel(logging.INFO)
logger.propagate = False


@functools.cache
def inform_once(message: str) -> None:
    """Log a fact about the whole job: on rank 0, and once however many layers report it."""
    if os.environ.get("RANK", "0") == "0":
        logger.info(message)


@functools.cache
def warn_once(message: str) -> None:
    """Warn on this rank, once however many layers and steps report it."""
    warnings.warn(f"ds_moe_npu: {message}", RuntimeWarning, stacklevel=2)


def message_of(error: BaseException) -> str:
    return str(error).strip() or repr(error)


def how_it_ended(status: int) -> str:
    """What a process with this exit status did, such as "ended with status 1"."""
    if status == -signal.SIGKILL:
        return "was killed (probably for lack of memory)"
    return f"died ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"


def columns(rows: Sequence[Sequence[str]], align: Callable[[str, int], str] = str.rjust) -> list[str]:
    """The lines of a table. The first column is aligned left, and the others by `align`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([first.ljust(widths[0]), *map(align, rest, widths[1:])]).rstrip() for first, *rest in rows]


_logged: set[str] = set()


class Fallback(NamedTuple):
    """A slower path that runs in place of the fast one."""

    what: str
    cause: str
    cure: str

    def log(self) -> None:
        """Once on each rank that takes it, however many layers and steps do, and whatever their figures."""
        if (kind := re.sub(r"[\d.]+", "", self.what + self.cause)) not in _logged:
            _logged.add(kind)
            logger.warning(f"rank {os.environ.get('RANK', '0')}: {self.what}: {self.cause}. {self.cure}.")
