"""How far lending evens out the ranks' rows, on a pretrained model's routes for the manual that ships with Python.

deepspeed --num_accelerators 8 benchmarks/lending.py

It counts rows and times nothing, so the ranks may share cores.
"""

import argparse
import statistics
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from transformers import AutoTokenizer

import common
from ds_moe_npu import hf, routing_stats

LENGTH = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="default: %(default)s")
    parser.add_argument("--sequences", type=int, default=2, help=f"of {LENGTH} tokens, on each rank (default: 2)")
    parser.add_argument("--spare-experts", type=int, default=2, help="default: 2")
    parser.add_argument("--seed", type=int, default=0, help="chooses the passages (default: 0)")
    args = common.parse_launched(parser)
    if args.sequences < 1 or args.spare_experts < 1:
        parser.error("--sequences and --spare-experts must be at least 1")
    common.join_launched()
    device, world = get_accelerator().current_device_name(), dist.get_world_size()

    text = torch.tensor(AutoTokenizer.from_pretrained(args.model).encode("\n".join(topics.values())))
    generator = torch.Generator().manual_seed(args.seed * world + dist.get_rank())
    starts = torch.randint(len(text) - LENGTH, (args.sequences, 1), generator=generator)
    config = {"moe_npu": {"ep_size": world, "spare_experts": args.spare_experts}}
    model = hf.from_pretrained(args.model, config, dtype=torch.bfloat16).to(device).train()
    with torch.no_grad():
        model(text[starts + torch.arange(LENGTH)].to(device), use_cache=False, logits_to_keep=1)

    layers = routing_stats(model).values()
    rows = [["The busiest rank's rows over the mean", "mean of the layers", "worst layer"]]
    for name, field in (("without lending", "rank_load"), ("with it", "rank_load_after_lending")):
        ratios = [max(load) / statistics.mean(load) for load in (getattr(layer, field) for layer in layers)]
        rows.append([name, f"{statistics.mean(ratios):.3f}", f"{max(ratios):.3f}"])
    common.print_and_leave(rows)


if __name__ == "__main__":
    main()
