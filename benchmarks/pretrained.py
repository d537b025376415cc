"""A pretrained model on one rank, with our experts implementation and with grouped_mm, in turns.

python benchmarks/pretrained.py

It times a training pass, which is forward and backward, and each new token of one sequence. The text is Python's own
help, since the routes depend on it.
"""

import argparse
import functools
import itertools
import statistics
import sys
import time
from pydoc_data.topics import topics
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import common
import ds_moe_npu.hf
from ds_moe_npu.cli.bench import machine
from ds_moe_npu.cli.bench.cases import DTYPES, OURS
from ds_moe_npu.cli.bench.steps import TOLERANCE
from ds_moe_npu.utils.log import columns

PEER = "grouped_mm"
PROMPT = 32  # tokens


def now() -> float:
    get_accelerator().synchronize()
    return time.perf_counter()


def train(model: Any, ids: Tensor, losses: dict[str, float]) -> list[float]:
    model.train()
    started = now()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    seconds = now() - started
    model.zero_grad()
    losses[model.get_experts_implementation()[""]] = loss.item()
    return [seconds]


def generate(model: Any, prompt: Tensor, tokens: int) -> list[float]:
    """The seconds of each step after the prefill."""
    marks = []

    def mark(_: Tensor, scores: Tensor) -> Tensor:
        marks.append(now())
        return scores

    options = {"min_new_tokens": tokens + 1, "max_new_tokens": tokens + 1, "do_sample": False}
    model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), logits_processor=[mark], **options)
    return [end - start for start, end in itertools.pairwise(marks)]


def compare(model: Any, work: Any, repeats: int) -> list[str]:
    """Both medians and their ratio. The two share one copy of the weights, and their first round is not counted."""
    seconds: dict[str, list[float]] = {OURS: [], PEER: []}
    for turn in range(1 + repeats):
        for name in (PEER, OURS) if turn % 2 else (OURS, PEER):
            model.set_experts_implementation(name)
            measured = work()
            seconds[name] += measured if turn else []
    ours, theirs = (1000 * statistics.median(each) for each in seconds.values())
    return [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="default: %(default)s")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=512, help="in a training pass (default: 512)")
    parser.add_argument("--new_tokens", type=int, default=16, help="timed in each round of generating (default: 16)")
    parser.add_argument("--repeats", type=int, default=4, help="timed rounds (default: 4)")
    args = parser.parse_args()
    if args.tokens < 2 or min(args.new_tokens, args.repeats) < 1:
        parser.error("--tokens must be at least 2, and --new_tokens and --repeats at least 1")
    common.use_warm_allocator()

    device, text = get_accelerator().device_name(), "\n".join(topics[name] for name in sorted(topics))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(text, truncation=True, max_length=args.tokens, return_tensors="pt").input_ids.to(device)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype, experts_implementation=OURS)
    model.to(device)
    losses: dict[str, float] = {}
    training = compare(model, functools.partial(train, model, ids, losses), args.repeats)
    generating = compare(model, functools.partial(generate, model, ids[:, :PROMPT], args.new_tokens), args.repeats)

    model.set_experts_implementation(OURS)
    about = machine.describe()
    print(f"{args.model} in {args.dtype} on {about['device']}; {about['processor']}; {torch.get_num_threads()} threads")
    print(*ds_moe_npu.explain(model).splitlines()[:3], sep="\n")
    rows = [["", f"{OURS}, ms", f"{PEER}, ms", "speed-up"]]
    print(*columns([*rows, [f"training, {ids.numel()} tokens", *training], ["a new token", *generating]]), sep="\n")
    print(f"The loss is {losses[OURS]:.4f}, and {losses[PEER]:.4f} with {PEER}.")
    if not abs(losses[OURS] - losses[PEER]) <= TOLERANCE:
        sys.exit(f"pretrained.py: the losses differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
