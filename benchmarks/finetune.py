"""Fine-tuning a Qwen3-MoE: the memory that loading and saving take.

deepspeed --num_accelerators 4 benchmarks/finetune.py memory

For the time of a step, run `ds_moe_npu bench --cases step-full`.
"""

import argparse
import contextlib
import functools
import os
import tempfile
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import common
from ds_moe_npu import hf
from ds_moe_npu.cli.bench import add_shape_argument, machine
from ds_moe_npu.cli.bench.baselines import qwen3_config
from ds_moe_npu.cli.bench.cases import Shape
from ds_moe_npu.utils.log import columns
from ds_moe_npu.utils.private import skip_cpu_all_reduce
from scaling import peak_bytes

LAYERS, VOCABULARY, HEAD = 2, 4096, 64
HOST = torch.device("cpu")


def build(shape: Shape) -> Any:
    heads = max(shape.hidden // HEAD, 1)
    config = qwen3_config(
        shape,
        vocab_size=VOCABULARY,
        num_hidden_layers=LAYERS,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4 if heads % 4 == 0 else heads,
        head_dim=HEAD,
        norm_topk_prob=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def memory(shape: Shape) -> list[str]:
    """Of the host, where `from_pretrained` puts the weights. The ranks must be on one machine."""
    with contextlib.ExitStack() as stack:
        facts: list[Any] = [None] * 3
        if dist.get_rank() == 0:
            folder, model = stack.enter_context(tempfile.TemporaryDirectory()), build(shape)
            model.save_pretrained(Path(folder, "in"))
            sizes = {name: parameter.nbytes for name, parameter in model.named_parameters()}
            facts = [folder, sum(sizes.values()), sum(size for name, size in sizes.items() if ".experts." in name)]
            del model
        dist.broadcast_object_list(facts)
        folder, size, experts = facts
        loaded = []

        def load() -> None:
            loaded.append(hf.from_pretrained(Path(folder, "in"), {"moe_npu": {"ep_size": dist.get_world_size()}}))
            # transformers leaves the other weights mapped from the file, where they count only once they are read.
            for parameter in loaded[0].parameters():
                parameter.detach().max()

        peaks = [peak_bytes(load, HOST)]
        peaks.append(peak_bytes(functools.partial(hf.save_pretrained, loaded[0], Path(folder, "out")), HOST))
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, peaks)
    rows = [["rise of the peak", "loading, MiB", "of the model", "saving, MiB", "of the model"]]
    for rank, rises in enumerate(everyone):
        rows.append(
            [f"rank {rank}", *(text for rise in rises for text in (f"{rise / 2**20:.0f}", f"{rise / size:.0%}"))]
        )
    return [f"the model has {size / 2**20:.0f} MiB, {experts / size:.0%} of it experts", *columns(rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory"])
    add_shape_argument(parser)
    args = common.parse_launched(parser)

    skip_cpu_all_reduce()
    deepspeed.init_distributed(verbose=False)
    torch.set_num_threads(max(torch.get_num_threads() // int(os.environ.get("LOCAL_SIZE", "1")), 1))
    lines = memory(args.shape)
    if dist.get_rank() == 0:
        about = machine.describe()
        print(f"{LAYERS} layers of {args.shape}, {dist.get_world_size()} ranks, {about['processor']}", *lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
