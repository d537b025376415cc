"""Teach a pretrained Mixture-of-Experts chat model to answer as Python's docstrings do, by LoRA on its experts.

    deepspeed --num_accelerators 2 examples/finetune_chat.py

This is an ordinary Trainer script, apart from `hf.enable`, and `hf.save_pretrained`, which merges the adapters.
"""

import argparse
import importlib
import inspect
import os
import random
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from peft import LoraConfig, get_peft_model
from train_lm import join_ranks, positive, say
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

from ds_moe_npu import hf

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODULES = ("base64", "calendar", "heapq", "inspect", "itertools", "math", "os", "os.path", "shutil", "statistics")
QUESTION = "What does Python's {} do?"
ASKED = QUESTION.format("textwrap.dedent")  # from none of those modules
HELD_OUT = 16


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add(
        "--model", default=MODEL, metavar="NAME", help=f"a folder, or a name on the Hugging Face Hub (default: {MODEL})"
    )
    add("--out", type=Path, default=Path("out/chat"), metavar="DIR", help="for the tuned model (default: out/chat)")
    add("--steps", type=positive, default=12, help="default: 12")
    add("--lr", type=float, default=1e-3, help="default: 1e-3")
    add("--expert-bits", type=int, choices=(8, 4), help="hold the frozen experts in this many bits")
    add("--stock", action="store_true", help="the same run without ds_moe_npu: every rank holds all the experts")
    add("--local_rank", type=int, help="passed by the launcher")
    args = parser.parse_args()
    if args.local_rank is None and "LOCAL_RANK" not in os.environ:
        parser.error("start this script with the launcher: deepspeed --num_accelerators 2 finetune_chat.py ...")
    if args.stock and args.expert_bits:
        parser.error("--expert-bits needs ds_moe_npu, which --stock turns off")
    return args


def summaries() -> list[tuple[str, str]]:
    """Questions about functions of the standard library, each with the sentence that opens its docstring."""
    found = {}
    for module in MODULES:
        for name, function in inspect.getmembers(importlib.import_module(module), callable):
            summary = (inspect.getdoc(function) or "").partition("\n")[0]
            if not name.startswith("_") and summary.endswith(".") and "->" not in summary:
                found[summary] = QUESTION.format(f"{module}.{name}")
    pairs = [(question, summary) for summary, question in found.items()]
    random.Random(0).shuffle(pairs)
    return pairs


def prompt(tokenizer: Any, question: str) -> list[int]:
    # Granite's own system message is long, and has today's date in it.
    messages = [{"role": "system", "content": "You know Python."}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def example(tokenizer: Any, question: str, summary: str) -> dict[str, list[int]]:
    """Only the answer counts in the loss."""
    asked, answered = prompt(tokenizer, question), tokenizer.encode(summary + tokenizer.eos_token)
    return {"input_ids": asked + answered, "labels": [-100] * len(asked) + answered}


def answer(model: Any, tokenizer: Any) -> str:
    """All ranks call this, since each holds some of the experts."""
    ids = torch.tensor([prompt(tokenizer, ASKED)], device=model.device)
    output = model.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=40, do_sample=False)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True, clean_up_tokenization_spaces=False)


def training_arguments(args: argparse.Namespace, config: dict[str, Any], on_cpu: bool) -> TrainingArguments:
    return TrainingArguments(
        str(args.out),
        deepspeed=config,
        max_steps=args.steps,
        per_device_train_batch_size=4,
        learning_rate=args.lr,
        use_cpu=on_cpu,
        bf16=not on_cpu,
        logging_steps=4,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=args.steps,
        save_strategy="no",
        report_to=[],
    )


def main() -> None:
    args = parse_arguments()
    join_ranks()
    started, on_cpu = time.monotonic(), get_accelerator().device_name() == "cpu"
    if on_cpu:  # Otherwise accelerate gives every rank all the cores.
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5_000_000},
        "moe_npu": {"ep_size": dist.get_world_size(), "expert_bits": args.expert_bits},
    }
    if not args.stock:
        hf.enable(config)
    arguments = training_arguments(args, config, on_cpu)
    say(f"loading {args.model}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        # Many CPUs have no instructions for bf16.
        model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32" if on_cpu else "bfloat16")
    except (OSError, ValueError) as error:
        sys.exit(f"finetune_chat.py: {error}")
    before = answer(model.to(arguments.device), tokenizer)
    say(f"question: {ASKED}\nanswer before: {before}")

    set_seed(arguments.seed)
    model.gradient_checkpointing_enable()
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(model, LoraConfig(r=4, target_modules=[], target_parameters=targets, task_type="CAUSAL_LM"))
    data = [example(tokenizer, *pair) for pair in summaries()]
    collator = DataCollatorForSeq2Seq(tokenizer)
    trainer = Trainer(model, arguments, collator, train_dataset=data[HELD_OUT:], eval_dataset=data[:HELD_OUT])
    trainer.train()
    after = answer(model, tokenizer)

    say(f"saving to {args.out}")
    if not args.stock:
        hf.save_pretrained(model, args.out)
    elif dist.get_rank() == 0:
        model.merge_and_unload().save_pretrained(args.out)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(args.out)
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    say(f"\nquestion: {ASKED}\nanswer before: {before}\nanswer after: {after}")
    say(f"the held-out loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    say(f"it took {time.monotonic() - started:.0f} s. Plain transformers opens {args.out}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
