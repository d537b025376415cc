"""What `expert_bits` costs a pretrained model in loss, and what it saves in bytes.

python benchmarks/expert_bits.py

The text is Python's language reference, as the standard library's `pydoc_data` has it. The model is held in bf16.
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor
from transformers import AutoTokenizer

from ds_moe_npu import hf
from ds_moe_npu.utils.log import columns

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LENGTH = 512


def passages(name: str, count: int) -> Tensor:
    """[count, LENGTH] token ids, from evenly spread places in the text."""
    words = " ".join(topics.values()).split()
    ids = torch.tensor(AutoTokenizer.from_pretrained(name).encode(" ".join(words), verbose=False))
    return ids.unfold(0, LENGTH, (len(ids) - LENGTH) // count)[:count]


@torch.no_grad()
def measure(name: str, bits: int | None, ids: Tensor) -> tuple[float, int, float]:
    """The mean loss, the model's bytes, and the seconds that loading took."""
    started, device = time.perf_counter(), get_accelerator().current_device_name()
    model = hf.from_pretrained(name, {"moe_npu": {"expert_bits": bits}}, dtype=torch.bfloat16).to(device)
    seconds = time.perf_counter() - started
    losses = [model(row, labels=row).loss.item() for row in ids.to(device).split(1)]
    return sum(losses) / len(losses), sum(each.nbytes for each in (*model.parameters(), *model.buffers())), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, metavar="NAME", help=f"default: {MODEL}")
    parser.add_argument("--passages", type=int, default=16, help=f"of {LENGTH} tokens each (default: 16)")
    args = parser.parse_args()
    if args.passages < 1:
        parser.error("--passages must be at least 1")
    ids = passages(args.model, args.passages)
    found = {bits or 16: measure(args.model, bits, ids) for bits in (None, 8, 4)}
    rows = [["bits", "loss", "rise", "MiB", "of 16 bits", "loading, s"]]
    for bits, (loss, size, seconds) in found.items():
        rise, share = loss / found[16][0] - 1, size / found[16][1]
        rows.append([str(bits), f"{loss:.4f}", f"{rise:.2%}", f"{size / 2**20:.0f}", f"{share:.1%}", f"{seconds:.1f}"])
    print(*columns(rows), sep="\n")


if __name__ == "__main__":
    main()
