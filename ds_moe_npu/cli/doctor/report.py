"""What the doctor found, and how it passes from the examining process to the user."""

import dataclasses
import json
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from ds_moe_npu.utils.log import columns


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
