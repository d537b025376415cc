"""How the scripts of this folder start and end."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from ds_moe_npu.cli.bench import machine
from ds_moe_npu.cli.bench.launch import WARM_ALLOCATOR, local_ranks
from ds_moe_npu.utils.log import columns
from ds_moe_npu.utils.private import skip_cpu_all_reduce


def use_warm_allocator() -> None:
    """Start this script again if need be, since glibc reads its settings at start-up."""
    if not WARM_ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **WARM_ALLOCATOR})


@contextlib.contextmanager
def single_rank() -> Iterator[torch.device]:
    """Make this process a job of one rank, with DeepSpeed's chatter on standard error."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        yield machine.join(Path(folder, "meeting"), 0, 1)
        dist.destroy_process_group()


def parse_launched(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The arguments of a script that needs the launcher."""
    parser.add_argument("--local_rank", type=int, help="passed by the launcher")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with the launcher, as --help shows")
    return args


def join_launched() -> None:
    """Join the launcher's ranks. CPU ranks divide the machine's threads."""
    if get_accelerator().device_name() == "cpu":
        skip_cpu_all_reduce()
        torch.set_num_threads(max(torch.get_num_threads() // local_ranks(), 1))
    else:
        get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.init_distributed(verbose=False)


def print_and_leave(rows: Sequence[Sequence[str]]) -> None:
    """Print rank 0's table, and end the job."""
    if dist.get_rank() == 0:
        print(*columns(rows), sep="\n")
    dist.barrier()
    dist.destroy_process_group()
