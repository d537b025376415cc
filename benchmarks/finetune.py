"""Fine-tuning a Qwen3-MoE: the time of a whole step against AutoEP's, and the memory that loading and saving take.

deepspeed --num_accelerators 2 benchmarks/finetune.py speed
deepspeed --num_accelerators 4 benchmarks/finetune.py memory
"""

import argparse
import contextlib
import copy
import functools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from scaling import peak_bytes
from transformers import AutoConfig, AutoModelForCausalLM

from ds_moe_npu import hf, initialize
from ds_moe_npu.bench import machine
from ds_moe_npu.bench.cases import Shape
from ds_moe_npu.bench.launch import WARM_ALLOCATOR
from ds_moe_npu.bench.table import columns
from ds_moe_npu.cli.bench import add_shape_argument

LAYERS, VOCABULARY, SEQUENCE, HEAD = 2, 4096, 512, 64
WARM_UP = 2
HOST = torch.device("cpu")


def build(shape: Shape) -> Any:
    heads = max(shape.hidden // HEAD, 1)
    config = AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=VOCABULARY,
        hidden_size=shape.hidden,
        num_hidden_layers=LAYERS,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4 if heads % 4 == 0 else heads,
        head_dim=HEAD,
        num_experts=shape.experts,
        num_experts_per_tok=shape.k,
        moe_intermediate_size=shape.width,
        norm_topk_prob=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def timed_step(engine: Any, ids: torch.Tensor) -> tuple[float, float]:
    """The seconds until the last rank has finished forward, backward and the optimizer, and this rank's loss."""
    dist.barrier()
    started = time.perf_counter()
    loss = engine(input_ids=ids, labels=ids).loss
    engine.backward(loss)
    engine.step()
    get_accelerator().synchronize()
    dist.barrier()
    return time.perf_counter() - started, loss.item()


def speed(shape: Shape, repeats: int) -> list[str]:
    ranks, length = dist.get_world_size(), min(SEQUENCE, shape.tokens)
    config = {
        "train_micro_batch_size_per_gpu": shape.tokens // length,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "torch_adam": True, "fused": True}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000_000},
    }
    autoep = {"expert_parallel": {"enabled": True, "autoep_size": ranks, "preset_model": "qwen3_moe"}}
    model = build(shape)
    engines = {
        "AutoEP": deepspeed.initialize(model=copy.deepcopy(model), config={**config, **autoep})[0],
        "ds_moe_npu": initialize(model=model, config={**config, "moe_npu": {"ep_size": ranks}})[0],
    }
    torch.manual_seed(dist.get_rank())
    steps: dict[str, list[tuple[float, float]]] = {name: [] for name in engines}
    for _ in range(WARM_UP + repeats):
        ids = torch.randint(VOCABULARY, (shape.tokens // length, length))
        for name, engine in engines.items():
            steps[name].append(timed_step(engine, ids.to(engine.device)))
    times = {name: [1000 * seconds for seconds, _ in results[WARM_UP:]] for name, results in steps.items()}
    rows = [["", "median ms", "fastest", "slowest", "last loss"]]
    for name, ms in times.items():
        rows.append([name, *(f"{pick(ms):.0f}" for pick in (statistics.median, min, max)), f"{steps[name][-1][1]:.4f}"])
    ratio = statistics.median(times["AutoEP"]) / statistics.median(times["ds_moe_npu"])
    return [*columns(rows), f"ds_moe_npu is {ratio:.2f} times as fast"]


def memory(shape: Shape) -> list[str]:
    """Of the host, where `from_pretrained` puts the weights. The ranks must be on one machine."""
    with contextlib.ExitStack() as stack:
        facts: list[Any] = [None] * 3
        if dist.get_rank() == 0:
            folder, model = stack.enter_context(tempfile.TemporaryDirectory()), build(shape)
            model.save_pretrained(Path(folder, "in"))
            sizes = {name: parameter.nbytes for name, parameter in model.named_parameters()}
            facts = [folder, sum(sizes.values()), sum(size for name, size in sizes.items() if ".experts." in name)]
            del model
        dist.broadcast_object_list(facts)
        folder, size, experts = facts
        loaded = []

        def load() -> None:
            loaded.append(hf.from_pretrained(Path(folder, "in"), {"moe_npu": {"ep_size": dist.get_world_size()}}))
            # transformers leaves the other weights mapped from the file, where they count only once they are read.
            for parameter in loaded[0].parameters():
                parameter.detach().max()

        peaks = [peak_bytes(load, HOST)]
        peaks.append(peak_bytes(functools.partial(hf.save_pretrained, loaded[0], Path(folder, "out")), HOST))
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, peaks)
    rows = [["rise of the peak", "loading, MiB", "of the model", "saving, MiB", "of the model"]]
    for rank, rises in enumerate(everyone):
        rows.append(
            [f"rank {rank}", *(text for rise in rises for text in (f"{rise / 2**20:.0f}", f"{rise / size:.0%}"))]
        )
    return [f"the model has {size / 2**20:.0f} MiB, {experts / size:.0%} of it experts", *columns(rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    add_shape_argument(parser)
    parser.add_argument("--repeats", type=int, default=5, help="timed steps of each contender (default: 5)")
    parser.add_argument("--default_allocator", action="store_true", help="time with glibc's own settings")
    parser.add_argument("--local_rank", type=int, help="passed by the launcher")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with the launcher: deepspeed --num_accelerators 2 finetune.py speed")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.what == "speed" and not args.default_allocator and not WARM_ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **WARM_ALLOCATOR})

    # Otherwise DeepSpeed spends over a minute compiling a shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(verbose=False)
    torch.set_num_threads(max(torch.get_num_threads() // int(os.environ.get("LOCAL_SIZE", "1")), 1))
    lines = speed(args.shape, args.repeats) if args.what == "speed" else memory(args.shape)
    if dist.get_rank() == 0:
        about = machine.describe()
        print(f"{LAYERS} layers of {args.shape}, {dist.get_world_size()} ranks, {about['processor']}", *lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
