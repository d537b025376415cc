"""Say what fits: a model's memory and traffic on each rank, for each ep_size and ZeRO stage, and a ds_config.

It reads the model's config alone, and needs transformers. The job is in bf16, with Adam, recomputes each layer
and accumulates gradients.
"""

from __future__ import annotations

import argparse
import bisect
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ds_moe_npu.utils.log import columns

if TYPE_CHECKING:
    from ds_moe_npu.cli.model_sizes import Layer, Sizes

GIB = 2**30
CARD_GIB = 61  # what an Ascend card of "64 GB" offers
EXPERT_GROUP = 178_956_971  # the most weights that DeepSpeed puts in one optimizer group of experts
BUCKET = 50_000_000  # values in ZeRO's buckets
RESERVE = 4 * GIB  # for the device's runtime, its communicators and a fragmented heap
BUSIEST = 2  # times the mean of the rows, on the rank that gets the most
# For a weight of a packed expert. 4 bits have a 16-bit scale for 32 weights, and 8 bits only one for a whole row.
PACKED_BYTES = {8: 1, 4: 1 / 2 + 2 / 32}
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


# The estimates. docs/zero-3.md has their method, and says how far each figure has been checked.


class Job(NamedTuple):
    ranks: int
    tokens: int = 4096  # in a rank's micro-batch
    lora: int = 0  # its rank, or 0 to tune in full
    expert_bits: int | None = None  # of the routed experts, which are then frozen and packed
    bf16_optimizer: bool = False
    offload: bool = False
    fused_loss: bool = False
    trainer: bool = False  # whether transformers' Trainer runs it
    shards_at_stage_3: bool = True  # whether its DeepSpeed takes an `ep_size` above 1 there

    @property
    def packing(self) -> float:
        """The size of the experts' weights, as a share of that in bf16."""
        return PACKED_BYTES[self.expert_bits] / 2 if self.expert_bits else 1

    @property
    def bf16_moments(self) -> bool:
        """The CPU Adam that Trainer makes keeps them in fp32, and ms-swift takes no other from a ds_config."""
        return self.bf16_optimizer and not (self.offload and self.trainer)


class Working(NamedTuple):
    """Memory beyond weights, gradients and optimizer, with each layer recomputed."""

    inputs: float  # of all layers
    gathered: float  # weights, at stage 3
    loss: float
    layer: float  # one layer's backward pass, with its experts unpacked
    accumulation: float  # stage 2 collects a micro-batch's gradients beside the sum of the earlier ones
    step: float  # the optimizer's
    reserve: float  # with ZeRO's buckets

    @property
    def total(self) -> float:
        """The peak is in the loss, a layer or the step. Backward frees the inputs as it collects the gradients."""
        passes = self.gathered + max(self.inputs + self.loss, self.layer + max(self.inputs, self.accumulation))
        return max(passes, self.step) + self.reserve


class Plan(NamedTuple):
    """What the job takes on each rank with one layout, in bytes."""

    stage: int
    ep_size: int
    weights: float
    gradients: float
    optimizer: float  # master weights and Adam's moments, on the device
    host: float  # the same and the gradients, where they are offloaded
    working: Working
    sent: float  # in a step of one micro-batch

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.working.total


def plans(model: Sizes, job: Job) -> list[Plan]:
    most = math.gcd(job.ranks, *(layer.experts for layer in model.layers))
    sizes = [size for size in range(1, most + 1) if most % size == 0]
    ep_sizes = {2: sizes, 3: sizes if job.shards_at_stage_3 else [1]}
    return [plan(model, job, stage, size) for stage in ep_sizes for size in ep_sizes[stage]]


def best(model: Sizes, job: Job, memory: float) -> Plan | None:
    """Of those that fit, the one that sends the least."""
    return min((each for each in plans(model, job) if each.total <= memory), key=lambda each: each.sent, default=None)


