"""Say what fits: a model's memory and traffic on each rank, for each ep_size and ZeRO stage, and a ds_config.

It reads the model's config alone, and needs transformers. The job is in bf16, with Adam, recomputes each layer
and accumulates gradients.
"""

import argparse
import bisect
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ds_moe_npu.cli.planner import CARD_GIB, GIB, PACKED_BYTES, Job, Sizes, Working, best, ds_config, plans
from ds_moe_npu.utils.log import columns

_MAXIMA = {"ranks": 2**20, "memory": 2**20, "tokens": 2**24, "lora": 2**16}
# The options that save memory, each with the values to advise, the mildest first.
_LEANER: dict[str, Sequence[Any]] = {
    **{name: [True] for name in ("fused_loss", "bf16_optimizer", "offload")},
    "lora": [16],
    "expert_bits": [*PACKED_BYTES],
}
_TOKEN_STEP = 128  # Advice names a multiple of this.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a config.json, a folder with one, or a name on the Hugging Face Hub")
    add("--ranks", type=int, required=True, metavar="N", help="how many devices the job has")
    add("--memory", type=float, default=CARD_GIB, metavar="GIB", help=f"usable on each (default: {CARD_GIB})")
    add("--tokens", type=int, default=4096, metavar="T", help="in a rank's micro-batch (default: 4096)")
    add("--lora", type=int, metavar="R", help="LoRA of this rank on the experts and the linear layers but the head")
    add("--expert-bits", type=int, choices=[*PACKED_BYTES], help="with --lora: pack the frozen routed experts")
    add("--bf16-optimizer", action="store_true", help="keep master weights and Adam's moments in bf16")
    add("--offload", action="store_true", help="keep them, and the gradients, in the host's memory")
    add("--fused-loss", action="store_true", help="the head and the loss are Liger's fused operator")
    add("--trainer", action="store_true", help="write the ds_config for Trainer, LLaMA-Factory, ms-swift or TRL")
    add("--output", type=Path, metavar="FILE", help="write the ds_config to this new file")


def run(args: argparse.Namespace) -> None:
    for flag, maximum in _MAXIMA.items():
        if (value := getattr(args, flag)) is not None and not 0 < value <= maximum:
            raise ValueError(f"--{flag} is {value}, but it should be above 0 and at most {maximum:,}.")
    if args.expert_bits and not args.lora:
        raise ValueError(f"--expert-bits is {args.expert_bits}, but packed experts are frozen. Add --lora R.")
    from deepspeed import DeepSpeedEngine

    from ds_moe_npu.cli.model_sizes import read_sizes
    from ds_moe_npu.engine import zero3
    from ds_moe_npu.utils.private import DEEPSPEED

    leaner = dict(_LEANER)
    if not hasattr(DeepSpeedEngine, "bf16_optimizer_states"):
        del leaner["bf16_optimizer"]
        if args.bf16_optimizer:
            raise ValueError(f"DeepSpeed {DEEPSPEED.version} has no --bf16-optimizer. Upgrade it, or use --offload.")
    model, memory = read_sizes(args.model), args.memory * GIB
    options = args.lora or 0, args.expert_bits, args.bf16_optimizer, args.offload, args.fused_loss, args.trainer
    job = Job(args.ranks, args.tokens, *options, shards_at_stage_3=not DEEPSPEED.is_before(zero3.OLDEST))
    print(*_report(model, job, memory), sep="\n")
    if not job.shards_at_stage_3:
        print(f"Stage 3 has only ep_size 1: more needs DeepSpeed {zero3.OLDEST}, and this is {DEEPSPEED.version}.")
    if (chosen := best(model, job, memory)) is None:
        cures = "".join(f"\n  {flags}" for flags in _cures(model, job, memory, leaner))
        advice = f"It would with any one of these lines:{cures}" if cures else "Only more --memory would help."
        raise ValueError(f"Nothing fits in {args.memory:g} GiB. {advice}")
    text = json.dumps(ds_config(job, chosen), indent=2)
    if not args.trainer:
        print("\nThe ds_config is for a loop of your own. For Trainer, LLaMA-Factory, ms-swift or TRL, add --trainer.")
    print(f"\nOf those that fit, stage {chosen.stage} with ep_size {chosen.ep_size} sends the least:\n{text}")
    if args.output:
        with args.output.open("x", encoding="utf-8") as file:
            print(text, file=file)


