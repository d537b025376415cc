"""Output that appears complete or not at all. It is written in a hidden workspace, and one rename makes it count."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from ds_moe_npu.log import warn_once

WORKSPACE = ".saving"
_NO_LINKS = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.EXDEV, errno.ENOSYS, errno.EOPNOTSUPP)


def check_output(output: Path, source: Path) -> None:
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
    with _workspace(_beside(final), output) as new:
        yield new
        _flush_all(new)
        new.rename(final)  # fails if anything but an empty folder has appeared there
        flush(final.parent)


@contextlib.contextmanager
def replacing(folder: Path, is_weights: Callable[[str], object]) -> Iterator[Path]:
    """A hidden folder to fill. If the block ends well, its files replace those of their names in `folder`, all at once.

    For that moment each name is a link through `.saving/current`, which leads first to the old files and then to the
    new. Other files stay, unless `is_weights` says by their name that they belong to the old model.
    """
    with _workspace(folder / WORKSPACE, folder, lambda: _settle(folder)) as new:
        for leftover in folder.glob(f"{WORKSPACE}-*"):  # of release 0.1.0
            shutil.rmtree(leftover, ignore_errors=True)
        yield new
        _flush_all(new)
        for part in filter(Path.is_dir, list(new.iterdir())):  # A link cannot give way to a folder in one step.
            shutil.copytree(part, folder / part.name, dirs_exist_ok=True)
            shutil.rmtree(part)
        names = sorted({*os.listdir(new), *filter(is_weights, os.listdir(folder))})
        try:
            _keep_old(folder, names)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            _move_in(folder, new, names, is_weights)
        else:
            for name in names:
                _link(folder / name, f"{WORKSPACE}/current/{name}", new.parent)
            flush(folder)
            _link(new.with_name("current"), "new", new.parent)
            flush(new.parent)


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
def _workspace(workspace: Path, output: Path, settle: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """The empty folder `new` in a locked workspace. That is cleared afterwards, and before for a killed run."""

    def clear() -> None:
        settle()
        for path in list(workspace.iterdir()):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != "lock":
                path.unlink()

    workspace.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context((workspace / "lock").open("a"))
        try:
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


def _flush_all(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        flush(path)


def _keep_old(folder: Path, names: list[str]) -> None:
    """Make the present files the current ones, without copying them."""
    old = folder / WORKSPACE / "old"
    old.mkdir()
    for path in (folder / name for name in names):
        if path.is_symlink():
            (old / path.name).symlink_to(path.resolve())
        elif path.exists():
            os.link(path, old / path.name)
    old.with_name("current").symlink_to("old")
    flush(old)
    flush(old.parent)


def _link(path: Path, target: str, workspace: Path) -> None:
    (workspace / "link").symlink_to(target)
    (workspace / "link").replace(path)


def _settle(folder: Path) -> None:
    """Put each current file in the place of its link. What the folder shows does not change."""
    for path in list(folder.iterdir()):
        if path.is_symlink() and path.readlink() == (target := Path(WORKSPACE, "current", path.name)):
            if os.path.lexists(folder / target):
                (folder / target).replace(path)
            else:
                path.unlink()
    flush(folder)


def _move_in(folder: Path, new: Path, names: list[str], is_weights: Callable[[str], object]) -> None:
    """Without links. The old weights go first and the new ones come last, so no mixture opens.

    An index sorts after the files that it lists.
    """
    for path in (folder / name for name in reversed(names) if is_weights(name) and (folder / name).exists()):
        warn_once(f"{folder} does not allow links, so its model is removed just before the new one is moved in.")
        path.unlink()
    for name in sorted(os.listdir(new), key=lambda name: (bool(is_weights(name)), name)):
        (new / name).replace(folder / name)
