"""Write the whole model of a DeepSpeed MoE checkpoint as safetensors files.

Experts get their global numbers, and weights come from the fp32 master copies where there are any.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folders(parser)
    parser.add_argument(
        "--hf", metavar="MODEL", help="write a folder that transformers opens, with this model's config and tokenizer"
    )


def add_folders(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT_DIR", help="the folder given to save_checkpoint")
    parser.add_argument("output", type=Path, metavar="OUT_DIR", help="a folder that is new or empty")
    parser.add_argument("--tag", help="which of the folder's checkpoints (default: the latest)")


def run(args: argparse.Namespace) -> None:
    if args.hf is None:
        from ds_moe_npu.checkpoint.export import export

        print(export(args.checkpoint, args.output, args.tag))
    else:
        from ds_moe_npu.hf.export import export_folder

        print(export_folder(args.checkpoint, args.output, args.hf, args.tag))
