"""Rollouts of a pretrained model: what the decode buffer gains, and how far generation and training route apart.

deepspeed --num_accelerators 2 benchmarks/rollouts.py speed
deepspeed --num_accelerators 2 benchmarks/rollouts.py routes
"""

import argparse
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor
from transformers import AutoTokenizer

import common
from ds_moe_npu import convert, explain, hf, recording_routes, replaying_routes

TOPICS = ("tides", "rainbows", "inflation", "vaccines", "compilers", "glaciers", "magnets", "elections")
ASKS = ("Explain {} to a child.", "Write a short story about {}.")


def prompts(tokenizer: Any, count: int) -> Any:
    """Other ones on each rank, padded on the left. Granite's own system message has today's date in it."""
    system, ask = {"role": "system", "content": "Be helpful."}, ASKS[dist.get_rank() % len(ASKS)]
    chats = [[system, {"role": "user", "content": ask.format(topic)}] for topic in TOPICS[:count]]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return batch.to(get_accelerator().current_device_name())


def load(name: str, dtype: torch.dtype) -> Any:
    config = {"moe_npu": {"ep_size": dist.get_world_size(), "decode": {}}}
    return hf.from_pretrained(name, config, dtype=dtype).to(get_accelerator().current_device_name())


def from_all(values: Any) -> list[Any]:
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, values)
    return gathered


def generate_greedily(model: Any, batch: Any, tokens: int) -> tuple[list[list[int]], list[float]]:
    """The sequences, and the seconds of each step after the prefill."""
    times = []

    def stamp(_: Tensor, scores: Tensor) -> Tensor:
        get_accelerator().synchronize()
        times.append(time.perf_counter())
        return scores

    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    sequences = model.generate(**batch, **lengths, do_sample=False, logits_processor=[stamp])
    return sequences.tolist(), torch.tensor(times, dtype=torch.float64).diff().tolist()


def speed(args: argparse.Namespace, tokenizer: Any) -> list[list[str]]:
    model = load(args.model, torch.float32)
    rows = [["sequences a rank", "ms a step, without decode", "with decode", "speed-up", "same text"]]
    for count in (1, len(TOPICS)):
        texts, seconds = [], {False: list[float](), True: list[float]()}
        for decode in (False, True) * args.repeats:
            convert(model, {"moe_npu": {"decode": {} if decode else None}})
            text, steps = generate_greedily(model, prompts(tokenizer, count), args.tokens)
            if ("schedule: decode buffer" in explain(model)) != decode:
                sys.exit(f"rollouts.py: the layers took another schedule.\n{explain(model)}")
            texts.append(text)
            seconds[decode] += steps
        without, with_it = (1000 * statistics.median(each) for each in seconds.values())
        same = all(from_all(all(text == texts[0] for text in texts)))
        rows.append([str(count), f"{without:.0f}", f"{with_it:.0f}", f"{without / with_it:.2f}", str(same)])
    return rows


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def routes(args: argparse.Namespace, tokenizer: Any) -> list[list[str]]:
    model, batch, new = load(args.model, torch.bfloat16), prompts(tokenizer, len(TOPICS)), args.tokens
    torch.manual_seed(dist.get_rank())
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": new, "max_new_tokens": new}
    with recording_routes(model) as rollout:
        output = model.generate(**batch, **sampling, output_logits=True, return_dict_in_generate=True)
    sampled = output.sequences[:, -new:]
    promised = log_probabilities(torch.stack(output.logits, dim=1), sampled)
    mask = torch.cat([batch["attention_mask"], torch.ones_like(sampled[:, 1:])], dim=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "use_cache": False}

    rows = [["training pass", "routes that differ", "tokens with such a route", "mean gap in log p", "largest gap"]]
    for name, replayed in (("routing freely", torch.zeros_like(mask)), ("replaying", mask)):
        with replaying_routes(model, rollout.ids, replayed), recording_routes(model) as training:
            logits = model.train()(output.sequences[:, :-1], **inputs, logits_to_keep=new).logits.detach()
        unlike = (training.ids.sort().values != rollout.ids.sort().values).any(dim=2)
        # Only the tokens that were decoded one at a time: the prompts went through a whole pass both times.
        unlike = torch.cat(from_all(unlike.unflatten(0, mask.shape)[:, 1 - new :].cpu()))
        gaps = torch.cat(from_all((log_probabilities(logits, sampled) - promised).abs().cpu()))
        shares = (f"{flags.float().mean():.1%}" for flags in (unlike, unlike.any(dim=2)))
        rows.append([name, *shares, f"{gaps.mean():.4f}", f"{gaps.max():.3f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "routes"])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=48, help="new ones in each sequence (default: 48)")
    parser.add_argument("--repeats", type=int, default=3, help="of speed (default: 3)")
    args = common.parse_launched(parser)
    if args.tokens < 2 or args.repeats < 1:
        parser.error("--tokens must be at least 2, and --repeats at least 1")
    common.join_launched()
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    rows = {"speed": speed, "routes": routes}[args.what](args, tokenizer)
    common.print_and_leave(rows)


if __name__ == "__main__":
    main()
