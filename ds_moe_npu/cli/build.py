"""Build the extension for the accelerator in use ahead of time.

It goes into TORCH_EXTENSIONS_DIR, or else torch's extension cache, and later jobs load it without a compiler.
DS_ACCELERATOR chooses another accelerator than the one that DeepSpeed detects.
"""

import argparse
import pkgutil

# DeepSpeed's name for the accelerator: its builder.
BUILDERS = {"cpu": "ds_moe_npu.op_builder.cpu:CpuBuilder", "npu": "ds_moe_npu.op_builder.ascend:AscendBuilder"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="show the compiler's commands and output")


def run(args: argparse.Namespace) -> None:
    from deepspeed.accelerator import get_accelerator

    accelerator = get_accelerator().device_name()
    if accelerator not in BUILDERS:
        print(f"There is no extension to build for the {accelerator} accelerator.")
        return
    builder = pkgutil.resolve_name(BUILDERS[accelerator])()
    builder.load(verbose=args.verbose)
    print(f"The {accelerator} extension is ready: {builder.cached_library()}")
    if accelerator == "cpu":
        from ds_moe_npu.op_builder.cpu import WindowBuilder

        WindowBuilder().load(verbose=args.verbose)
        print(f"The decode buffer's window extension is ready: {WindowBuilder().cached_library()}")
