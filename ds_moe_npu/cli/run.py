"""Run a training command, such as `swift sft ...`, with its MoE models converted.

That holds for every Python process that the command starts. Pass the command a ds_config too; it may be the same file.
"""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ds_moe_npu.utils.log import logger

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_FROM_TERMINAL = {signal.SIGINT, signal.SIGQUIT}
_SI_KERNEL = 0x80


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, metavar="FILE", help="a ds_config with a moe_npu section")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="run as it is, by no shell")


def run(args: argparse.Namespace) -> None:
    from ds_moe_npu.config import read_with_section
    from ds_moe_npu.enabling import environment_for

    command = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not command:
        raise ValueError("there is no command to run. Put it last: ds_moe_npu run --config FILE -- COMMAND...")
    config = read_with_section(args.config)
    with tempfile.TemporaryDirectory(prefix="ds_moe_npu-run-") as folder:
        receipt = Path(folder, "converted")
        status = _supervise(command, environment_for(config, receipt))
        if status == 0 and not receipt.exists():
            logger.warning(
                f"warning: nothing was converted on this machine. Either {command[0]!r} loaded no model with experts, "
                "or its ranks were out of reach: their Python lacks ds_moe_npu, or PYTHONPATH was replaced or ignored."
            )
    if status < 0:  # End as the command did, so that a shell or a scheduler sees the same signal.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Pass signals on until the command ends. Returns its exit status, or minus the signal that ended it."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, it would never come.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        # Python ignores these two for itself.
        child = os.posix_spawnp(
            command[0], list(command), environment, setsigmask=mask, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
        )
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            received = signal.sigwaitinfo(awaited)
            # A key at the terminal has reached the command too.
            typed = received.si_signo in _FROM_TERMINAL and received.si_code == _SI_KERNEL
            if received.si_signo in _PASSED_ON and not typed:
                os.kill(child, received.si_signo)
        while signal.sigtimedwait(awaited, 0):  # They were meant for the command.
            pass
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return os.waitstatus_to_exitcode(ended[1])
