"""Train a tiny model for long on awkward batches. Fails on a hang, a value that is not finite, or growing memory."""

import argparse
import contextlib
import faulthandler
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

import ds_moe_npu
from ds_moe_npu.cli.bench import machine
from ds_moe_npu.utils.log import columns

HIDDEN, EXPERTS_PER_RANK, MAX_TOKENS = 32, 2, 512
ALLOWED_GROWTH_MIB = 8


class Model(nn.Module):
    """One dropless layer, and one with DeepSpeed's default gate and a capacity limit."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        section = {"num_experts": EXPERTS_PER_RANK * ranks, "ep_size": ranks, "k": 2, "intermediate_size": 48}
        sections = ({**section, "router": {"balance": "bias"}, "shared_intermediate_size": 16}, section)
        self.layers = nn.ModuleList(ds_moe_npu.NPUMoE.from_config({"moe_npu": each}, HIDDEN) for each in sections)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and how often the first layer chose each expert."""
        x, balance, counts = tokens, tokens.new_zeros(()), []
        for layer in self.layers:
            output, l_aux, chosen = layer(x)
            x, balance = x + output, balance + l_aux
            counts.append(chosen)
        return (x - tokens.roll(1, -1)).square().sum() / max(tokens.numel(), 1) + 0.01 * balance, counts[0]


def batch(step: int, rank: int) -> Tensor:
    """A rank is empty one time in five, and all are every 97th step. In a third of the steps all tokens are alike."""
    shared, own = random.Random(step), random.Random(f"{step} {rank}")
    count = 0 if step % 97 == 96 or own.random() < 0.2 else int(MAX_TOKENS ** own.random())
    tokens = torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(own.getrandbits(31)))
    if shared.random() < 1 / 3:
        return 0.01 * tokens + torch.randn(HIDDEN, generator=torch.Generator().manual_seed(step))
    return tokens


def memory_mib(device: torch.device) -> float:
    on_device = 0 if device.type == "cpu" else get_accelerator().memory_allocated()
    return (psutil.Process().memory_info().rss + on_device) / 2**20


def train(rank: int, args: argparse.Namespace, folder: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(args.ranks), LOCAL_SIZE=str(args.ranks))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "steps_per_print": 10**9,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.002, "torch_adam": True}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 2**16},
    }
    with contextlib.redirect_stdout(sys.stderr):
        device = machine.join(folder / "meeting", rank, args.ranks)
        engine = ds_moe_npu.initialize(model=Model(args.ranks), config=config)[0]
    memory, sizes, losses, idle = [], [], [], 0
    for step in range(args.steps):
        faulthandler.dump_traceback_later(args.step_timeout, exit=True)
        tokens = batch(step, rank).to(device)
        loss, counts = engine(tokens)
        engine.backward(loss)
        engine.step()
        if not all(value.isfinite().all() for value in (loss, *engine.parameters())):
            raise FloatingPointError(f"rank {rank} has a loss or weight that is not finite at step {step}")
        dist.all_reduce(counts := counts.clone())
        idle += not counts.view(args.ranks, -1)[rank].any()
        memory.append(memory_mib(device))
        sizes.append(len(tokens))
        losses += [loss.item()] if len(tokens) else []
    faulthandler.cancel_dump_traceback_later()
    result = {"memory": memory, "sizes": sizes, "losses": losses, "idle": idle}
    (folder / f"{rank}.json").write_text(json.dumps(result))
    dist.destroy_process_group()


def report(results: list[dict[str, Any]], steps: int) -> float:
    """Print a table, and return the largest growth of a rank's memory after the first quarter, in MiB."""
    rows = [["rank", "tokens", "empty steps", "steps with idle experts", "loss", "peak MiB by quarter"]]
    growth = []
    for rank, result in enumerate(results):
        peaks = [max(result["memory"][steps * part // 4 : steps * (part + 1) // 4]) for part in range(4)]
        growth.append(max(peaks) - peaks[0])
        sizes, tenth = result["sizes"], max(len(result["losses"]) // 10, 1)
        first, last = (sum(part) / tenth for part in (result["losses"][:tenth], result["losses"][-tenth:]))
        cells = [rank, f"{min(sizes)} to {max(sizes)}", sizes.count(0), result["idle"], f"{first:.2f} to {last:.2f}"]
        rows.append([*map(str, cells), " ".join(f"{peak:.1f}" for peak in peaks)])
    print(*columns(rows), sep="\n")
    return max(growth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--step-timeout", type=int, default=120, help="seconds after which a step counts as hung")
    args = parser.parse_args()
    if args.steps < 4 or args.ranks < 1 or args.step_timeout < 1:
        parser.error("--steps should be at least 4, and --ranks and --step-timeout at least 1")
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        # If a rank fails or its step times out, this ends the others and raises.
        torch.multiprocessing.spawn(train, (args, Path(folder)), args.ranks)
        results = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(args.ranks)]
    growth = report(results, args.steps)
    print(f"{args.steps} steps in {time.monotonic() - started:.0f} s: no hang, all finite, memory +{growth:.1f} MiB")
    if growth > ALLOWED_GROWTH_MIB:
        sys.exit(f"Memory grew by more than {ALLOWED_GROWTH_MIB} MiB after the first quarter of the run.")


if __name__ == "__main__":
    main()
