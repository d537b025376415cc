"""Rewrite a DeepSpeed MoE checkpoint for another ep_size and world size, optimizer state included.

This also migrates a converted model's checkpoint from format 1 to format 2.
"""

import argparse

from ds_moe_npu.cli import export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    export.add_folders(parser)
    parser.add_argument("--ep-size", type=int, required=True, metavar="N", help="of the job that will resume")
    parser.add_argument("--world-size", type=int, required=True, metavar="M", help="that job's number of ranks")


def run(args: argparse.Namespace) -> None:
    from ds_moe_npu.checkpoint.reshard import reshard

    print(reshard(args.checkpoint, args.output, args.ep_size, args.world_size, args.tag))
