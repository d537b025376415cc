"""Whether the installed libraries are tested releases, and have the private names that we rely on."""

from importlib.util import find_spec

from ds_moe_npu import private
from ds_moe_npu.cli.doctor.report import Findings, Problem


def examine(findings: Findings) -> None:
    for table in vars(private).values():
        if not isinstance(table, private.PrivateNames) or find_spec(table.package) is None:
            continue
        missing = table.missing()
        found = f"missing {', '.join(missing)}" if missing else "none missing"
        tested = f"{table.version} is {'outside' if table.untested else 'in'} the tested range, {table.tested_range}"
        findings.add("facts", {f"{table.package} names": f"{found}; {tested}"})
        # An old transformers is no problem for those who use NPUMoE alone.
        for name in missing if table in (private.TORCH, private.DEEPSPEED) else ():
            findings.add("problem", Problem(f"{table.package} has no {name}.", table.lacks(name)))
