"""Running the product as a user does: in a process of its own, with a time limit."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import accelerator
from tests.support.ranks import free_port

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_S = 420  # enough for a first build on a busy machine


def kill_with_descendants(pid):
    parent = psutil.Process(pid)
    parent.suspend()
    for process in [*parent.children(recursive=True), parent]:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue


def python(*words, **options):
    return execute(sys.executable, *words, **options)


def execute(*words, cwd, status=0, **environment):
    """Run a program, check its exit status and return what it printed."""
    command = list(map(str, words))
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=cwd, env=environment, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            stdout, stderr = process.communicate(timeout=TIMEOUT_S)
        except BaseException:
            kill_with_descendants(process.pid)
            raise
    assert process.returncode == status, f"{stdout}\n{stderr}"
    return subprocess.CompletedProcess(command, status, stdout, stderr)


def launch(script, *words, ranks=2, **options):
    """Run a script under DeepSpeed's launcher."""
    if not accelerator.has_devices(ranks):
        pytest.skip(f"needs {ranks} devices")
    launcher = ["-m", "deepspeed.launcher.runner", "--num_accelerators", ranks, "--master_port", free_port()]
    return python(*launcher, script, *words, **options)


def without(folder, package):
    """A folder for PYTHONPATH that makes `package` look as if it were not installed."""
    site = folder / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules[{package!r}] = None\n")
    return site
