"""Building an extension once, for any number of ranks, into a cache that different machines may share."""

import contextlib
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import ninja
import psutil  # type: ignore[import-untyped]
import torch
from deepspeed.ops.op_builder.builder import OpBuilder
from filelock import FileLock

from ds_moe_npu.utils.log import logger
from ds_moe_npu.utils.private import TORCH

CSRC = Path(__file__).resolve().parent / "csrc"
_CHECKSUM = "sha256"  # of a library, appended to it
_NINJA = ("ninja:", "FAILED:")  # how its own lines begin
_SHOWN_LINES = 20  # of a compiler's output


class BuildError(RuntimeError):
    """An extension could not be built or loaded."""


class CachedBuilder(OpBuilder):
    """An `OpBuilder` for the sources in `csrc/<FOLDER>`, whose `load` is safe on a cluster.

    A library appears in the cache only when it is complete, under a name that covers everything it depends on.
    Loading it therefore needs no lock, no compiler and no write access. One that was damaged later counts as absent.
    """

    FOLDER: str

    def absolute_name(self) -> str:
        return f"ds_moe_npu.op_builder.{self.name}"

    def sources(self) -> list[str]:
        return sorted(str(path) for path in (CSRC / self.FOLDER).rglob("*.cpp"))

    def identity(self) -> list[str]:
        """What a binary depends on, apart from its sources."""
        python = sysconfig.get_config_var("SOABI")
        return [torch.__version__, str(torch.version.git_version), python, *platform.libc_ver(), *self.cxx_args()]

    def library_name(self) -> str:
        digest = hashlib.sha256("\0".join([_CHECKSUM, *self.identity()]).encode())
        for path in sorted((CSRC / self.FOLDER).rglob("*")):
            if path.suffix in (".cpp", ".h"):
                digest.update(path.read_bytes())
        return f"{self.name}_{digest.hexdigest()[:16]}"

    def cached_library(self) -> Path | None:
        """The finished library for this machine, if there is one."""
        return next(filter(_is_whole, self._cached_files()), None)

    def _cached_files(self) -> Iterator[Path]:
        file = f"{self.library_name()}.so"
        return (folder / file for folder in _cache_folders() if os.path.isfile(folder / file))

    def load(self, verbose: bool = False) -> ModuleType:
        """Import the extension, building it first if the cache lacks it. Raises `BuildError`."""
        try:
            return _import_library(self.cached_library() or self._build(verbose))
        except (OSError, ImportError) as error:
            raise BuildError(str(error)) from error

    def _build(self, verbose: bool) -> Path:
        damage = "".join(f"{file} is damaged, and " for file in self._cached_files() if not _is_whole(file))
        compiler = os.environ.get("CXX", "c++")
        try:
            version = subprocess.check_output([*shlex.split(compiler), "-dumpversion"], text=True).strip()
        except (OSError, subprocess.CalledProcessError) as error:
            cure = "Install g++, or name one in CXX."
            raise BuildError(f"{damage}the C++ compiler {compiler!r} was not found, or does not run. {cure}") from error
        name = self.library_name()
        folder = _writable_cache_folder()
        library, log = folder / f"{name}.so", folder / f"{name}-{platform.node()}.log"
        # The operating system frees this lock when its holder dies. torch's own lock is a file that would stay.
        with FileLock(folder / f"{name}.lock"):
            if _is_whole(library):
                return library
            # A failure since this process started is that of another rank. An older one may have been mended.
            if not log.exists() or log.stat().st_mtime < psutil.Process().create_time():
                if damage:
                    logger.warning("%sit is built again", damage)
                logger.info("building the %s extension in %s (once, up to a minute)", self.FOLDER, folder)
                try:
                    # Some network file systems lock only within a node, so each build has a folder of its own.
                    with tempfile.TemporaryDirectory(prefix=name, dir=folder, ignore_cleanup_errors=True) as own:
                        self._compile(name, own, verbose)
                        _publish(Path(own, library.name), library)
                    return library
                except Exception as error:
                    log.write_text(str(error), errors="replace")
                    os.utime(log, (time.time(),) * 2)  # by this node's clock, and not the file server's
            raise BuildError(_describe_failure(compiler, version, log))

    def _compile(self, name: str, folder: str, verbose: bool) -> None:
        from torch.utils import cpp_extension

        # torch would give a second build in this process another name, and so another file.
        TORCH.get("JIT_EXTENSION_VERSIONER").entries.pop(name, None)
        with _ninja_on_path():
            cpp_extension.load(
                name,
                self.sources(),
                extra_cflags=self.strip_empty_entries(self.cxx_args()),
                extra_ldflags=self.strip_empty_entries(self.extra_ldflags()),
                extra_include_paths=self.strip_empty_entries(self.include_paths()),
                build_directory=folder,
                # `load` imports it. With torch 2.7's pybind11, a module initialised twice aborts Python at exit.
                is_python_module=False,
                verbose=verbose,
            )


