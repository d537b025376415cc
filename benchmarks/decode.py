"""Decoding on several ranks: the buffer's round trip beside plain all-to-alls, and the whole layer beside stock's.

    python benchmarks/decode.py

The contenders take turns, so that noise hits them alike. A call's time is that of its slowest rank.
"""

import argparse
import dataclasses
import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from ds_moe_npu import MoeDistributeBuffer, convert, decoding
from ds_moe_npu.cli.bench import baselines, machine
from ds_moe_npu.cli.bench.cases import OURS, STOCK, Case, Shape
from ds_moe_npu.cli.bench.launch import WARM_ALLOCATOR
from ds_moe_npu.cli.bench.workload import Workload
from ds_moe_npu.decode.buffer import open_exchange
from ds_moe_npu.utils.log import columns

TRIP_HIDDEN, EXPERTS, K = 2048, 64, 8
LAYER = Shape(tokens=1, hidden=1024, width=384, experts=EXPERTS, k=K)
TURNS = 5
Calls = dict[str, Callable[[], Tensor]]


def through_buffer(buffer: MoeDistributeBuffer, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    rows, _, assist, _, runs, scales = buffer.npu_moe_distribute_dispatch_v2(x, ids, EXPERTS, expert_scales=weights)
    return buffer.npu_moe_distribute_combine_v2(rows, ids, assist, runs, weights, EXPERTS, expand_scales=scales)


def through_all_to_alls(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The same work in the usual way: counts, rows sorted by expert, and back."""
    ranks, order = dist.get_world_size(), ids.flatten().argsort(stable=True)
    counts = ids.flatten().bincount(minlength=EXPERTS)
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts)
    sent, received = (table.view(ranks, -1).sum(dim=1).tolist() for table in (counts, arriving))
    rows = x.new_empty(sum(received), x.shape[1])
    dist.all_to_all_single(rows, x.index_select(0, order // K), received, sent)
    experts = torch.arange(EXPERTS, device=x.device) % (EXPERTS // ranks)
    by_expert = experts.repeat_interleave(arriving).argsort(stable=True)
    rows = rows.index_select(0, by_expert)

    back = x.new_empty(len(order), x.shape[1])
    dist.all_to_all_single(back, rows.index_select(0, by_expert.argsort()), sent, received)
    back = back.index_select(0, order.argsort()).view(*ids.shape, -1)
    return torch.bmm(weights[:, None].to(x.dtype), back).squeeze(1)


def in_decoding(layer: nn.Module, x: Tensor) -> Tensor:
    with decoding(layer, x.shape[1]):
        return layer(x)[0]


def output_of(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x)[0]


def measure(tokens: int, calls: Calls, repeats: int, device: torch.device) -> list[list[str]]:
    """A row for each contender. The first is the one that the others are compared with."""
    first, *others = (call().float() for call in calls.values())
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0.04 * float(first.abs().max()))
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(TURNS):
        for name, call in calls.items():
            call()  # brings the ranks into step
            for _ in range(-(-repeats // TURNS)):
                started = time.perf_counter()
                call()
                if device.type != "cpu":
                    get_accelerator().synchronize()
                seconds[name].append(time.perf_counter() - started)
    slowest = torch.tensor(list(seconds.values()), device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    medians, tails = (1e6 * slowest.cpu()).quantile(torch.tensor([0.5, 0.99]), dim=1).tolist()
    return [
        [f"{tokens:>3} tokens, {name}", f"{median:,.0f}", f"{tail:,.0f}", f"{medians[0] / median:.1f}"]
        for name, median, tail in zip(calls, medians, tails, strict=True)
    ]


def round_trips(args: argparse.Namespace, device: torch.device) -> list[list[str]]:
    assert dist.group.WORLD is not None
    buffers, rows = [MoeDistributeBuffer(dist.group.WORLD) for _ in range(2)], []
    buffers[1].exchange = open_exchange(buffers[1].exchange.ep_group, plain=True)
    for tokens in args.tokens:
        weights, ids = torch.rand(tokens, EXPERTS, device=device).topk(K)
        inputs = torch.randn(tokens, TRIP_HIDDEN, device=device).bfloat16(), ids.int(), weights
        calls: Calls = {f"{dist.get_backend()} all-to-alls": functools.partial(through_all_to_alls, *inputs)}
        for buffer in buffers:
            through_buffer(buffer, *inputs)
            calls[f"buffer over {buffer.exchange.name}"] = functools.partial(through_buffer, buffer, *inputs)
        rows += measure(tokens, calls, args.repeats, device)
    return rows


def layers(args: argparse.Namespace, device: torch.device) -> list[list[str]]:
    case = Case("decode", dataclasses.replace(LAYER, tokens=max(args.tokens)), ranks=args.ranks)
    workload, rows = Workload.make(case, device, dist.get_rank()), []
    stock, ours = (baselines.build(name, workload).eval() for name in (STOCK, OURS))
    convert(ours, {"moe_npu": {"decode": {"max_tokens_per_rank": max(args.tokens)}}})
    for tokens in args.tokens:
        x = workload.tokens[:, :tokens]
        calls: Calls = {
            "stock MoE": functools.partial(output_of, stock, x),
            "NPUMoE": functools.partial(output_of, ours, x),
            "NPUMoE in decoding()": functools.partial(in_decoding, ours, x),
        }
        rows += measure(tokens, calls, args.layer_repeats, device)
    return rows


@torch.no_grad()
def run_rank(rank: int, args: argparse.Namespace, meeting: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(args.ranks), LOCAL_SIZE=str(args.ranks))
    torch.set_num_threads(max(torch.get_num_threads() // args.ranks, 1))
    device = machine.join(meeting, rank, args.ranks)
    torch.manual_seed(rank)
    tables = {f"Round trip, hidden {TRIP_HIDDEN}": round_trips(args, device)} if args.repeats else {}
    if args.layer_repeats:
        tables[f"Layer, hidden {LAYER.hidden}, width {LAYER.width}"] = layers(args, device)
    if rank == 0:
        about = machine.describe()
        print(f"{args.ranks} ranks, {EXPERTS} experts, k={K}, bf16; {about['device']}, {about['processor']}")
        for title, rows in tables.items():
            print("", *columns([[title, "median us", "99th us", "speed-up"], *rows]), sep="\n")
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, choices=(2, 4, 8, 16), default=2)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128], help="on each rank")
    parser.add_argument("--repeats", type=int, default=300, help="of each round trip; 0 leaves them out")
    parser.add_argument("--layer-repeats", type=int, default=100, help="of each layer; 0 leaves them out")
    args = parser.parse_args()
    if not all(1 <= tokens <= 4096 for tokens in args.tokens) or min(args.repeats, args.layer_repeats) < 0:
        parser.error("--tokens run from 1 to 4096, and the repeats from 0")
    if obstacle := machine.obstacle(args.ranks, slow_link=False):
        parser.error(obstacle)
    os.environ.update(WARM_ALLOCATOR)  # the ranks are new processes, which read this as they start
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (args, Path(folder, "meeting")), nprocs=args.ranks)


if __name__ == "__main__":
    main()
