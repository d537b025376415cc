"""Examine this installation, and check each operator and the whole layer on the device.

It reports versions, chip, compiler, build state and HCCL settings, explains a broken set-up, and compares the back end
with plain PyTorch on the CPU. To cover the exchanges between ranks too, start it with the launcher:
deepspeed --module ds_moe_npu doctor
"""

import argparse
import dataclasses
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from importlib import util
from pathlib import Path
from typing import Any, NamedTuple

from ds_moe_npu.utils.log import columns, how_it_ended
from ds_moe_npu.utils.private import installed_version

ABSENT = "not found"
_SETTINGS = ("HCCL_", "ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "ASCEND_RT_", "ASCEND_LAUNCH_", "TASK_QUEUE_ENABLE")
_SETTINGS_OF_TORCH = ("DS_ACCELERATOR", "PYTORCH_NPU_", "TORCH_DEVICE_BACKEND_AUTOLOAD", "TORCH_EXTENSIONS_DIR")
_CPU_BUILDS = "https://download.pytorch.org/whl/cpu"
_SOURCE = "Source CANN's set_env.sh, usually /usr/local/Ascend/ascend-toolkit/set_env.sh, on every node."


class Problem(NamedTuple):
    what: str
    detail: str = ""  # the way out, or the error's own text


class Result(NamedTuple):
    name: str
    dtype: str
    tolerance: float
    error: float | None = None  # the largest difference, as a share of the largest value
    ms: float | None = None
    reference_ms: float | None = None
    failure: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, to attach to a bug report")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="when to give up (default: 600)")


def run(args: argparse.Namespace) -> None:
    report = Report(facts=_installation_facts())
    finished = _examine(report, args.timeout)
    report.problems[:0] = _diagnose(report)
    # The launcher ends all ranks when one fails. So a rank leaves its verdict to rank 0, if that has heard it.
    if finished and os.environ.get("RANK", "0") != "0":
        return
    print(json.dumps(report.as_json(), indent=2) if args.json else report.as_text(), flush=True)
    if failure := report.failure():
        raise RuntimeError(failure)


def _examine(report: "Report", timeout_s: float) -> bool:
    """Add what `examine` finds, and say if it got to the end. It has its own process, since it may crash or hang."""
    with tempfile.TemporaryDirectory() as folder:
        findings, output = Path(folder, "findings"), Path(folder, "output")
        findings.touch()
        with output.open("w") as log:
            command = [sys.executable, "-m", f"{__name__}.examine", str(findings)]
            try:
                ending = how_it_ended(subprocess.run(command, stdout=log, stderr=log, timeout=timeout_s).returncode)
            except subprocess.TimeoutExpired:
                ending = f"was stopped after {timeout_s:g} s"
        stage = report.read(findings)
        if stage is not None:
            tail = "\n".join(output.read_text(errors="replace").splitlines()[-15:])
            report.problems.append(Problem(f"The examination {ending} while {stage}.", tail))
    return stage is None


def _installation_facts() -> dict[str, str]:
    """What can be learnt without importing torch."""
    packages = {name: installed_version(name) or ABSENT for name in ("ds_moe_npu", "torch", "torch_npu", "deepspeed")}
    found = {"python": platform.python_version(), "system": platform.platform(), **packages}
    found |= {"torch build": torch_build(), "CANN": _cann_version(), "compiler": _compiler()}
    if packages["torch_npu"] != ABSENT:
        found["HCCL_BUFFSIZE"] = "not set (200 MiB)"
    return found | {
        key: os.environ[key] for key in sorted(os.environ) if key.startswith(_SETTINGS + _SETTINGS_OF_TORCH)
    }


def torch_build() -> str:
    """Such as "CPU" or "CUDA 13.0". The version does not say: PyPI's CUDA build has no label."""
    spec = util.find_spec("torch")
    file = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    if file is None or not file.is_file():
        return ABSENT
    found = re.search(r"(?m)^(cuda|hip|xpu)\b[^=]*= ['\"](.+)['\"]", file.read_text())
    return f"{found[1].upper()} {found[2]}" if found else "CPU"


def _diagnose(report: "Report") -> Iterator[Problem]:
    """The causes, with their remedies, behind what the examination ran into."""
    torch, torch_npu = report.facts["torch"], report.facts["torch_npu"]
    if torch_npu == ABSENT:
        if os.path.exists("/dev/davinci_manager") and "DS_ACCELERATOR" not in os.environ:
            yield Problem("This machine has NPUs, but torch_npu is not installed.", _matching(torch))
        return
    if torch != ABSENT and _minor(torch) != _minor(torch_npu):
        yield Problem(f"torch_npu {torch_npu} does not match torch {torch}.", _matching(torch))
    errors = "\n".join(problem.detail for problem in report.problems)
    build = report.facts["torch build"]
    # Beside such a build torch_npu may abort without a word.
    if "Two accelerators" in errors or (build not in ("CPU", ABSENT) and "accelerator" not in report.facts):
        yield Problem(
            f"This torch was built for another accelerator ({build}), and torch_npu cannot be imported beside it.",
            f"Install the CPU build: pip install 'torch=={torch.partition('+')[0]}+cpu' --index-url {_CPU_BUILDS}",
        )
    elif re.search(r"lib(hccl|ascend\w*|acl_\w+|ge_runner|graph)\.so: cannot open", errors):
        yield _unloadable(errors)
    elif report.facts.get("accelerator") == "npu" and report.facts.get("devices") == "0":
        yield Problem(
            "DeepSpeed chose the NPU because torch_npu is installed, but no device is visible.",
            "Check `npu-smi info`, ASCEND_RT_VISIBLE_DEVICES and the container's /dev/davinci* devices. "
            "To run on the CPU, set DS_ACCELERATOR=cpu.",
        )


def _unloadable(errors: str) -> Problem:
    if "libascend_hal" in errors:
        return Problem(
            "The Ascend driver's libraries cannot be loaded.",
            "Install the driver, or mount /usr/local/Ascend/driver into the container, and source set_env.sh.",
        )
    if _cann_version() != ABSENT:
        return Problem("CANN is installed, but its libraries are not on LD_LIBRARY_PATH.", _SOURCE)
    return Problem(
        "torch_npu is installed without CANN, which breaks `import torch`.",
        f"Install CANN's toolkit and kernels. {_SOURCE} On a machine without an NPU, uninstall torch_npu.",
    )


def _matching(torch: str) -> str:
    return f"Install the release of torch_npu {_minor(torch)} that is made for your CANN. docs/ascend.md lists them."


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _cann_version() -> str:
    """Of the CANN that the environment names, or else of one in a usual place."""
    roots = ("/usr/local/Ascend", os.path.expanduser("~/Ascend"))
    usual = [f"{root}/{name}" for root in roots for name in ("ascend-toolkit/latest", "cann")]
    for home in filter(None, [os.environ.get("ASCEND_HOME_PATH"), *usual]):
        for folder in ("", "*/"):
            for file in sorted(Path(home).glob(f"{folder}ascend_*_install.info")):
                if os.access(file, os.R_OK) and (found := re.search(r"(?m)^version=(.+)", file.read_text())):
                    return f"{found[1]} in {home}"
    return ABSENT


def _compiler() -> str:
    command = os.environ.get("CXX", "").strip() or "c++"
    try:
        banner = subprocess.check_output([*shlex.split(command), "--version"], text=True, timeout=30)
    except (OSError, ValueError, subprocess.SubprocessError):
        return f"{command}: {ABSENT}"
    return banner.partition("\n")[0]


class Findings:
    """The examining process's end. Each entry is written at once, so that a crash loses none and shows where it was."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, kind: str, value: Any) -> None:
        """`kind` is "facts", "problem", "result", or "stage": what is being done now, and None at the end."""
        with self._path.open("a") as file:
            print(json.dumps([kind, value]), file=file)


@dataclasses.dataclass
class Report:
    facts: dict[str, str]
    problems: list[Problem] = dataclasses.field(default_factory=list)
    results: list[Result] = dataclasses.field(default_factory=list)

    def read(self, path: Path) -> str | None:
        """Take in a file of `Findings`, and return the stage at which it breaks off, if it does."""
        stage = "starting"
        for kind, value in map(json.loads, path.read_text().split("\n")[:-1]):
            if kind == "facts":
                self.facts.update(value)
            elif kind == "problem":
                self.problems.append(Problem(*value))
            elif kind == "result":
                self.results.append(Result(*value))
            else:
                stage = value
        return stage

    def failure(self) -> str:
        """One line, or "" if all is well."""
        failed = dict.fromkeys(result.name for result in self.results if result.failure)
        checks = [f"These checks failed: {', '.join(failed)}."] if failed else []
        return " ".join([problem.what for problem in self.problems] + checks)

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": not self.failure(),
            "facts": self.facts,
            "problems": [problem._asdict() for problem in self.problems],
            "checks": [result._asdict() for result in self.results],
        }

    def as_text(self) -> str:
        sections = ["\n".join(columns(list(self.facts.items()), str.ljust))]
        if self.results:
            rows = [
                (
                    result.name,
                    result.dtype,
                    "-" if result.error is None else f"{result.error:.1e}",
                    f"{result.tolerance:.0e}",
                    *("-" if ms is None else f"{ms:.3f}" for ms in (result.ms, result.reference_ms)),
                    f"FAILED: {result.failure}" if result.failure else "ok",
                )
                for result in self.results
            ]
            header = "check", "dtype", "error", "limit", "ms", "reference ms", ""
            sections.append("\n".join(columns([header, *rows], str.ljust)))
        sections += [f"PROBLEM: {what}\n{textwrap.indent(detail, '    ')}".rstrip() for what, detail in self.problems]
        if not self.failure():
            sections.append(f"All {len(self.results)} checks passed.")
        return "\n\n".join(sections)
