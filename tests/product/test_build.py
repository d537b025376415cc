"""The extension cache, shown on an extension that compiles in seconds. Each start is a process of its own."""

import contextlib
import functools
import logging
import os
import re
import shutil
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from ds_moe_npu import kernels
from ds_moe_npu.op_builder import jit
from ds_moe_npu.op_builder.cpu import CpuBuilder
from ds_moe_npu.op_builder.jit import BuildError, CachedBuilder
from ds_moe_npu.utils.log import logger
from tests.product.commands import kill_with_descendants
from tests.support.ranks import CONTEXT

SOURCE = """
#include <pybind11/pybind11.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("answer", [] { return 42; }); }
"""
TIMEOUT_S = 180


class TinyBuilder(CachedBuilder):
    def __init__(self, folder, flags=("-O0",)):
        super().__init__("tiny")
        self.FOLDER, self.flags = str(folder), flags

    def cxx_args(self):
        return list(self.flags)


def enter(environment):
    """Become a process that was started with these variables (None: unset). Returns the list that collects its log."""
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = str(value)
    tempfile.tempdir = None
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    return lines


def load(sources, environment, barrier=None):
    lines = enter(environment)
    builder = TinyBuilder(sources)
    if barrier is not None:
        barrier.wait(TIMEOUT_S)
    assert builder.load().answer() == 42
    return builder.cached_library(), lines


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        future = pool.submit(function, *args)
        try:
            return future.result(TIMEOUT_S)
        finally:
            if not future.done():
                kill_with_descendants(*pool._processes)


@pytest.fixture
def sources(tmp_path):
    folder = tmp_path / "tiny sources"
    folder.mkdir()
    (folder / "tiny.cpp").write_text(SOURCE)
    return folder


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "tmp").mkdir()
    return {"TORCH_EXTENSIONS_DIR": tmp_path / "the cache", "TMPDIR": tmp_path / "tmp"}


@pytest.fixture
def unwritable(tmp_path):
    """A folder in which not even root can make anything, because its parent is a file."""
    (tmp_path / "file").touch()
    return tmp_path / "file" / "folder"


@pytest.mark.slow
def test_many_processes_build_once_and_later_ones_need_no_compiler(sources, environment):
    with CONTEXT.Manager() as manager, ProcessPoolExecutor(4, CONTEXT) as pool:
        barrier = manager.Barrier(4)
        futures = [pool.submit(load, sources, environment, barrier) for _ in range(4)]
        libraries, logs = zip(*(future.result(TIMEOUT_S) for future in futures), strict=True)
    (library,) = set(libraries)
    (line,) = [line for lines in logs for line in lines]
    assert line.startswith("building")
    assert library.is_relative_to(environment["TORCH_EXTENSIONS_DIR"])
    assert in_new_process(load, sources, {**environment, "CXX": "no-such-compiler"}) == (library, [])


@pytest.mark.slow
def test_build_killed_half_way_is_done_by_the_next_start(sources, environment):
    cache = environment["TORCH_EXTENSIONS_DIR"]
    victim = CONTEXT.Process(target=load, args=(sources, environment))
    victim.start()
    deadline = time.monotonic() + TIMEOUT_S
    while not any(cache.rglob("build.ninja")) and victim.is_alive() and time.monotonic() < deadline:
        time.sleep(0.02)
    kill_with_descendants(victim.pid)
    victim.join()
    assert any(cache.rglob("lock")), "torch's lock file, on which a plain JIT build would wait for ever"
    assert not any(cache.rglob("*.so"))

    library, _ = in_new_process(load, sources, environment)
    assert library.is_file()


@pytest.mark.slow
def test_read_only_home_builds_in_a_private_folder(sources, environment, unwritable):
    environment.update(HOME=unwritable, TORCH_EXTENSIONS_DIR=None, XDG_CACHE_HOME=None)
    library, _ = in_new_process(load, sources, environment)
    assert library.parent.parent == environment["TMPDIR"]
    assert library.parent.stat().st_mode & 0o777 == 0o700
    assert in_new_process(load, sources, environment) == (library, [])


def test_temporary_folder_that_others_can_write_to_is_not_used(sources, environment, unwritable):
    shared = environment["TMPDIR"] / f"ds_moe_npu-{os.getuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    with pytest.raises(BuildError, match=r"no folder to build in.*Set TORCH_EXTENSIONS_DIR"):
        in_new_process(load, sources, {**environment, "TORCH_EXTENSIONS_DIR": unwritable})


