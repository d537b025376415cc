"""Time the layer beside stock MoE, DeepSpeed's AutoEP and transformers.

All get the same weights, tokens and routes, and their results are checked against each other. They take turns within
one process, and the medians are reported: first with an allocator that keeps freed memory, then with glibc's defaults.
All the cases take about six minutes on two cores.
"""

import argparse
import dataclasses
import json
import signal
import sys

from ds_moe_npu.bench import launch, report, table
from ds_moe_npu.bench.cases import CASES, FINE, Case, Shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--cases", nargs="+", choices=CASES, metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    add_shape_argument(parser, None, "alone it is the one case that runs; with --cases it replaces their sizes")
    add("--repeats", type=_positive, default=7, metavar="N", help="timed rounds (default: 7; 8 times more to decode)")
    add("--threads", type=_positive, metavar="N", help="CPU threads, shared out among the ranks (default: torch's)")
    add("--warm-only", action="store_true", help="skip the second pass, with the default allocator")
    add("--timeout", type=_positive, default=900, metavar="SECONDS", help="for each set of ranks (default: 900)")


def add_shape_argument(
    parser: argparse.ArgumentParser, default: Shape | None = FINE, note: str = "default: those of the case `fine`"
) -> None:
    meaning = "tokens per rank, hidden size, expert width, experts and choices per token"
    parser.add_argument("--shape", type=_shape, default=default, metavar="T,H,F,E,K", help=f"{meaning} ({note})")


def run(args: argparse.Namespace) -> None:
    cases = _selected_cases(args.cases, args.shape)
    # Leave by an exception, so that the ranks are ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    machine, warm = launch.measure(cases, args.repeats, args.threads, args.timeout, warm=True)
    default = None
    if not args.warm_only:
        _, default = launch.measure(cases, max(args.repeats // 2, 1), args.threads, args.timeout, warm=False)
    results = report.assemble(machine, cases, warm, default)
    print(json.dumps(results, indent=2) if args.json else table.render(results))
    if results["failures"]:
        raise RuntimeError("; ".join(results["failures"]))


def _selected_cases(names: list[str] | None, shape: Shape | None) -> list[Case]:
    cases = [CASES[name] for name in dict.fromkeys(names or CASES)]
    if shape is None:
        return cases
    if names is None:
        return [Case("custom", shape)]
    return [case.resized(shape) for case in cases]


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _shape(text: str) -> Shape:
    sizes = [_positive(part) for part in text.split(",")]
    if len(sizes) != len(dataclasses.fields(Shape)):
        raise argparse.ArgumentTypeError(f"{text!r} is not five sizes, such as 2048,1024,384,64,8")
    try:
        return Shape(*sizes)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
