"""Output that appears complete or not at all. It is written in a hidden workspace, and one rename makes it count."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ds_moe_npu.utils.log import warn_once


def check_output(output: Path, source: Path) -> None:
    """Refuse an `output` that has contents, that a rename cannot replace, or that would change `source`."""
    final = output.resolve()
    if final.is_relative_to(source.resolve()) or source.resolve().is_relative_to(_beside(final)):
        raise ValueError(f"Writing {output} would change the checkpoint {source}. Choose a folder outside it.")
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise FileExistsError(f"{output} exists and is never overwritten. Remove it, or choose another folder.")
    if os.path.ismount(final) or final == Path.cwd():
        raise ValueError(f"{output} is a mount point or the working directory. Name a new folder inside it.")


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Path]:
    """A hidden folder to fill, which becomes `output` if the block ends well."""
    final = output.resolve()
    with locked_workspace(_beside(final), output) as new:
        yield new
        flush_all(new)
        new.rename(final)  # fails if anything but an empty folder has appeared there
        flush(final.parent)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):  # a file system that has no flush
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked_workspace(workspace: Path, output: Path) -> Iterator[Path]:
    """Lock the workspace, clear what a killed run left, and yield an empty folder in it. It is removed afterwards."""

    def clear() -> None:
        for path in list(workspace.iterdir()):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != "lock":
                path.unlink()

    workspace.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context((workspace / "lock").open("a"))
        try:  # not filelock: where there is no flock, it leaves a marker that a kill makes permanent
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"Another command is writing {output}.") from None
        except OSError as error:
            warn_once(f"{output} cannot be locked ({error.strerror}). Let only one job at a time write there.")
        stack.callback(_remove, workspace)
        clear()
        stack.callback(clear)
        (workspace / "new").mkdir()
        yield workspace / "new"


def _remove(workspace: Path) -> None:
    with contextlib.suppress(OSError):
        (workspace / "lock").unlink(missing_ok=True)
        workspace.rmdir()


def _beside(final: Path) -> Path:
    return final.parent / f".{final.name}.partial"


def flush_all(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        flush(path)
