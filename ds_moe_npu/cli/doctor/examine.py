"""The part of the doctor that imports torch and uses the device. It runs as a child process."""

import datetime
import importlib
import importlib.util
import os
import pkgutil
import sys
import traceback
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds_moe_npu.cli.build import BUILDERS
from ds_moe_npu.cli.doctor import Findings, Problem
from ds_moe_npu.utils import private

if TYPE_CHECKING:
    from ds_moe_npu.cli.doctor.checks import Site


def check_private_names(findings: Findings) -> None:
    for table in vars(private).values():
        if not isinstance(table, private.PrivateNames) or importlib.util.find_spec(table.package) is None:
            continue
        missing = table.missing()
        found = f"missing {', '.join(missing)}" if missing else "none missing"
        tested = f"{table.version} is {'outside' if table.untested else 'in'} the tested range, {table.tested_range}"
        findings.add("facts", {f"{table.package} names": f"{found}; {tested}"})
        # An old transformers is no problem for those who use NPUMoE alone.
        for name in missing if table in (private.TORCH, private.DEEPSPEED) else ():
            findings.add("problem", Problem(f"{table.package} has no {name}.", table.lacks(name)))


def main(findings: Findings) -> None:
    # Without autoload, a torch that is broken can be told from a torch_npu that is.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    for name in ("torch", "torch_npu", "deepspeed"):
        if name == "torch_npu" and importlib.util.find_spec(name) is None:
            continue
        findings.add("stage", f"importing {name}")
        try:
            importlib.import_module(name)
        except Exception as error:
            findings.add("problem", Problem(f"{name} cannot be imported.", _causes(error)))
            return
    if hasattr(sys.modules.get("torch_npu"), "npu"):
        describe_cann(findings)
    findings.add("stage", "looking for private names")
    check_private_names(findings)
    if (site := _prepare(findings)) is not None:
        from ds_moe_npu.cli.doctor.checks import run_all

        run_all(site, findings)


def describe_cann(findings: Findings) -> None:
    from ds_moe_npu.kernels.ascend import hardware

    findings.add("stage", "asking for CANN's release")
    release = hardware.RELEASES[hardware.release_index()]
    findings.add("facts", {"CANN release": f"{hardware.version() or 'unknown'}, with the limits of {release.name}"})
    if mismatch := hardware.mismatch(hardware.torch_npu_build()):
        builds = " or ".join(f"torch_npu=={build}" for build in release.torch_npu)
        findings.add("problem", Problem(mismatch, f"Install {builds}, with the torch of the same version."))


def _causes(error: BaseException | None) -> str:
    if error is None:
        return ""
    return _causes(error.__cause__ or error.__context__) + "".join(traceback.format_exception_only(error))


def _prepare(findings: Findings) -> "Site | None":
    import deepspeed
    import torch

    from ds_moe_npu.cli.doctor.checks import Site
    from ds_moe_npu.kernels import choose
    from ds_moe_npu.utils.collective_errors import gather_objects

    findings.add("stage", "starting the device")
    accelerator = deepspeed.get_accelerator()
    kind, ranks = accelerator.device_name(), int(os.environ.get("WORLD_SIZE", "1"))
    findings.add("facts", {"accelerator": kind, "ranks": str(ranks)})
    device = torch.device(kind)
    if kind != "cpu":
        findings.add("facts", {"devices": str(accelerator.device_count())})
        if accelerator.device_count() == 0:
            findings.add("problem", Problem(f"There is no {kind} device to run the checks on."))
            return None
        device = torch.device(kind, int(os.environ.get("LOCAL_RANK", "0")))
        accelerator.set_device(device.index)
    findings.add("facts", {"chip": _chip(device)})

    findings.add("stage", "building the extension")
    was_cached = _library(kind) is not None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        backend, _ = choose(kind)
    library = _library(kind)
    state = f"{'cached' if was_cached else 'built now'}: {library}" if library else "not built"
    findings.add("facts", {"extension": state if kind in BUILDERS else "none needed", "back end": backend.name})
    messages = [str(warning.message).partition("ds_moe_npu: ")[2] for warning in caught]
    problems = [Problem("A slower path would run.", message) for message in messages if message]

    if ranks > 1:
        findings.add("stage", "joining the other ranks")
        private.skip_cpu_all_reduce()
        deepspeed.init_distributed(timeout=datetime.timedelta(minutes=5), verbose=False)
        problems = list(dict.fromkeys(problem for theirs in gather_objects(problems) for problem in theirs))
        findings.add("facts", {"collectives": str(torch.distributed.get_backend())})
    for problem in problems:
        findings.add("problem", problem)
    return Site(device, backend, choose(kind, "torch")[0], ranks, int(os.environ.get("RANK", "0")))


def _chip(device: Any) -> str:
    import torch

    if device.type == "npu":
        from ds_moe_npu.kernels.ascend import hardware

        return f"{hardware.soc_name()} ({hardware.family() or 'not an A2, A3 or 950'})"
    if device.type == "cpu":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    return getattr(torch.get_device_module(device), "get_device_name", str)(device)


def _library(kind: str) -> Path | None:
    from ds_moe_npu.op_builder.jit import BuildError

    try:
        return pkgutil.resolve_name(BUILDERS[kind])().cached_library() if kind in BUILDERS else None
    except BuildError:  # choosing the back end meets the same error, and reports it
        return None


if __name__ == "__main__":
    _findings = Findings(Path(sys.argv[1]))
    main(_findings)
    _findings.add("stage", None)
