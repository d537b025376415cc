"""Running the contenders of one case: do they agree, what do they save, and how long do they take?"""

import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from ds_moe_npu.bench import contenders, link
from ds_moe_npu.bench.cases import BLOCKING, DENSE, DENSE_SIZE, OURS, PEERS
from ds_moe_npu.bench.workload import Workload

# For the relative difference of the worst row. One token sent to one wrong expert is far beyond either.
TOLERANCE = {"bfloat16": 0.05, "float32": 1e-3}
DECODE_REPEATS = 8  # times as many, since these calls take milliseconds


def measure_case(workload: Workload, repeats: int) -> dict[str, Any]:
    """Each contender's figures, or why it did not run. All ranks call this together."""
    case = workload.case
    layers: dict[str, Any] = {}
    figures: dict[str, dict[str, Any]] = {}
    for name in contenders.names(case):
        try:
            layer = contenders.build(name, workload)
            results, saved_bytes = _first_step(layer, workload)
        except Exception as error:
            if name not in PEERS:
                raise
            figures[name] = {"not_run": str(error).strip().partition("\n")[0] or type(error).__name__}
            continue
        if name == OURS:
            expected = results
        difference = _largest_difference(results, expected)
        layers[name] = layer
        figures[name] = {
            "saved_mib": saved_bytes / 2**20,
            "difference": difference,
            "agrees": difference <= TOLERANCE[case.dtype],
        }

    matrix = torch.randn(DENSE_SIZE, DENSE_SIZE).to(workload.tokens)
    calls = {name: functools.partial(step, layer, workload) for name, layer in layers.items()}
    repeats *= DECODE_REPEATS if case.decode else 1
    # The hidden share is a small difference of three times, so all of them have to take turns.
    unlimited = {f"{name} on loopback": name for name in (OURS, BLOCKING) if case.slow_link}
    calls.update({alias: calls[name] for alias, name in unlimited.items()})
    seconds = median_seconds({**calls, DENSE: functools.partial(torch.mm, matrix, matrix)}, repeats, unlimited)
    for alias, name in unlimited.items():
        figures[name]["loopback_ms"] = 1000 * seconds[alias]
    for name in layers:
        figures[name]["ms"] = 1000 * seconds[name]
    return {
        "threads": torch.get_num_threads(),
        "repeats": repeats,
        "imbalance": workload.imbalance(),
        "explain": layers[OURS].explain(),
        "dense_gflops": 2 * DENSE_SIZE**3 / seconds[DENSE] / 1e9,
        "contenders": figures,
    }


def step(layer: nn.Module, workload: Workload) -> list[Tensor]:
    """The output; and unless decoding, the gradients of the tokens and of every parameter."""
    training = not workload.case.decode
    tokens = workload.tokens.detach().requires_grad_(training)
    with torch.set_grad_enabled(training):
        output = layer(tokens)
    output = output[0] if isinstance(output, tuple) else output
    if not training:
        return [output]
    return [output.detach(), *torch.autograd.grad(output, [tokens, *layer.parameters()], workload.output_grad)]


def median_seconds(
    calls: Mapping[str, Callable[[], object]], repeats: int, unlimited: Collection[str] = ()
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
            with link.unlimited() if name in unlimited and dist.get_rank() == 0 else contextlib.nullcontext():
                barrier()
                accelerator.synchronize()
                started = time.perf_counter()
                calls[name]()
                accelerator.synchronize()
                samples[name].append(time.perf_counter() - started)
                barrier()
    return {name: statistics.median(_largest_of_ranks(torch.tensor(times))) for name, times in samples.items()}


def _first_step(layer: nn.Module, workload: Workload) -> tuple[list[Tensor], int]:
    """Results that do not depend on how a layer arranges its weights, and the other bytes that autograd saved."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()}
    saved = {}

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        results = step(layer, workload)
    if weight_grads := results[2:]:
        squares = torch.stack([grad.float().square().sum() for grad in weight_grads])
        results[2:] = [squares.sum(dim=0, keepdim=True).sqrt()]
    return results, sum(storage.nbytes() for storage in saved.values())


def _largest_difference(results: list[Tensor], expected: list[Tensor]) -> float:
    rows = [
        ((actual.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1)).flatten()
        for actual, wanted in zip(results, expected, strict=True)
    ]
    # JSON has no NaN, and no collective promises to pass one on.
    return _largest_of_ranks(torch.cat(rows).nan_to_num(torch.finfo(torch.float32).max).amax(0, keepdim=True))[0]


def _largest_of_ranks(values: Tensor) -> list[float]:
    values = values.to(get_accelerator().current_device_name())
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.tolist()