@pytest.mark.slow
def test_builds_without_ninja_on_the_path(sources, environment, tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    for tool in ("c++", "as", "ld", "which"):
        (tools / tool).symlink_to(shutil.which(tool))
    library, _ = in_new_process(load, sources, {**environment, "PATH": tools, "CXX": None})
    assert library.is_file()


def fake_compiler(folder, version, complaint):
    """One that always fails, and adds a line to the file `attempts` whenever it is asked to compile."""
    script = folder / "fake-g++"
    script.write_text(
        f'#!/bin/sh\ncase "$*" in *tiny.cpp*) echo >> "{folder}/attempts"; printf "{complaint}"; exit 1;; esac\n'
        f"echo {version}\n"
    )
    script.chmod(0o755)
    return script


def failure_of(sources, environment):
    enter(environment)
    with pytest.raises(BuildError) as caught:
        TinyBuilder(sources).load()
    return str(caught.value)


def test_failed_build_is_tried_once_for_all_ranks(sources, environment, tmp_path):
    environment["CXX"] = fake_compiler(tmp_path, "12.2.0", r"cannot find -lgomp\nerror: ld returned 1\n")
    with ProcessPoolExecutor(3, CONTEXT) as pool:
        futures = [pool.submit(failure_of, sources, environment) for _ in range(3)]
        (message,) = {future.result(TIMEOUT_S) for future in futures}
    assert (tmp_path / "attempts").read_text() == "\n"
    assert "cannot find -lgomp\nerror: ld returned 1" in message
    assert "too old" not in message


def test_old_compiler_is_named(sources, environment, tmp_path):
    environment["CXX"] = fake_compiler(tmp_path, "7.3.0", "error: something obscure")
    message = in_new_process(failure_of, sources, environment)
    assert re.search(r"fake-g\+\+ 7\.3\.0 is too old.* gcc (9|10) or later", message)


@pytest.mark.slow
def test_failed_build_names_the_error_and_the_next_start_tries_again(sources, environment):
    (sources / "tiny.cpp").write_text(f"#include <elsewhere.h>\n{SOURCE}")
    assert "elsewhere.h: No such file" in in_new_process(failure_of, sources, environment)
    (log,) = environment["TORCH_EXTENSIONS_DIR"].rglob("*.log")
    os.utime(log, (time.time() - 5,) * 2)  # The start of a process is known only to the second.
    (environment["TMPDIR"] / "elsewhere.h").touch()
    assert in_new_process(load, sources, {**environment, "CPLUS_INCLUDE_PATH": environment["TMPDIR"]})[0].is_file()


def test_damaged_library_is_named_if_it_cannot_be_built_again(sources, environment):
    library = environment["TORCH_EXTENSIONS_DIR"] / "ds_moe_npu" / f"{TinyBuilder(sources).library_name()}.so"
    library.parent.mkdir(parents=True)
    library.touch()
    with pytest.raises(BuildError, match=rf"{library.name} is damaged.*'no-such-compiler' was not found"):
        in_new_process(load, sources, {**environment, "CXX": "no-such-compiler"})


@pytest.mark.slow
def test_damaged_library_is_built_again(sources, environment, monkeypatch):
    library, _ = in_new_process(load, sources, environment)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(environment["TORCH_EXTENSIONS_DIR"]))
    whole = library.read_bytes()
    assert TinyBuilder(sources).cached_library() == library
    for damaged in (whole[:4096] + bytes(4096) + whole[8192:], whole[: len(whole) // 2]):
        library.write_bytes(damaged)
        assert TinyBuilder(sources).cached_library() is None
    again, lines = in_new_process(load, sources, environment)
    assert again == library
    assert f"{library} is damaged" in lines[0]


def test_nodes_that_cannot_see_each_others_locks_leave_each_other_alone(sources, tmp_path, monkeypatch):
    """The second node starts and finishes while the first one compiles."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "FileLock", contextlib.nullcontext)
    monkeypatch.setattr(jit, "_import_library", Path.read_bytes)

    def compile_on(node, name, folder, _verbose):
        if node == "first":
            assert build_on("second").startswith(b"second")
        Path(folder, f"{name}.so").write_text(node)

    def build_on(node):
        builder = TinyBuilder(sources)
        builder._compile = functools.partial(compile_on, node)
        return builder.load()

    assert build_on("first").startswith(b"second"), "the library that the second node is running stays"
    assert list((tmp_path / "ds_moe_npu").iterdir()) == [TinyBuilder(sources).cached_library()]


def test_each_torch_version_instruction_set_and_source_has_its_own_build(sources, monkeypatch):
    names = [TinyBuilder(sources).library_name(), TinyBuilder(sources, ["-O0", "-mavx2"]).library_name()]
    assert TinyBuilder(sources).library_name() == names[0]
    (sources / "tiny.h").write_text("#pragma once\n")
    names.append(TinyBuilder(sources).library_name())
    monkeypatch.setattr(torch, "__version__", "2.7.0")
    names.append(TinyBuilder(sources).library_name())
    assert len(set(names)) == 4


def test_each_kind_of_processor_has_its_own_cpu_extension(monkeypatch):
    names = set()
    for capability in ("DEFAULT", "AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda capability=capability: capability)
        names.add(CpuBuilder().library_name())
        assert not any("native" in flag for flag in CpuBuilder().cxx_args())
    assert len(names) == 3


def choose_without_compiler(environment):
    enter({**environment, "CXX": "no-such-compiler"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen = [kernels.choose("cpu") for _ in range(3)]
    with pytest.raises(RuntimeError, match=r"moe_npu\.backend is 'cpu'.*'no-such-compiler' was not found"):
        kernels.choose("cpu", "cpu")
    return [(backend.name, reason) for backend, reason in chosen], [str(warning.message) for warning in caught]


def test_no_compiler_gives_one_warning_and_the_torch_back_end(environment):
    chosen, (warning,) = in_new_process(choose_without_compiler, environment)
    assert "'no-such-compiler' was not found" in warning
    assert "torch back end" in warning
    for name, reason in chosen:
        assert name == "torch"
        assert "no-such-compiler" in reason


def test_back_end_that_cannot_be_loaded_gives_its_whole_cause(monkeypatch):
    def fail(*_):
        raise BuildError("compiling failed:\nthe cause")

    monkeypatch.setattr(CpuBuilder, "load", fail)
    monkeypatch.setattr(kernels, "_load", kernels._load.__wrapped__)
    with pytest.raises(RuntimeError, match="compiling failed:\nthe cause"):
        kernels.choose("cpu", "cpu")
