"""Examine this installation, and check each operator and the whole layer on the device.

It reports versions, chip, compiler, build state and HCCL settings, explains a broken set-up, and compares the back end
with plain PyTorch on the CPU. To cover the exchanges between ranks too, start it with the launcher:
deepspeed --module ds_moe_npu doctor
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from ds_moe_npu.cli.doctor import installation
from ds_moe_npu.cli.doctor.report import Problem, Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, to attach to a bug report")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="when to give up (default: 600)")


def run(args: argparse.Namespace) -> None:
    report = Report(facts=installation.facts())
    finished = _examine(report, args.timeout)
    report.problems[:0] = installation.diagnose(report)
    # The launcher ends all ranks when one fails. So a rank leaves its verdict to rank 0, if that has heard it.
    if finished and os.environ.get("RANK", "0") != "0":
        return
    print(json.dumps(report.as_json(), indent=2) if args.json else report.as_text(), flush=True)
    if failure := report.failure():
        raise RuntimeError(failure)


def _examine(report: Report, timeout_s: float) -> bool:
    """Add what `examine` finds, and say if it got to the end. It has its own process, since it may crash or hang."""
    with tempfile.TemporaryDirectory() as folder:
        findings, output = Path(folder, "findings"), Path(folder, "output")
        findings.touch()
        with output.open("w") as log:
            command = [sys.executable, "-m", f"{__name__}.examine", str(findings)]
            try:
                status = subprocess.run(command, stdout=log, stderr=log, timeout=timeout_s).returncode
                ending = f"died ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
            except subprocess.TimeoutExpired:
                ending = f"was stopped after {timeout_s:g} s"
        stage = report.read(findings)
        if stage is not None:
            tail = "\n".join(output.read_text(errors="replace").splitlines()[-15:])
            report.problems.append(Problem(f"The examination {ending} while {stage}.", tail))
    return stage is None
