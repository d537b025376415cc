"""Running the implementations of one case: are they right, what do they save, and how long do they take?"""

import contextlib
import dataclasses
import functools
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn
from torch.nn import functional

from ds_moe_npu.cli.bench import baselines, launch
from ds_moe_npu.cli.bench.baselines import arranged
from ds_moe_npu.cli.bench.cases import DENSE, OURS, ZENTORCH
from ds_moe_npu.cli.bench.workload import Workload, route
from ds_moe_npu.utils.collective_errors import gather_objects
from ds_moe_npu.utils.log import message_of

DECODE_REPEATS = 8  # times as many, since these calls take milliseconds
DENSE_SIZES = (128, 256, 512, 1024, 2048)
DENSE_LIMIT_S = 1.0

# Told whose turn begins, or None between turns, so that a rank's death can be blamed on that implementation.
Announce = Callable[[str | None], object]
# For the relative difference of the worst token or matrix. One token sent to one wrong expert is far beyond either.
TOLERANCE = {"bfloat16": 0.05, "float32": 1e-3}
PROBES = 16


def measure_case(
    workload: Workload, repeats: int, dropped: Mapping[str, str] | None = None, announce: Announce = lambda _: None
) -> dict[str, Any]:
    """Each implementation's figures, or why it did not run. All ranks call this together.

    `dropped` names the implementations that have failed in an earlier attempt, with the reasons.
    """
    case, expected = workload.case, reference(workload)
    layers: dict[str, Any] = {}
    figures: dict[str, dict[str, Any]] = {}
    for name in baselines.names(case):
        if dropped and name in dropped:
            figures[name] = {"not_run": dropped[name]}
            continue
        announce(name)
        figures[name] = _build_and_check(name, workload, expected, layers)
        get_accelerator().empty_cache()
    announce(None)

    calls: dict[str, Callable[[], object]]
    calls = {name: functools.partial(step, layer, workload) for name, layer in layers.items()}
    repeats *= DECODE_REPEATS if case.decode else 1
    # The hidden share is a small difference of three times, so all of them have to take turns.
    unlimited = {f"{name} on loopback": name for name in layers if case.slow_link and name in case.settings}
    calls.update({alias: calls[name] for alias, name in unlimited.items()})
    dense_size = None
    if not case.tuning:
        dense_size, calls[DENSE] = _dense_matmul(workload.tokens)
    seconds = median_seconds(calls, repeats, unlimited, announce)
    for alias, name in unlimited.items():
        figures[name]["loopback_ms"] = 1000 * seconds[alias]
    for name in layers:
        figures[name]["ms"] = 1000 * seconds[name]
    return {
        "threads": torch.get_num_threads(),
        "repeats": repeats,
        "imbalance": workload.imbalance(),
        "explain": layers[OURS].explain() if OURS in layers else "",
        "dense_size": dense_size,
        "dense_gflops": dense_size and 2 * dense_size**3 / seconds[DENSE] / 1e9,
        "contenders": figures,
    }


def step(layer: nn.Module, workload: Workload) -> list[Tensor]:
    """The output; and in training, the gradients of the tokens and of every parameter."""
    training = workload.case.training
    tokens = workload.tokens.detach().requires_grad_(training)
    with torch.set_grad_enabled(training):
        output = layer(tokens)
    output = output[0] if isinstance(output, tuple) else output
    if not training:
        return [output]
    return [output.detach(), *torch.autograd.grad(output, [tokens, *layer.parameters()], workload.output_grad)]


def median_seconds(
    calls: Mapping[str, Callable[[], object]],
    repeats: int,
    unlimited: Collection[str] = (),
    announce: Announce = lambda _: None,
) -> dict[str, float]:
    """Time the calls in turns, in an order that changes each round. A call lasts until the last rank has finished.

    Behind the slow link, the calls named in `unlimited` run with its limit lifted.
    """
    accelerator, order, shuffler = get_accelerator(), list(calls), random.Random(0)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    barrier = dist.barrier if dist.get_world_size() > 1 else lambda: None
    for _ in range(repeats):
        shuffler.shuffle(order)
        for name in order:
            announce(name)
            with launch.unlimited() if name in unlimited and dist.get_rank() == 0 else contextlib.nullcontext():
                barrier()
                accelerator.synchronize()
                started = time.perf_counter()
                calls[name]()
                accelerator.synchronize()
                samples[name].append(time.perf_counter() - started)
                barrier()
    announce(None)
    return {name: statistics.median(largest_of_ranks(torch.tensor(times))) for name, times in samples.items()}


def _dense_matmul(like: Tensor) -> tuple[int, Callable[[], object]]:
    """The largest square product that is expected to take under `DENSE_LIMIT_S`, and its size. All ranks agree on it.

    On a processor without bf16 instructions, `torch.mm` takes a hundred times as long in bf16 as in fp32.
    """
    for size in DENSE_SIZES:
        matrix = torch.randn(size, size).to(like)
        product = functools.partial(torch.mm, matrix, matrix)
        if size == DENSE_SIZES[-1] or 8 * median_seconds({DENSE: product}, 3)[DENSE] > DENSE_LIMIT_S:
            break
    return size, product