def _cures(model: Sizes, job: Job, memory: float, leaner: dict[str, Sequence[Any]]) -> Iterator[str]:
    """The flags of each set of changes that makes the job fit, unless some of them do so on as few ranks."""
    found: list[tuple[set[str], int]] = []
    for changed, lean in _changes(job, leaner):
        cured = _resized(model, lean, memory, changed)
        if cured and not any(earlier <= set(changed) and ranks <= cured.ranks for earlier, ranks in found):
            found.append((set(changed), cured.ranks))
            values = {name.replace("_", "-"): getattr(cured, name) for name in changed}
            yield " ".join(f"--{flag}" if value is True else f"--{flag} {value}" for flag, value in values.items())


def _changes(job: Job, leaner: dict[str, Sequence[Any]]) -> Iterator[tuple[Sequence[str], Job]]:
    """Each set of fields to change, the smallest first, and the job with those options. `_resized` sets the sizes."""
    # An option that is given stays, but 8 bits may become 4.
    names = [name for name in leaner if not getattr(job, name) or name == "expert_bits"] + ["ranks", "tokens"]
    for changed in (each for count in range(len(names)) for each in itertools.combinations(names, count + 1)):
        options = [name for name in changed if name in leaner]
        for values in itertools.product(*(leaner[name] for name in options)):
            lean = job._replace(**dict(zip(options, values, strict=True)))
            if lean.lora or not lean.expert_bits:
                yield changed, lean


def _resized(model: Sizes, job: Job, memory: float, changed: Sequence[str]) -> Job | None:
    """The job with the fewest ranks, a power of two, and then the most tokens that fit. Only `changed` may differ."""
    more_ranks = [2**power for power in range(job.ranks.bit_length(), _MAXIMA["ranks"].bit_length())]
    tokens = range(_TOKEN_STEP, job.tokens, _TOKEN_STEP) if "tokens" in changed else [job.tokens]
    for ranks in more_ranks if "ranks" in changed else [job.ranks]:
        job = job._replace(ranks=ranks)
        if fitting := bisect.bisect(tokens, False, key=lambda each: not best(model, job._replace(tokens=each), memory)):
            return job._replace(tokens=tokens[fitting - 1])
    return None


def _report(model: Sizes, job: Job, memory: float) -> list[str]:
    totals = [["stage", "ep_size", "weights", "gradients", "optimizer", "working*", "total*", "host", "sent*", "fits*"]]
    parts = [["stage", "ep_size", *Working._fields]]
    for plan in plans(model, job):
        layout, fits = [str(plan.stage), str(plan.ep_size)], "yes" if plan.total <= memory else "no"
        sizes = plan.weights, plan.gradients, plan.optimizer, plan.working.total, plan.total, plan.host, plan.sent
        totals.append([*layout, *(f"{size / GIB:.1f}" for size in sizes), fits])
        parts.append([*layout, *(f"{size / GIB:.1f}" for size in plan.working)])
    count = model.dense + model.experts
    return [
        f"{model.name}: {count / 1e9:.1f} billion weights, {model.experts / count:.0%} of them in routed experts",
        f"GiB on each of {job.ranks} ranks, with {job.tokens} tokens in a micro-batch:\n",
        *columns(totals),
        "\n* Estimates. sent is for a step of one micro-batch, with even routing. working has these parts:\n",
        *columns(parts),
        "\nworking = reserve + max(step, gathered + inputs + loss, gathered + max(inputs, accumulation) + layer)",
        "More ranks do not shrink the inputs or the loss.",
    ]
