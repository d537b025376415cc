"""What `expert_bits` costs a pretrained model in loss, and what it saves in bytes and in the time of a new token.

python benchmarks/expert_bits.py

The text is Python's language reference, as the standard library's `pydoc_data` has it. The model is held in bf16.
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor
from transformers import AutoTokenizer

from ds_moe_npu import hf
from ds_moe_npu.utils.log import columns

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LENGTH, PROMPT, NEW_TOKENS = 512, 16, 20


def passages(name: str, count: int) -> Tensor:
    """[count, LENGTH] token ids, from evenly spread places in the text."""
    words = " ".join(topics.values()).split()
    ids = torch.tensor(AutoTokenizer.from_pretrained(name).encode(" ".join(words), verbose=False))
    return ids.unfold(0, LENGTH, (len(ids) - LENGTH) // count)[:count]


def new_token_ms(models: dict[int, Any], ids: Tensor) -> dict[int, float]:
    """Each model's median for one more token of each sequence in `ids`. The models take turns."""
    caches = {bits: model(ids[:, :PROMPT]).past_key_values for bits, model in models.items()}
    times: dict[int, list[float]] = {bits: [] for bits in models}
    for token in ids[:, PROMPT : PROMPT + NEW_TOKENS].split(1, dim=1):
        for bits, model in models.items():
            started = time.perf_counter()
            model(token, past_key_values=caches[bits]).logits.cpu()
            times[bits].append(1000 * (time.perf_counter() - started))
    return {bits: statistics.median(each) for bits, each in times.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, metavar="NAME", help=f"default: {MODEL}")
    parser.add_argument("--passages", type=int, default=16, help=f"of {LENGTH} tokens each (default: 16)")
    args = parser.parse_args()
    if args.passages < 1:
        parser.error("--passages must be at least 1")
    device = get_accelerator().current_device_name()
    ids, models = passages(args.model, args.passages).to(device), {}
    for bits in (None, 8, 4):
        config = {"moe_npu": {"expert_bits": bits}}
        models[bits or 16] = hf.from_pretrained(args.model, config, dtype=torch.bfloat16).to(device)
    losses, sizes = {}, {}
    for bits, model in models.items():
        losses[bits] = statistics.mean(model(row, labels=row).loss.item() for row in ids.split(1))
        sizes[bits] = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    alone, together = new_token_ms(models, ids[:1]), new_token_ms(models, ids)
    rows = [["bits", "loss", "rise", "MiB", "of 16 bits", "a new token, ms", f"of {len(ids)} sequences"]]
    for bits, loss in losses.items():
        memory = f"{sizes[bits] / 2**20:.0f}", f"{sizes[bits] / sizes[16]:.1%}"
        times = f"{alone[bits]:.1f}", f"{together[bits]:.1f}"
        rows.append([str(bits), f"{loss:.4f}", f"{loss / losses[16] - 1:.2%}", *memory, *times])
    print(*columns(rows), sep="\n")


if __name__ == "__main__":
    main()
