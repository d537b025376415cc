"""Say what fits: a model's memory and traffic on each rank, for each ep_size and ZeRO stage, and a ds_config.

It reads the model's config alone, and needs transformers. The job is in bf16, with Adam, and recomputes each layer.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from ds_moe_npu.cli.planner import CARD_GIB, GIB, Job, Plan, Sizes, best, ds_config, plans

_MAXIMA = {"ranks": 2**20, "memory": 2**20, "tokens": 2**24, "lora": 2**16}
_LEANER: dict[str, Any] = {
    "--bf16-optimizer": {"bf16_optimizer": True},
    "--offload": {"offload": True},
    "--lora 16": {"lora": 16},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a config.json, a folder with one, or a name on the Hugging Face Hub")
    add("--ranks", type=int, required=True, metavar="N", help="how many devices the job has")
    add("--memory", type=float, default=CARD_GIB, metavar="GIB", help=f"usable on each (default: {CARD_GIB})")
    add("--tokens", type=int, default=4096, metavar="T", help="in a rank's micro-batch (default: 4096)")
    add("--lora", type=int, metavar="R", help="LoRA of this rank on the experts and the linear layers but the head")
    add("--bf16-optimizer", action="store_true", help="keep master weights and Adam's moments in bf16")
    add("--offload", action="store_true", help="keep them, and the gradients, in the host's memory")
    add("--output", type=Path, metavar="FILE", help="write the ds_config to this new file")


def run(args: argparse.Namespace) -> None:
    for flag, maximum in _MAXIMA.items():
        if (value := getattr(args, flag)) is not None and not 0 < value <= maximum:
            raise ValueError(f"--{flag} is {value}, but it should be above 0 and at most {maximum:,}.")
    from ds_moe_npu.cli.model_sizes import read_sizes

    model, memory = read_sizes(args.model), args.memory * GIB
    job = Job(args.ranks, args.tokens, args.lora or 0, args.bf16_optimizer, args.offload)
    print(*_report(model, job, memory), sep="\n")
    if (chosen := best(model, job, memory)) is None:
        cures = [flag for flag, change in _LEANER.items() if best(model, job._replace(**change), memory)]
        advice = f"It would with {' or '.join(cures)}." if cures else "Use more ranks, or fewer --tokens."
        raise ValueError(f"Nothing fits in {args.memory:g} GiB. {advice}")
    text = json.dumps(ds_config(job, chosen), indent=2)
    print(f"\nOf those that fit, stage {chosen.stage} with ep_size {chosen.ep_size} sends the least:\n{text}")
    if args.output:
        with args.output.open("x", encoding="utf-8") as file:
            print(text, file=file)


def _report(model: Sizes, job: Job, memory: float) -> list[str]:
    from ds_moe_npu.cli.bench.report import columns

    def row(plan: Plan) -> list[str]:
        sizes = (plan.weights, plan.gradients, plan.optimizer, plan.working, plan.total, plan.host, plan.sent)
        fits = "yes" if plan.total <= memory else "no"
        return [str(plan.stage), str(plan.ep_size), *(f"{size / GIB:.1f}" for size in sizes), fits]

    count = model.dense + model.experts
    header = ["stage", "ep_size", "weights", "gradients", "optimizer", "working*", "total*", "host", "sent*", "fits*"]
    return [
        f"{model.name}: {count / 1e9:.1f} billion weights, {model.experts / count:.0%} of them in routed experts",
        f"GiB on each of {job.ranks} ranks, with {job.tokens} tokens in a micro-batch:\n",
        *columns([header, *map(row, plans(model, job))]),
        "\n* Estimates. working is activations, gathered weights, buckets and a reserve for the runtime.",
        "  sent is for a step of one micro-batch, with even routing.",
    ]
