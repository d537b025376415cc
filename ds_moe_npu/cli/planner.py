"""What a job would take on each rank, in bytes, for each `ep_size` and ZeRO stage. Everything is in bf16.

docs/zero-3.md has the method, and says how far each figure has been checked.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

GIB = 2**30
CARD_GIB = 61  # what an Ascend card of "64 GB" offers
EXPERT_GROUP = 178_956_971  # the most weights that DeepSpeed puts in one optimizer group of experts
BUCKET = 50_000_000  # values in ZeRO's buckets
RESERVE = 4 * GIB  # for the device's runtime, its communicators and a fragmented heap
BUSIEST = 2  # times the mean of the rows, on the rank that gets the most


class Layer(NamedTuple):
    """The routed experts of one layer."""

    experts: int
    k: int
    hidden: int
    width: int
    weights: int
    sides: int  # rows plus columns, over all matrices: LoRA has so many weights for each of its ranks


class Sizes(NamedTuple):
    name: str
    dense: int  # weights outside the routed experts
    dense_sides: int  # as `Layer.sides`, of the linear layers but the head
    depth: int
    hidden: int
    vocabulary: int
    layers: Sequence[Layer]

    @property
    def experts(self) -> int:
        return sum(layer.weights for layer in self.layers)


class Job(NamedTuple):
    ranks: int
    tokens: int = 4096  # in a rank's micro-batch
    lora: int = 0  # its rank, or 0 to tune in full
    bf16_optimizer: bool = False
    offload: bool = False


class Plan(NamedTuple):
    stage: int
    ep_size: int
    weights: float
    gradients: float
    optimizer: float  # master weights and Adam's moments, on the device
    host: float  # the same and the gradients, where they are offloaded
    working: float  # an estimate: activations, gathered weights, buckets and the reserve
    sent: float  # in a step of one micro-batch

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.working


def plans(model: Sizes, job: Job) -> list[Plan]:
    most = math.gcd(job.ranks, *(layer.experts for layer in model.layers))
    return [plan(model, job, stage, size) for stage in (2, 3) for size in range(1, most + 1) if most % size == 0]


def best(model: Sizes, job: Job, memory: float) -> Plan | None:
    """Of those that fit, the one that sends the least."""
    return min((each for each in plans(model, job) if each.total <= memory), key=lambda each: each.sent, default=None)


def plan(model: Sizes, job: Job, stage: int, ep_size: int) -> Plan:
    dense_adapters = job.lora * model.dense_sides
    experts, expert_adapters = model.experts / ep_size, job.lora * sum(layer.sides for layer in model.layers) / ep_size
    # How many weights a rank uses, how many of those it trains, and how many ranks use the same ones.
    kinds = [
        (model.dense + dense_adapters, dense_adapters if job.lora else model.dense, job.ranks),
        (experts + expert_adapters, expert_adapters if job.lora else experts, job.ranks // ep_size),
    ]
    weights = sum(2 * used / (holders if stage == 3 else 1) for used, _, holders in kinds)
    share = sum(trained / holders for _, trained, holders in kinds)
    gradients, optimizer = 2 * share, (6 if job.bf16_optimizer else 12) * share
    # Stage 2 all-reduces the gradients, and gathers the new weights. Stage 3 gathers for each pass, and scatters.
    moved = ((3 * trained if stage == 2 else 2 * used + trained, holders) for used, trained, holders in kinds)
    sent = sum(2 * values * (holders - 1) / holders for values, holders in moved)
    if stage == 3:  # A layer's dense weights are gathered once more, to recompute it.
        sent += 2 * max(model.dense - 2 * model.vocabulary * model.hidden, 0) * (job.ranks - 1) / job.ranks
    sent += sum(_tokens_sent(layer, job.tokens, ep_size) for layer in model.layers)
    # The step widens the gradients to the masters' dtype a group at a time, or at stage 3 a subgroup at a time.
    (_, dense_trained, _), (_, experts_trained, replicas) = kinds
    expert_group = min(experts_trained, max(EXPERT_GROUP, experts_trained / len(model.layers)))
    widened = max(dense_trained / job.ranks, expert_group / replicas) if stage == 2 else min(share, 10 * BUCKET)
    working = _working(model, job, stage, ep_size, 0 if job.offload else widened)
    if job.offload:
        return Plan(stage, ep_size, weights, 0, 0, optimizer * 4 / 3, working, sent)
    return Plan(stage, ep_size, weights, gradients, optimizer, 0, working, sent)


def _tokens_sent(layer: Layer, tokens: int, ep_size: int) -> float:
    """With even routing. A token goes once to each rank that has experts for it.

    Five rows travel for it: the token, its answer, their gradients, and the token again when it is recomputed.
    """
    elsewhere = math.comb(layer.experts - layer.experts // ep_size, layer.k) / math.comb(layer.experts, layer.k)
    return tokens * (ep_size - 1) * (1 - elsewhere) * (5 * 2 * layer.hidden + 12 * layer.k)


def _working(model: Sizes, job: Job, stage: int, ep_size: int, widened: float) -> float:
    """With each layer recomputed. The peak is in the loss, in one layer's backward pass, or in the optimizer's step."""
    largest = max(model.layers, key=lambda layer: layer.weights)
    layer_weights = largest.weights / ep_size + model.dense / model.depth
    rows = job.tokens * largest.k * (BUSIEST if ep_size > 1 else 1)
    in_layer: float = 2 * (rows * (4 * largest.hidden + 6 * largest.width) + 20 * job.tokens * model.hidden)
    in_layer += 0 if job.lora else 2 * layer_weights  # its gradients, before they are reduced
    in_loss = 10 * job.tokens * model.vocabulary + 2 * model.vocabulary * model.hidden
    kept = 2 * job.tokens * model.hidden * model.depth
    gathered = 2 * (2 * max(layer_weights, model.vocabulary * model.hidden) + 10 * BUCKET) if stage == 3 else 0
    in_step = (2 if job.bf16_optimizer else 4) * widened
    return max(kept + gathered + max(in_layer, in_loss), in_step) + 2 * 3 * BUCKET + RESERVE


def ds_config(job: Job, chosen: Plan) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": chosen.stage, "reduce_bucket_size": BUCKET}
    if chosen.stage == 3:
        # By default ZeRO keeps gathered weights that it will soon need again, and small ones for good.
        zero |= {"sub_group_size": 10 * BUCKET, "stage3_prefetch_bucket_size": BUCKET, "stage3_max_reuse_distance": 0}
        zero |= {"stage3_max_live_parameters": 10 * BUCKET, "stage3_param_persistence_threshold": 0}
    else:
        zero |= {"allgather_bucket_size": BUCKET}
    if job.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    bf16 = {"enabled": True}
    if job.bf16_optimizer:
        bf16 |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    batch = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0}
    return {**batch, "bf16": bf16, "zero_optimization": zero, "moe_npu": {"ep_size": chosen.ep_size}}
