"""The planner's working memory, beside the peak of live tensors in real engines on CPU ranks.

    deepspeed --num_accelerators 2 benchmarks/working_memory.py

The cases with a fused loss need `liger-kernel`, and run its Python code for Ascend, which makes the tensors. Its Triton
kernels allocate nothing, and are not launched.
"""

import argparse
import contextlib
import gc
import runpy
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import ds_moe_npu
from ds_moe_npu.cli import plan as planner
from ds_moe_npu.cli.model_sizes import read_sizes
from ds_moe_npu.kernels import choose
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.utils.log import columns

MIB = 2**20
SEQUENCE = 128
# Qwen3-30B's proportions, at an eighth of its hidden size; and a model with fewer, wider experts.
MODELS = {
    "narrow": {
        **{"hidden_size": 256, "num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 1},
        **{"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 96, "vocab_size": 18992},
    },
    "wide": {
        **{"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2},
        **{"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 1024, "vocab_size": 8192},
    },
}


class Case(NamedTuple):
    model: str
    stage: int
    tokens: int
    options: dict[str, Any]  # of `planner.Job`
    ep_size: int | None = None  # by default, all ranks


FUSED = {"fused_loss": True}
CASES = [
    *(
        Case(model, stage, tokens, options)
        for model in MODELS
        for stage, tokens, options in [(2, 2048, {}), (2, 4096, FUSED), (2, 128, {}), (2, 128, FUSED)]
    ),
    *(Case(model, 3, 2048, options) for model in MODELS for options in ({}, FUSED)),
    Case("narrow", 2, 2048, FUSED | {"lora": 8}),
    Case("narrow", 3, 128, FUSED | {"bf16_optimizer": True}),
    Case("wide", 2, 128, {"bf16_optimizer": True}),
    Case("wide", 2, 2048, FUSED, ep_size=1),
    Case("wide", 3, 2048, FUSED, ep_size=1),
    Case("wide", 2, 256, FUSED | {"lora": 8, "expert_bits": 8}),
    Case("wide", 3, 256, FUSED | {"lora": 8, "expert_bits": 4}, ep_size=1),
]


class LiveTensors(TorchDispatchMode):
    """Counts the bytes of each storage from the operator that returns it until it is freed, in whichever thread."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.counting(operator)(*args, **(kwargs or {}))

    def counting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor) and tensor.is_cpu:
                    self.add(tensor.untyped_storage())
            return result

        return counted

    def add(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self.sizes.pop, id(storage))
        if self.sizes.get(id(storage)) != storage.nbytes():
            self.sizes[id(storage)] = storage.nbytes()
            self.peak = max(self.peak, sum(self.sizes.values()))


class Idle:
    """Stands in for a module of Triton kernels, each of which is launched as `kernel[grid](...)`."""

    def __getattr__(self, name: str) -> "Idle":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __getitem__(self, grid: Any) -> "Idle":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        pass


def ascend_fused_loss() -> Any:
    """Liger's autograd function for Ascend. It is read from its file, since its package imports only there."""
    from liger_kernel.ops.backends import _ascend  # type: ignore[import-untyped]

    with mock.patch.dict(sys.modules, {f"{_ascend.__name__}.ops.cross_entropy": Idle()}):
        names = runpy.run_path(str(Path(_ascend.__file__).with_name("ops") / "fused_linear_cross_entropy.py"))
    return names["LigerFusedLinearCrossEntropyFunction"]


def build(config: Qwen3MoeConfig, job: planner.Job) -> Any:
    """A model that recomputes each layer, and routes to the first half of its experts: twice the mean rows."""
    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    model.gradient_checkpointing_enable()
    for layer in model.model.layers:
        # In pairs of opposite sign, so that half of them outscore the experts whose score is 0.
        positive, negative, *idle = layer.mlp.gate.weight.data.chunk(4)
        negative.copy_(-positive)
        for rows in idle:
            rows.zero_()
    if job.fused_loss:
        from liger_kernel.transformers.model.qwen3_moe import lce_forward  # type: ignore[import-untyped]

        model.forward = lce_forward.__get__(model)
    if job.lora:
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        adapters = LoraConfig(r=job.lora, target_modules=r".*attn\..*_proj", target_parameters=experts)
        model = get_peft_model(model, adapters)
    return model.train()


@contextlib.contextmanager
def as_on_a_device(live: LiveTensors, fused_loss: bool) -> Iterator[None]:
    """Compose the experts from single kernels, as the Ascend back end does, and count what those return."""
    composed = {name: getattr(Backend, name) for name in ("mlp_up", "mlp_down", "mlp_backward", "chunk_policy")}
    backend: Any = choose("cpu", "cpu")[0]
    # The extension allocates without torch's dispatcher.
    kernels = {name: live.counting(each) for name, each in vars(backend.kernels).items() if callable(each)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(type(backend), **composed))
        stack.enter_context(mock.patch.object(backend, "kernels", SimpleNamespace(**kernels)))
        if fused_loss:
            name = "liger_kernel.transformers.functional.LigerFusedLinearCrossEntropyFunction"
            stack.enter_context(mock.patch(name, ascend_fused_loss()))
        yield


def train_step(engine: Any, tokens: int, live: LiveTensors) -> dict[str, int]:
    """A step of two micro-batches. Returns the peak bytes up to the end of the loss, in the layers and in the step."""
    peaks = dict.fromkeys(["loss", "layer", "step"], 0)

    def end(phase: str) -> None:
        peaks[phase], live.peak = max(peaks[phase], live.peak), 0

    def watch(_norm: Any, _inputs: Any, output: Tensor) -> None:
        output.register_hook(lambda _: end("loss"))

    live.peak = 0
    with engine.module.get_decoder().norm.register_forward_hook(watch):
        for _ in range(2):
            ids = torch.randint(engine.module.config.vocab_size, (tokens,)).view(-1, min(tokens, SEQUENCE))
            engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
            end("layer")
            engine.step()
            end("step")
    return peaks


def bytes_held(engine: Any) -> int:
    """Of the weights and the optimizer, which may share a storage."""
    state = engine.optimizer.optimizer.state
    weights = [getattr(weight, "ds_tensor", weight) for weight in engine.module.parameters()]
    storages = [each.untyped_storage() for each in tree_leaves([weights, list(state), list(state.values())])]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(sizes: dict[str, int], job: planner.Job, stage: int, ep_size: int) -> tuple[planner.Plan, dict[str, float]]:
    """The plan, and the busiest rank's peak bytes beyond weights, optimizer and the plan's gradients."""
    config = Qwen3MoeConfig.from_dict({"head_dim": 64, **sizes})
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        model_sizes = read_sizes(folder)
    gc.collect()  # An earlier engine's tensors are not counted, but take memory.
    # ZeRO's buckets shrink with the model. Qwen3-30B's embedding would fill six.
    bucket = config.vocab_size * config.hidden_size // 48 * 8
    with mock.patch.object(planner, "BUCKET", bucket), LiveTensors() as live, as_on_a_device(live, job.fused_loss):
        plan = planner.plan(model_sizes, job, stage, ep_size)
        ds_config = planner.ds_config(job, plan) | {"gradient_accumulation_steps": 2}
        model = ds_moe_npu.convert(build(config, job), ds_config)
        # `foreach` is torch's default on a device.
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0, foreach=True)
        engine = ds_moe_npu.initialize(model=model, optimizer=optimizer, config=ds_config)[0]
        train_step(engine, 8, live)  # Adam makes its moments, and ZeRO-3 records the order of the modules.
        gc.collect()
        peaks = train_step(engine, job.tokens, live)
    working = torch.tensor([peak - bytes_held(engine) - plan.gradients for peak in peaks.values()])
    engine.destroy()
    dist.all_reduce(working, dist.ReduceOp.MAX)
    return plan, dict(zip(peaks, working.tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="their numbers (default: all)")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    deepspeed.init_distributed(verbose=False)
    ranks = dist.get_world_size()
    rows = [["case", "model", "stage", "ep_size", "tokens", "options", "peak in", "planned MiB", "measured", "ratio"]]
    for number in args.cases:
        model, stage, tokens, options, ep_size = CASES[number]
        plan, peaks = measure(MODELS[model], planner.Job(ranks, tokens, **options), stage, ep_size or ranks)
        planned, measured = plan.working.total - planner.RESERVE, max(peaks.values())
        setting = [number, model, stage, plan.ep_size, tokens, ", ".join(options), max(peaks, key=peaks.__getitem__)]
        rows.append([*map(str, setting), f"{planned / MIB:.0f}", f"{measured / MIB:.0f}", f"{planned / measured:.2f}"])
    if dist.get_rank() == 0:
        print(*columns(rows), sep="\n")


if __name__ == "__main__":
    main()