def _build_and_check(name: str, workload: Workload, expected: list[Tensor], layers: dict[str, Any]) -> dict[str, Any]:
    """Build an implementation and check its first step. If it runs as it was asked to, it is added to `layers`."""
    case, failure = workload.case, None
    try:
        layer: Any = baselines.build(name, workload)
        if name in case.settings and layers:
            # Ours come first, and share their weights: a large model's would not fit once for each setting.
            for parameter, first in zip(layer.parameters(), next(iter(layers.values())).parameters(), strict=True):
                parameter.data = first.data
    except Exception as error:
        if case.needs(name):
            raise
        failure = message_of(error)
    if failure := _first_of_ranks(failure):
        return {"not_run": failure}
    try:
        if name == ZENTORCH:  # it keeps packed weights between calls, so a first call alone proves too little
            prompt = torch.randn(1, case.shape.experts, case.shape.hidden, generator=torch.Generator().manual_seed(0))
            step(layer, dataclasses.replace(workload, tokens=prompt.to(workload.tokens)))
        results, saved_bytes = _first_step(layer, workload)
    except Exception as error:
        # Other ranks may be waiting in one of the step's collectives. Only ending them all gets them out.
        if case.needs(name) or case.ranks > 1:
            raise
        return {"not_run": message_of(error)}
    if failure := _first_of_ranks(_fell_back(layer, case.settings.get(name, {}))):
        return {"not_run": failure}
    (difference,) = largest_of_ranks(largest_difference(results, expected))
    agrees = difference <= TOLERANCE[case.dtype]
    if name == ZENTORCH and not agrees:
        return {"not_run": f"its values are wrong: they differ from the reference by {difference:.2g}"}
    layers[name] = layer
    return {"saved_mib": saved_bytes / 2**20, "difference": difference, "agrees": agrees}


def _fell_back(layer: Any, settings: Mapping[str, Any]) -> str | None:
    """What our layer ran in place of the schedule that `settings` ask for, and why."""
    if "schedule" not in settings:
        return None
    (ran,) = (line.removeprefix("schedule: ") for line in layer.explain().splitlines() if line.startswith("schedule: "))
    return None if ran.startswith(settings["schedule"]) else f"the layer falls back to {ran}"


def _first_step(layer: nn.Module, workload: Workload) -> tuple[list[Tensor], int]:
    """The digest of a step's results, and the bytes that autograd saved beside the weights."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()}
    saved = {}

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        results = step(layer, workload)
    digest = digest_of(results, dict(layer.named_parameters()))
    get_accelerator().synchronize()  # a device reports its errors late
    return digest, sum(storage.nbytes() for storage in saved.values())


def _first_of_ranks(text: str | None) -> str | None:
    return next(filter(None, gather_objects(text)), None)


def largest_of_ranks(values: Tensor) -> list[float]:
    values = values.to(get_accelerator().current_device_name())
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.tolist()


def reference(workload: Workload) -> list[Tensor]:
    """The digest of the right values. Each rank's tokens in turn visit all ranks, and what they get is summed."""
    case, training = workload.case, workload.case.training
    given = {"router": workload.router, "gate_up_proj": workload.gate_up, "down_proj": workload.down}
    router, gate_up, down = (weight.detach().float().requires_grad_(training) for weight in given.values())
    for source in range(case.ranks):
        both = torch.cat([workload.tokens, workload.output_grad]).float()
        dist.broadcast(both, source)
        tokens = both[0].detach().requires_grad_(training)
        ids, weights = route(tokens, router, case.shape.k)
        output, ids = torch.zeros_like(tokens), ids.cpu()  # one wait for the device, and not one for each expert
        for expert, first, second in zip(workload.experts, gate_up.unbind(), down.unbind(), strict=True):
            rows, slots = (index.to(tokens.device) for index in torch.where(ids == expert))
            gate, up = (tokens[rows] @ first.T).chunk(2, dim=1)
            output.index_add_(0, rows, weights[rows, slots, None] * ((functional.silu(gate) * up) @ second.T))
        sums = [output.detach()]
        if training:
            router.grad = None
            output.backward(both[1])
            sums += _grads(tokens, router)
        for part in sums:
            dist.all_reduce(part)
        if source == workload.rank:
            own = sums
    return digest_of([*own, *_grads(gate_up, down)] if training else own, given)


def digest_of(results: list[Tensor], parameter_names: Iterable[str]) -> list[Tensor]:
    """A step's results as rows to compare: one for each token, and one for each matrix of weights.

    A matrix's gradient is multiplied by a few fixed random vectors, so that no copy of it has to be kept.
    """
    rows = [result.float().flatten(0, -2) for result in results[:2]]
    if weight_grads := results[2:]:
        for grads in arranged(zip(parameter_names, weight_grads, strict=True)):
            probes = torch.randn(grads[0].shape[1], PROBES, generator=torch.Generator().manual_seed(0))
            probes = probes.to(grads[0].device)
            rows.append(torch.stack([(grad.float() @ probes).flatten() for grad in grads]))
    return rows


def largest_difference(actual: list[Tensor], expected: list[Tensor]) -> Tensor:
    """The relative difference of this rank's worst row, [1].

    A row that is small by chance has large relative rounding errors, so it counts as one of the average size.
    """
    differences = []
    for rows, wanted in zip(actual, expected, strict=True):
        sizes = wanted.norm(dim=1)
        differences.append((rows - wanted).norm(dim=1) / sizes.maximum(sizes.mean()).clamp(min=1e-6))
    # JSON has no NaN, and no collective promises to pass one on.
    return torch.cat(differences).nan_to_num(torch.finfo(torch.float32).max).amax(0, keepdim=True)


def _grads(*leaves: Tensor) -> list[Tensor]:
    return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
