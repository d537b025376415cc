"""The files of a running `save_checkpoint`, which wait in a hidden folder of the tag until all are written.

Then each rank leaves a mark, and once all have, they move their files in. A mark on any disk therefore says that all
disks have complete files. After a kill, the next save or load moves the rest.
"""

import contextlib
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from ds_moe_npu.utils.atomic_write import flush
from ds_moe_npu.utils.collective_errors import Meet

PENDING = ".pending"
_MARK = "complete"
_OPTIMIZER_FILE = re.compile(r"((bf16_)?zero_pp|expp)_rank_\d+_mp_rank_\d+_optim_states\.pt")


def place_of(path: Path) -> Path:
    """Where to write a file. It keeps its name, which torch puts into it."""
    (path.parent / PENDING).mkdir(parents=True, exist_ok=True)
    return path.parent / PENDING / path.name


def secure(folder: Path, names: Iterable[str]) -> None:
    """Flush the files that will replace others, which a power cut could otherwise lose both of."""
    for name in names:
        if (folder / name).exists():
            flush(folder / PENDING / name)


def publish(folder: Path, own: Collection[str], meet: Meet) -> None:
    """All ranks' files are complete. The optimizer files of an earlier save with other ranks go."""
    everyones = {name for theirs in meet(own) for name in theirs}
    place_of(folder / _MARK).touch()
    meet()
    _move(folder, own)
    for path in list(folder.iterdir()):
        if _OPTIMIZER_FILE.fullmatch(path.name) and path.name not in everyones:
            path.unlink(missing_ok=True)
    meet()
    drop(folder)


def is_half_moved(folder: Path) -> bool:
    return (folder / PENDING / _MARK).exists() and any((folder / PENDING).glob("*.pt"))


def finish(folder: Path, meet: Meet) -> None:
    """Move in what an earlier job had completed."""
    if any(meet((folder / PENDING / _MARK).exists())):
        _move(folder, [path.name for path in (folder / PENDING).glob("*.pt")])
        meet()


def drop(folder: Path) -> None:
    """Remove what is waiting. No rank may be writing or moving."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        (folder / PENDING / _MARK).unlink()  # must not stay, to vouch for the next save's files
    shutil.rmtree(folder / PENDING, ignore_errors=True)


def _move(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):  # another rank has moved it
            (folder / PENDING / name).replace(folder / name)