def plan(model: Sizes, job: Job, stage: int, ep_size: int) -> Plan:
    dense_adapters = job.lora * model.dense_sides
    experts, expert_adapters = model.experts / ep_size, job.lora * sum(layer.sides for layer in model.layers) / ep_size
    # How many weights a rank uses, how many of those it trains, and how many ranks use the same ones.
    kinds = [
        (model.dense + dense_adapters, dense_adapters if job.lora else model.dense, job.ranks),
        (job.packing * experts + expert_adapters, expert_adapters if job.lora else experts, job.ranks // ep_size),
    ]
    weights = sum(2 * used / (holders if stage == 3 else 1) for used, _, holders in kinds)
    dense_share, expert_share = (trained / holders for _, trained, holders in kinds)
    masters = (2 if job.bf16_optimizer else 4) * (dense_share + expert_share)
    optimizer = masters + 2 * (2 if job.bf16_moments else 4) * (dense_share + expert_share)
    # Stage 2 keeps the whole gradient of a weight that the rank owns a part of.
    embedding = model.embedding if stage == 2 and not job.lora else 0
    gradients = 2 * (max(dense_share, embedding) + expert_share)
    # Stage 2 all-reduces the gradients, and gathers the new weights. Stage 3 gathers for each pass, and scatters.
    moved = ((3 * trained if stage == 2 else 2 * used + trained, holders) for used, trained, holders in kinds)
    sent = sum(2 * values * (holders - 1) / holders for values, holders in moved)
    if stage == 3:  # A layer's dense weights are gathered once more, to recompute it.
        sent += 2 * model.dense_in_layer * model.depth * (job.ranks - 1) / job.ranks
    # Five rows travel for a token: itself, its answer, their gradients, and itself again when it is recomputed.
    sent += sum(_tokens_leaving(each, job.tokens, ep_size) * (10 * each.hidden + 12 * each.k) for each in model.layers)
    working = Working(
        inputs=2 * job.tokens * model.hidden * model.depth,
        gathered=_gathered(model, job, ep_size) if stage == 3 else 0,
        loss=_loss(model, job, stage),
        layer=_layer_backward(model, job, ep_size),
        accumulation=gradients if stage == 2 and not job.offload else 0,
        step=0 if job.offload else _step(model, job, stage, ep_size, dense_share, expert_share),
        reserve=RESERVE + 2 * 2 * BUCKET,  # a bucket, and the copy that is reduced
    )
    if job.offload:  # The host has the gradients in the masters' dtype.
        return Plan(stage, ep_size, weights, 0, 0, optimizer + masters, working, sent)
    return Plan(stage, ep_size, weights, gradients, optimizer, 0, working, sent)


def _tokens_leaving(layer: Layer, tokens: int, ep_size: int) -> float:
    """With even routing. A token goes once to each other rank that has experts for it."""
    elsewhere = math.comb(layer.experts - layer.experts // ep_size, layer.k) / math.comb(layer.experts, layer.k)
    return tokens * (ep_size - 1) * (1 - elsewhere)


def _gathered(model: Sizes, job: Job, ep_size: int) -> float:
    """A layer or the head, and the bucket or the one weight that ZeRO-3 fetches ahead."""
    part = job.packing / ep_size if ep_size < job.ranks else 0  # Experts that have no replica are whole already.
    # A fused loss reads the head without calling it, so ZeRO-3 keeps it until the whole backward pass ends.
    head = model.embedding if job.fused_loss else 0
    in_use = max(part * model.largest_layer.weights + model.dense_in_layer + head, model.embedding)
    return 2 * (in_use + max(BUCKET, part * model.largest_layer.largest_stack))


def _loss(model: Sizes, job: Job, stage: int) -> float:
    head, logits = 0 if job.lora else model.embedding, job.tokens * model.vocabulary
    last_norm = 8 * job.tokens * model.hidden  # its input in fp32, the normalised values and its output
    if not job.fused_loss:
        # The log-softmax, its gradient and that of the logits, in fp32. Then the last in bf16, and the head's gradient.
        return last_norm + max(3 * 4 * logits, 2 * logits + 2 * head)
    # Liger's Ascend kernel makes all logits in bf16, and overwrites them with their gradient. It returns the gradients
    # of the hidden values and of the head, even a frozen one.
    saved_head = model.embedding if stage == 3 else 0  # It outlives its release, and ZeRO-3 gathers another.
    return last_norm + 2 * (logits + job.tokens * model.hidden + model.embedding + saved_head)


def _layer_backward(model: Sizes, job: Job, ep_size: int) -> float:
    layer, (skew, chunks) = model.largest_layer, (BUSIEST, 2) if ep_size > 1 else (1, 1)
    rows = skew * job.tokens * layer.k
    # Each row keeps the output's gradient, the hidden row, and the gated pre-activation with its gradient.
    kept = 2 * rows * (layer.hidden + 5 * layer.width)
    # The chunk at work has three more hidden rows, or later the input's gradient. The weights' gradients come last.
    in_chunk = 2 * rows / chunks * max(3 * layer.width, layer.hidden)
    gradients = 0 if job.lora else 2 * (layer.weights / ep_size + model.dense_in_layer)
    # A token that arrives lies beside its output's gradient. For one that leaves, a gradient goes and one returns.
    leaving = _tokens_leaving(layer, job.tokens, ep_size)
    in_exchange = 2 * 2 * (min(skew * leaving, job.tokens * (ep_size - 1)) + leaving) * layer.hidden
    # Between two linear layers, a norm keeps a value in fp32 and in bf16, and attention its input and output: 10 bytes
    # for two sides.
    in_dense = 5 * job.tokens * model.dense_sides / model.depth
    unpacked = 2 * layer.weights / ep_size if job.expert_bits else 0
    in_layer = kept + max(in_chunk, gradients) + in_exchange + in_dense + unpacked
    return max(in_layer, 0 if job.lora else 2 * model.embedding)  # The embedding's gradient comes after all layers.


def _step(model: Sizes, job: Job, stage: int, ep_size: int, dense_share: float, expert_share: float) -> float:
    """ZeRO copies the gradients of one group at a time into the masters' dtype, and Adam needs as much again."""
    copies = 2 * (2 if job.bf16_optimizer else 4)
    if stage == 3:  # A subgroup ends with the weight that fills it.
        subgroup = 10 * BUCKET + model.largest_layer.largest_stack / job.ranks
        return copies * min(max(dense_share, expert_share), subgroup)
    # Stage 2 frees a group's own gradients as it goes, and starts with the dense weights.
    expert_group = min(expert_share, max(EXPERT_GROUP * ep_size / job.ranks, expert_share / len(model.layers)))
    return max((copies - 2) * dense_share, (copies - 2) * expert_group - 2 * dense_share)


def ds_config(job: Job, chosen: Plan) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": chosen.stage, "reduce_bucket_size": BUCKET}
    if chosen.stage == 3:
        # By default ZeRO keeps gathered weights that it will soon need again, and small ones for good.
        zero |= {"sub_group_size": 10 * BUCKET, "stage3_prefetch_bucket_size": BUCKET, "stage3_max_reuse_distance": 0}
        zero |= {"stage3_max_live_parameters": 10 * BUCKET, "stage3_param_persistence_threshold": 0}
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    else:
        zero |= {"allgather_bucket_size": BUCKET}
    if job.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    bf16 = {"enabled": True}
    if job.bf16_optimizer:
        bf16 |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": job.bf16_moments}
    training: dict[str, Any] = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0}
    if job.trainer:  # It refuses numbers that differ from its arguments, and DeepSpeed alone refuses "auto".
        training = dict.fromkeys([*training, "gradient_accumulation_steps"], "auto")
    ours = {"ep_size": chosen.ep_size} | ({"expert_bits": job.expert_bits} if job.expert_bits else {})
    return {**training, "bf16": bf16, "zero_optimization": zero, "moe_npu": ours}
