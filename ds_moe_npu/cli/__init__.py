"""The command line.

A command is a module of this package, named in `COMMANDS`. Its docstring is its help, `add_arguments(parser)` declares
its options, and `run(args)` does the work or raises. It imports torch and DeepSpeed inside `run` only, so that
`--help` works where they do not.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from ds_moe_npu.utils.log import message_of

COMMANDS = ("run", "build", "doctor", "bench", "plan", "export", "reshard")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return the exit status."""
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if args.traceback:
            raise
        print(f"ds_moe_npu {args.command}: {message_of(error)}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ds_moe_npu", description="A Mixture-of-Experts layer for DeepSpeed.")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(name, help=description.partition("\n")[0], description=description)
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show where a failure was raised")
        command.set_defaults(run=module.run)
    return parser
