"""Time the layer beside its baselines, and find the best settings for your machine.

Under a launcher (deepspeed --module ds_moe_npu bench --model DIR) it runs on all the ranks and their devices, times
each schedule and chunk count beside stock MoE, AutoEP and the vendor's usual sequence, and prints the moe_npu settings
that won. Without one it runs the standard cases on this machine's device, with an allocator that keeps freed memory
and then with glibc's defaults, which takes about six minutes on two cores. Either way the implementations get the same
weights and routes, take turns, and have their values checked. The case prefill and the whole training steps, step-*,
run only when named.
"""

import argparse
import dataclasses
import json
import os
import signal
import sys
from pathlib import Path

from ds_moe_npu.cli.bench import launch, report
from ds_moe_npu.cli.bench.cases import CASES, DTYPES, FINE, STANDARD, Case, Shape

MODEL_TOKENS = 4096
TUNING_CHUNKS, MAX_CHUNKS = (1, 2, 4, 8), 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--output", type=Path, metavar="FILE", help="also write the JSON there, free of the launcher's own lines")
    cases = f"any of {', '.join(CASES)} (default: all but prefill and step-*; under a launcher, fine)"
    add("--cases", nargs="+", choices=CASES, metavar="CASE", help=cases)
    sizes = parser.add_mutually_exclusive_group()
    add_shape_argument(sizes, None, "alone it is the one case that runs; with --cases it replaces their sizes")
    sizes.add_argument("--model", type=Path, metavar="PATH", help="take the shape from this config.json or its folder")
    add(
        "--tokens",
        type=_positive,
        metavar="T",
        help=f"tokens per rank (default: the shape's; {MODEL_TOKENS} with --model)",
    )
    dtype = "of all the cases (default: bfloat16, which PyTorch multiplies slowly on a CPU without such instructions)"
    add("--dtype", choices=DTYPES, help=dtype)
    chunks = f"chunk counts to time the pipeline with (default: under a launcher, {' '.join(map(str, TUNING_CHUNKS))})"
    add("--chunks", nargs="+", type=_chunks, metavar="N", help=chunks)
    add("--repeats", type=_positive, default=7, metavar="N", help="timed rounds (default: 7; 8 times more to decode)")
    add("--threads", type=_positive, metavar="N", help="CPU threads, divided among the ranks (default: torch's)")
    add("--warm-only", action="store_true", help="skip the second pass, with the default allocator")
    timeout = "for each set of ranks; under a launcher, for each turn of an implementation (default: 900)"
    add("--timeout", type=_positive, default=900, metavar="SECONDS", help=timeout)


def add_shape_argument(
    parser: argparse._ActionsContainer, default: Shape | None = FINE, note: str = "default: those of the case `fine`"
) -> None:
    meaning = "tokens per rank, hidden size, expert width, experts and choices per token"
    parser.add_argument("--shape", type=_shape, default=default, metavar="T,H,F,E,K", help=f"{meaning} ({note})")


def run(args: argparse.Namespace) -> None:
    cases = _selected_cases(args, launch.launched_ranks())
    # Leave by an exception, so that the ranks are ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    machine, warm = launch.measure(cases, args.repeats, args.threads, args.timeout, warm=True)
    # The launcher ends all ranks when one fails, so the verdict is left to rank 0.
    if cases[0].tuning and os.environ["RANK"] != "0":
        return
    default = None
    if not (args.warm_only or cases[0].tuning):
        _, default = launch.measure(cases, max(args.repeats // 2, 1), args.threads, args.timeout, warm=False)
    results = report.assemble(machine, cases, warm, default)
    print(json.dumps(results, indent=2) if args.json else report.render(results), flush=True)
    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text(json.dumps(results, indent=2) + "\n")
    if results["failures"]:
        raise RuntimeError("; ".join(results["failures"]))


def _selected_cases(args: argparse.Namespace, launched_ranks: int | None) -> list[Case]:
    from ds_moe_npu.cli.model_sizes import read_layer_sizes

    shape = Shape(MODEL_TOKENS, **read_layer_sizes(args.model)) if args.model else args.shape
    if shape and not args.cases:
        cases = [Case("custom", shape)]
    else:
        cases = [CASES[name] for name in dict.fromkeys(args.cases or (["fine"] if launched_ranks else STANDARD))]
        cases = [case.resized(shape or case.shape) for case in cases]
    if args.tokens:
        cases = [case.resized(dataclasses.replace(case.shape, tokens=args.tokens)) for case in cases]
    if args.dtype:
        cases = [dataclasses.replace(case, dtype=args.dtype) for case in cases]
    chunks = tuple(dict.fromkeys(args.chunks or ()))
    if launched_ranks:
        if own := [case.name for case in cases if case.slow_link or case.step]:
            raise ValueError(f"The case {own[0]} starts its own ranks. Run it without the launcher.")
        chunks = chunks or TUNING_CHUNKS
        return [dataclasses.replace(case, ranks=launched_ranks, chunks=chunks, tuning=True) for case in cases]
    exchanging = [case for case in cases if case.ranks > 1 and not case.step]
    if chunks and not exchanging:
        raise ValueError(
            "--chunks needs several ranks and one layer. Use the launcher, or add --cases loopback or slow-link."
        )
    return [dataclasses.replace(case, chunks=chunks) if case in exchanging else case for case in cases]


def _chunks(text: str) -> int:
    if _positive(text) > MAX_CHUNKS:
        raise argparse.ArgumentTypeError(f"{text} is more than the {MAX_CHUNKS} that moe_npu.chunks allows")
    return int(text)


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