def _describe_failure(compiler: str, version: str, log: Path) -> str:
    """Say that the compiler is too old, or else give the start of its messages, without ninja's and the commands."""
    output = log.read_text()
    oldest = 10 if "-std=c++20" in output else 9
    if (major := re.match(r"\d+", version)) and int(major[0]) < oldest:
        return (
            f"the C++ compiler {compiler} {version} is too old for torch's headers, which need gcc {oldest} or later. "
            "Install a newer g++, and name it in CXX."
        )
    lines = [line for line in output.splitlines() if f"{compiler} " not in line and not line.startswith(_NINJA)]
    return "\n".join([f"{compiler} {version} failed, and {log} has all its output:", *lines[:_SHOWN_LINES]])


def _is_whole(library: Path) -> bool:
    """The loader does not check this: a library that is cut short ends the process with SIGBUS."""
    try:
        data = library.read_bytes()
    except OSError:
        return False
    size = hashlib.new(_CHECKSUM).digest_size
    return hashlib.new(_CHECKSUM, data[:-size]).digest() == data[-size:]


def _publish(built: Path, library: Path) -> None:
    with built.open("r+b") as file:
        file.write(hashlib.new(_CHECKSUM, file.read()).digest())
        file.flush()
        os.fsync(file.fileno())
    try:
        # Unlike a rename, this never takes away a library that another node has finished and is running.
        os.link(built, library)
    except OSError:  # the name is taken, or the file system has no hard links
        if not _is_whole(library):
            os.replace(built, library)


def _cache_folders() -> Iterator[Path]:
    """torch's extension cache, then a private temporary folder for when that is read-only."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    yield Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path(user_cache, "torch_extensions"), "ds_moe_npu").absolute()
    with contextlib.suppress(OSError):
        private = Path(tempfile.gettempdir(), f"ds_moe_npu-{os.getuid()}")
        private.mkdir(mode=0o700, exist_ok=True)
        status = private.lstat()
        # Code is loaded from here, so no other user may be able to write to it.
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            yield private


def _writable_cache_folder() -> Path:
    refusals = []
    for folder in _cache_folders():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
        except OSError as error:
            refusals.append(f"{folder}: {error.strerror}")
    raise BuildError(f"no folder to build in ({'; '.join(refusals)}). Set TORCH_EXTENSIONS_DIR to a writable one.")


@contextlib.contextmanager
def _ninja_on_path() -> Iterator[None]:
    """Let torch find pip's ninja when the virtual environment is not activated."""
    path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join([path, ninja.BIN_DIR])
    try:
        yield
    finally:
        os.environ["PATH"] = path


def _import_library(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise BuildError(f"{path} does not load ({error}). Delete it to build it again.") from error
    assert spec.loader is not None
    spec.loader.exec_module(module)
    return module
