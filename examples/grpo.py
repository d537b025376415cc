"""Teach a small random Mixture-of-Experts model to count on, by reinforcement learning with TRL's GRPOTrainer.

    deepspeed --num_accelerators 2 examples/grpo.py

This is an ordinary TRL script, apart from `hf.enable`. The policy and the reference model are both shared out among the
ranks, and the rollouts use the decode buffer.
"""

import argparse
import os
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset
from deepspeed.accelerator import get_accelerator
from tokenizers import Tokenizer, decoders, models
from train_lm import join_ranks, positive, say
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

from ds_moe_npu import hf

DIGITS, END = "0123456789", "."
ANSWER_LENGTH = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, default=Path("out/grpo"), metavar="DIR", help="for the models (default: out/grpo)")
    add("--steps", type=positive, default=60, help="default: 60")
    add("--stock", action="store_true", help="the same run without ds_moe_npu: every rank holds all the experts")
    add("--local_rank", type=int, help="passed by the launcher")
    args = parser.parse_args()
    if args.local_rank is None and "LOCAL_RANK" not in os.environ:
        parser.error("start this script with the launcher: deepspeed --num_accelerators 2 grpo.py ...")
    return args


def write_model(folder: Path) -> None:
    """A random Qwen3-MoE that knows the digits. TRL loads the policy and the reference model from this folder."""
    letters = Tokenizer(models.BPE({letter: number for number, letter in enumerate(DIGITS + END)}, []))
    letters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=END, pad_token=END)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    experts = {"num_experts": 4 * dist.get_world_size(), "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    words = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    set_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **sizes, **experts, **words))
    model.save_pretrained(folder)


def counts_on(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """The share of the answer's places whose digit follows the one before: "78" goes on with "9012"."""
    return [
        sum(before + digit in DIGITS + "0" for before, digit in zip(prompt[-1] + answer, answer, strict=False))
        / ANSWER_LENGTH
        for prompt, answer in zip(prompts, completions, strict=True)
    ]


def main() -> None:
    args = parse_arguments()
    join_ranks()
    on_cpu = get_accelerator().device_name() == "cpu"
    if on_cpu:  # Otherwise accelerate gives every rank all the cores.
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    if dist.get_rank() == 0:
        write_model(args.out / "start")
    dist.barrier()

    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5_000_000},
        "moe_npu": {"ep_size": dist.get_world_size(), "decode": {}},
    }
    if not args.stock:
        hf.enable(config)
    arguments = GRPOConfig(
        str(args.out),
        deepspeed=config,
        beta=0.02,  # above 0, so that there is a reference model
        max_steps=args.steps,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=ANSWER_LENGTH,
        learning_rate=3e-3,
        adam_epsilon=1e-5,
        use_cpu=on_cpu,
        bf16=not on_cpu,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to=[],
    )
    prompts = [{"prompt": (2 * DIGITS)[first : first + length]} for first in range(10) for length in range(1, 5)]
    trainer = GRPOTrainer(str(args.out / "start"), counts_on, arguments, Dataset.from_list(prompts))
    trainer.train()
    trainer.save_model()
    trainer.save_state()

    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    say(f"the reward went from {statistics.mean(rewards[:5]):.2f} to {statistics.mean(rewards[-5:]):.2f}")
    say(f"plain transformers opens {args.out}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
