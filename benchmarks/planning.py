"""The time that one rank takes to plan one step of a large job.

The other ranks' counts are drawn beforehand, so the all-gather itself is left out. Everything else is timed on one CPU
thread, including the counting and sorting that an accelerator would do.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.config import MoEConfig
from ds_moe_npu.dispatch import Batch, ExpertGroup, LocalExperts
from ds_moe_npu.dispatch.counts import PARTS, exchange_counts
from ds_moe_npu.dispatch.exchange import TokenExchange
from ds_moe_npu.dispatch.group import Lockstep
from ds_moe_npu.kernels import choose
from ds_moe_npu.utils.timers import profiler_phases

REPEATS = 200


class ReplayedGroup(ExpertGroup):
    """One rank of a group that does not exist. All its peers route as it does."""

    def __init__(self, size: int) -> None:
        self.process_group, self.label = self, "planning"  # type: ignore[assignment]
        self.size, self.rank, self.is_logged = size, size // 2, False
        self.table, self.lockstep = torch.empty(0, 0), Lockstep("planning")

    def gather(self, message: Tensor) -> Tensor:
        if self.table.shape[1] != message.shape[0]:
            self.table = message.repeat(self.size, 1)
        return self.table

    def exchange(self, *_arguments: Any, **_keywords: Any) -> Any:
        """The routes start as soon as they are sorted. Their all-to-all is no part of planning."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("ranks", 256), ("experts", 1024), ("tokens", 4096), ("k", 8)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    weights, ids = torch.rand(args.tokens, args.experts).topk(args.k)
    experts = LocalExperts(args.experts // args.ranks, [], None)
    tokens, backend = torch.empty(args.tokens, 1), choose("cpu")[0]
    batch = Batch(tokens, ids, weights, experts, tokens.dtype, backend, profiler_phases(), MoEConfig())
    ep_group = ReplayedGroup(args.ranks)
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        counts = exchange_counts(batch, ep_group)
        TokenExchange(batch, ep_group, counts, PARTS, batch.dtype, to_self=False).send_routes(weights)
        times.append(1000 * (time.perf_counter() - started))
    print(f"{args.ranks} ranks, {args.experts} experts, {args.tokens} tokens, k={args.k}:", end=" ")
    print(f"median {statistics.median(times):.2f} ms, {ep_group.table.numel() * 4 / 2**20:.1f} MiB of counts gathered")


if __name__ == "__main__":
    main()
