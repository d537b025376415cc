"""What `skip_padding` saves: `step-full` on full and on half-padded batches, beside transformers, in turns.

deepspeed --num_accelerators 2 benchmarks/padding.py

The rows' lengths are spread evenly, and the padding is on the right. The experts' time is that of their kernels,
forward and backward, without the exchange. It is taken in steps of its own, since timing them waits for the device.
"""

import argparse
import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor

import common
from ds_moe_npu import convert, routing_stats
from ds_moe_npu.cli.bench import add_shape_argument, cases, steps


def now() -> float:
    get_accelerator().synchronize()
    return time.perf_counter()


def make_batch(tokens: int, is_padded: bool, device: str) -> dict[str, Tensor]:
    length = min(tokens // 2, cases.SEQUENCE)
    rows = tokens // length
    lengths = (torch.arange(rows) + 0.5) / rows * length if is_padded else torch.full((rows,), length)
    mask = torch.arange(length) < lengths[:, None]
    ids = torch.randint(1, steps.VOCABULARY, (rows, length)) * mask
    inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return {name: value.to(device) for name, value in inputs.items()}


def step(engine: Any, inputs: dict[str, Tensor]) -> tuple[float, float]:
    """The step's seconds on the slowest rank, and its loss."""
    dist.barrier()
    started = now()
    loss = engine(**inputs).loss
    engine.backward(loss)
    engine.step()
    dist.barrier()
    return now() - started, loss.item()


def experts_seconds(engine: Any, inputs: dict[str, Tensor]) -> float:
    """A step's seconds in the phases that a profiler would show as the experts', as the mean over the ranks."""
    total = torch.zeros((), device=engine.device)

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        started = now()
        yield
        if name.startswith("experts"):
            total.add_(now() - started)

    with (
        mock.patch("ds_moe_npu.dispatch.dispatcher.profiler_phases", return_value=phase),
        mock.patch("ds_moe_npu.dispatch.pipeline.profiler_phases", return_value=phase),
    ):
        step(engine, inputs)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def measure(case: cases.Case, repeats: int) -> list[list[str]]:
    model, device = steps.make_model(case), get_accelerator().current_device_name()
    start = functools.partial(steps.start_engine, case=case, model=model)
    engines = {
        "transformers": start("transformers"),
        "skip_padding false": start(cases.OURS),
        "ours": start(cases.OURS),
    }
    convert(engines["skip_padding false"].module, {"moe_npu": {"skip_padding": False}})
    torch.manual_seed(dist.get_rank())
    figures: dict[tuple[str, str], list[list[float]]] = {}
    for _ in range(steps.WARM_UP + repeats):
        for kind in ("full", "half-padded"):
            inputs, losses = make_batch(case.shape.tokens, kind != "full", device), []
            for name, engine in engines.items():
                seconds, loss = step(engine, inputs)
                layers = routing_stats(engine.module, reset=True, group=dist.group.WORLD).values()
                sent = sum(layer.bytes_sent for layer in layers) / dist.get_world_size()
                in_experts = experts_seconds(engine, inputs)
                routing_stats(engine.module, reset=True)
                figures.setdefault((name, kind), []).append([1000 * seconds, 1000 * in_experts, sent / 2**20])
                losses.append(loss)
            if max(losses) - min(losses) > steps.TOLERANCE:
                raise RuntimeError(f"The losses of {list(engines)} differ: {losses}.")
    rows = [["", "batch", "step, ms", "experts, ms", "sent forward, MiB"]]
    for key, runs in figures.items():
        medians = map(statistics.median, zip(*runs[steps.WARM_UP :], strict=True))
        rows.append([*key, *(f"{median:.4g}" if median else "" for median in medians)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_shape_argument(parser)
    parser.add_argument("--repeats", type=int, default=5, help="default: 5")
    args = common.parse_launched(parser)
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    common.use_warm_allocator()
    common.join_launched()
    rows = measure(
        dataclasses.replace(cases.CASES["step-full"], shape=args.shape, ranks=dist.get_world_size()), args.repeats
    )
    common.print_and_leave(rows)


if __name__ == "__main__":
    main()
