"""The experts of `fine` alone, without a router and without gradients, beside zentorch's fused operator.

    MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184 python benchmarks/against_zentorch.py

It needs `pip install zentorch`. Each round has new routes. `ds_moe_npu bench` compares whole layers.
"""

import importlib
import statistics
import sys
import time

import torch
from torch import Tensor
from torch.nn import functional

from ds_moe_npu import ops
from ds_moe_npu.cli.bench.cases import CASES
from ds_moe_npu.cli.bench.workload import Workload, route
from ds_moe_npu.kernels.cpu import CpuBackend
from ds_moe_npu.kernels.indices import count_ids
from ds_moe_npu.kernels.mlp import MLP, Activation, Chunk, Projection
from ds_moe_npu.utils.log import columns

ROUNDS = {1: 400, 64: 60, 2048: 15}  # by the number of tokens


@torch.no_grad()
def main() -> None:
    importlib.import_module("zentorch")
    work, backend = Workload.make(CASES["fine"], torch.device("cpu")), CpuBackend()
    mlp = MLP((Projection(work.gate_up),), Projection(work.down), Activation("silu", gated=True))
    theirs = work.gate_up.clone(), work.down.clone()  # it repacks them in place

    def kernels(tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        chunk = Chunk(tokens, ids, weights, count_ids(ids, len(work.down)).tolist())
        return backend.mlp_down(*backend.mlp_up(chunk, mlp, keep=False), mlp)

    def operator(tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return ops.dispatch_mlp_combine(tokens, ids, weights, work.gate_up, work.down, functional.silu, group=None)

    def zentorch(tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        output = torch.empty_like(tokens)
        torch.ops.zentorch.zentorch_fused_moe(output, tokens, *theirs, None, None, weights, ids, False, "silu")
        return output

    def routed(count: int) -> tuple[Tensor, Tensor, Tensor]:
        tokens = torch.randn(count, work.tokens.shape[-1]).to(work.tokens)
        ids, weights = route(tokens, work.router, work.case.shape.k)
        return tokens, ids.int(), weights

    rows = [["tokens", "zentorch, ms", "over our kernels", "over dispatch_mlp_combine"]]
    for count, rounds in ROUNDS.items():
        seconds: dict[object, list[float]] = {call: [] for call in (zentorch, kernels, operator)}
        for _ in range(rounds):
            for call in (zentorch, kernels, operator):
                arguments, started = routed(count), time.perf_counter()  # its own, or it would find the weights cached
                call(*arguments)
                seconds[call].append(time.perf_counter() - started)
        arguments = routed(count)
        if not torch.allclose(zentorch(*arguments), operator(*arguments), rtol=0.03, atol=0.03):
            sys.exit(
                f"against_zentorch.py: the results differ for {count} token(s), so the times mean nothing. "
                "zentorch 2.13.0.2 gives wrong values on a processor with AVX2 alone. "
                "`ds_moe_npu bench --cases decode-1` checks each against a plain loop."
            )
        peer, *ours = map(statistics.median, seconds.values())
        rows.append([str(count), f"{1000 * peer:.2f}", *(f"{peer / each:.2f}" for each in ours)])
    print(*columns(rows), sep="\n")


if __name__ == "__main__":
    main()
