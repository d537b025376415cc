"""Time the three steps of the `cpu` back end's expert MLP alone, as shares of a dense matmul's rate.

    MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=17179869184 python benchmarks/cpu_kernels.py fine coarse

This is for tuning the kernels. `ds_moe_npu bench` measures the whole layer.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ds_moe_npu.kernels.cpu import CpuBackend
from ds_moe_npu.kernels.indices import count_ids
from ds_moe_npu.kernels.mlp import MLP, Activation, Chunk, LoRA, Projection, Saved, stacked

DENSE = 2048


class Shape(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    choices: int
    skew: float = 0.0
    chunks: tuple[float, ...] = (1,)  # shares of the tokens


SHAPES = {
    "fine": Shape(2048, 1024, 384, 64, 8),
    "skewed": Shape(2048, 1024, 384, 64, 8, skew=0.6),
    "coarse": Shape(2048, 512, 1792, 8, 2),
    "odd": Shape(2000, 1000, 360, 60, 7),
    "long": Shape(20480, 1024, 384, 64, 8),
    "granite": Shape(512, 1024, 512, 32, 8),
    "tiny": Shape(128, 64, 32, 128, 8),  # little but the cost of each call and expert
    # One of two ranks that run `fine`, at once and as the pipelined schedule cuts it.
    "rank": Shape(4096, 1024, 384, 32, 4),
    "pipelined": Shape(4096, 1024, 384, 32, 4, chunks=(0.5, 0.25, 0.25)),
    **{f"decode{tokens}": Shape(tokens, 1024, 384, 64, 8) for tokens in (1, 8, 64, 128)},
}


def adapted(weight: torch.Tensor, rank: int) -> Projection:
    experts, outputs, inputs = weight.shape
    a, b = ((torch.randn(experts, *size) / 32).to(weight.dtype) for size in [(rank, inputs), (outputs, rank)])
    return Projection(weight, loras=(LoRA(a, b, 0.5),))


class Case:
    def __init__(self, name: str, dtype: torch.dtype, rank: int = 0) -> None:
        self.name, self.shape, self.rank, self.backend = name, SHAPES[name], rank, CpuBackend()
        self.seconds: dict[str, list[float]] = defaultdict(list)
        _, hidden, width, experts, *_ = self.shape
        gate, up, down = (
            Projection([matrix.clone() for matrix in (torch.randn(size) / 32).to(dtype).expand(experts, *size)])
            for size in [(width, hidden), (width, hidden), (hidden, width)]
        )
        self.mlp = MLP((gate, up), down, Activation("silu", gated=True))
        self.wanted = [True] * 3
        if rank:
            # As transformers' experts under PEFT: gate and up in one matrix, and only the factors are trained.
            both = torch.stack([torch.cat(pair) for pair in zip(gate.weight, up.weight, strict=True)])
            self.mlp = MLP((adapted(both, rank),), adapted(stacked(down.weight), rank), self.mlp.activation)
            self.wanted = [False, True, True] * 2
        self.tokens = torch.randn(self.shape.tokens, hidden).to(dtype)
        self.grad = self.tokens.flip(0)

    def timed(self, step: str, call: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        result = call()
        self.seconds[step].append(time.perf_counter() - started)
        return result

    def forward(self, chunk: Chunk, training: bool) -> Saved:
        hidden, saved = self.backend.mlp_up(chunk, self.mlp, keep=training)
        self.backend.mlp_down(hidden, saved, self.mlp)
        return saved

    def run(self) -> None:
        backend, shape, mlp, training = self.backend, self.shape, self.mlp, not self.name.startswith("decode")
        sizes = [int(shape.tokens * share) for share in shape.chunks]
        penalty = shape.skew * torch.arange(1, shape.experts + 1).log()[torch.randperm(shape.experts)]
        batches = []
        for tokens in self.tokens.split(sizes):
            weights, ids = (0.58 * torch.randn(len(tokens), shape.experts) - penalty).softmax(1).topk(shape.choices)
            batches.append(Chunk(tokens, ids.int(), weights, count_ids(ids, shape.experts).tolist()))
        saved = self.timed("forward", lambda: [self.forward(chunk, training) for chunk in batches])
        if training:
            backward = backend.mlp_backward(saved, mlp, self.wanted)
            self.timed("backward", lambda: [backward.input_grads(grad) for grad in self.grad.split(sizes)])
            self.timed("weights", backward.weight_grads)

    def report(self, dense_rate: float) -> str:
        tokens, hidden, width, _, choices, *_ = self.shape
        factors = self.rank * (2 * hidden + 3 * width)
        ideal = dict.fromkeys(self.seconds, 2 * tokens * choices * (3 * hidden * width + factors) / dense_rate)
        if self.rank and "weights" in ideal:
            ideal["weights"] = 2 * tokens * choices * factors / dense_rate
        medians = {step: statistics.median(seconds[1:]) for step, seconds in self.seconds.items()}
        steps = [f"{step} {1e3 * taken:7.3f} ms {ideal[step] / taken:4.0%}" for step, taken in medians.items()]
        total = sum(medians.values())
        return f"{self.name:10} {1e3 * total:7.3f} ms {sum(ideal.values()) / total:4.0%}   {'   '.join(steps)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="freeze the weights and train adapters")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    dtype = getattr(torch, options.dtype)
    cases = [Case(name, dtype, options.lora) for name in options.shapes]
    # Few processors multiply fp16, and PyTorch takes minutes over it on the others.
    square = torch.randn(DENSE, DENSE).to(torch.float32 if dtype == torch.float16 else dtype)
    dense = []
    for _ in range(options.rounds + 1):
        started = time.perf_counter()
        torch.mm(square, square)
        dense.append(time.perf_counter() - started)
        for case in cases:
            case.run()
    rate = 2 * DENSE**3 / statistics.median(dense[1:])
    print(f"{cases[0].backend.kernels.instruction_set}; torch.mm in {square.dtype}: {rate / 1e9:.0f} GFLOP/s")
    print("\n".join(case.report(rate) for case in cases))


if __name__ == "__main__":
    main()
