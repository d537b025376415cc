"""A kill or a full disk at a chosen moment: just before a process's n-th change of the file system."""

import contextlib
import errno
import functools
import itertools
import os
import signal
import sys
from unittest import mock

import torch

from tests.support.ranks import CONTEXT

_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink", "flush", "write"}
_watchers = []


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@contextlib.contextmanager
def before_each_change(root, action):
    """Call `action(number, event)` before each change under `root`, and each flush. `torch.save` stops half way."""
    _install()
    numbers, save, fsync = itertools.count(), torch.save, os.fsync

    def watch(event, details):
        if event in _CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
            path = str(details[1 if event in ("os.link", "os.symlink") else 0])
            if path.startswith(str(root)) or not os.path.isabs(path):  # rmtree gives bare names
                action(next(numbers), event)

    def save_in_halves(state, path, **options):
        with open(path, "wb") as file:
            file.write(b"PK")
        sys.audit("write", path)
        save(state, path, **options)

    _watchers.append(watch)
    try:
        with (
            mock.patch.object(torch, "save", save_in_halves),
            mock.patch.object(os, "fsync", lambda file: sys.audit("flush", root) or fsync(file)),
        ):
            yield
    finally:
        _watchers.remove(watch)


@functools.cache
def _install():
    sys.addaudithook(lambda *event: [watch(*event) for watch in _watchers])


def interrupted(fault, moment, root, function, *args):
    """Run the function in a fork, with a "kill" or an "error" at that moment. Returns whether it got that far."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL if fault == "kill" else 2)
        return status != 0
    status = 1

    def act(number, _event):
        nonlocal status
        if number == moment:
            status = 2
            kill() if fault == "kill" else full_disk()

    try:
        signal.alarm(100)
        with before_each_change(root, act):
            function(*args)
        status = 0 if status == 1 else status
    finally:
        os._exit(status)


def in_a_process(function, *args):
    """Run the function in a new process. It uses no accelerator, since a process that has one cannot fork."""
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=_report, args=(theirs, function, *args))
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"):
        process.start()
    try:
        assert ours.poll(200), "the process gave no result"
        passed, result = ours.recv()
    finally:
        process.kill()
        process.join()
    assert passed, result
    return result


def _report(connection, function, *args):
    try:
        connection.send((True, function(*args)))
    except BaseException as error:
        connection.send((False, repr(error)))
