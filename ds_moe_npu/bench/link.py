"""The slow link: a network namespace of our own, whose loopback interface carries 1 Gbit/s."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator

_LIMIT = "tc qdisc add dev lo root tbf rate 1gbit burst 1mb latency 200ms"
_SET_UP = f"ip link set lo up && {_LIMIT}"


class NoSlowLinkError(RuntimeError):
    """The slow link cannot be made here."""


@contextlib.contextmanager
def slow_link() -> Iterator[list[str]]:
    """Yield the words to put before a command that shall run behind the link. The namespace ends with its users."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "tc") if shutil.which(tool) is None]:
        raise NoSlowLinkError(f"it needs root, iproute2 and util-linux, and PATH has no {', '.join(missing)}")
    if os.geteuid() != 0:
        raise NoSlowLinkError("it needs root, to make a network namespace")
    # The shell holds the namespace open until its input closes.
    command = ["unshare", "--net", "sh", "-c", f"{_SET_UP} && echo ready && read line"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True) as holder:
        assert holder.stdout is not None
        if (answer := holder.stdout.readline().strip()) != "ready":
            raise NoSlowLinkError(f"its network namespace could not be set up: {answer}")
        yield ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


@contextlib.contextmanager
def unlimited() -> Iterator[None]:
    """For a process behind the link: make it plain loopback for a while."""
    subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True, timeout=30)
    try:
        yield
    finally:
        subprocess.run(_LIMIT.split(), check=True, timeout=30)
