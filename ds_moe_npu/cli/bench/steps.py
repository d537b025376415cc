"""Timing whole training steps of one Qwen3-MoE, as each library runs them."""

import copy
import itertools
import re
import statistics
import time
from collections.abc import Mapping
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from ds_moe_npu import explain, initialize
from ds_moe_npu.cli.bench import baselines
from ds_moe_npu.cli.bench.cases import AUTOEP, OURS, PHASES, SEQUENCE, TRANSFORMERS_EP, Case
from ds_moe_npu.cli.bench.measure import Announce, largest_of_ranks, median_seconds

VOCABULARY, LORA_RANK = 1024, 16
RATE, CLIP = 1e-5, 1.0
WARM_UP = 2  # steps, in which the optimizers make their state and ZeRO-3 learns the order of the layers
TOLERANCE = 0.05  # for the difference of two losses


def make_model(case: Case) -> Any:
    """The same random model on every rank, with its adapters if the case has any."""
    from transformers import AutoModelForCausalLM

    assert case.step
    shape = case.shape
    config = baselines.qwen3_config(
        shape,
        vocab_size=VOCABULARY,
        num_hidden_layers=case.step.layers,
        num_attention_heads=max(shape.hidden // 128, 1),
        num_key_value_heads=1,
        head_dim=64,
        norm_topk_prob=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=case.dtype, experts_implementation="grouped_mm")
    if case.step.recomputed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case.step.lora:
        from peft import LoraConfig, get_peft_model

        experts = ["experts.gate_up_proj", "experts.down_proj"]
        lora = LoraConfig(r=LORA_RANK, target_modules=[], target_parameters=experts)
        model = get_peft_model(model, lora, autocast_adapter_dtype=False)
        model.enable_input_require_grads()
    return model


def start_engine(name: str, case: Case, model: nn.Module) -> Any:
    """An engine with its own copy of the model. Raises ImportError if the installed library has no such thing."""
    assert case.step
    mixed = case.dtype == "bfloat16"
    if name == TRANSFORMERS_EP:
        return ShardedByTransformers(model, case.ranks, mixed)
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": mixed},
        "zero_optimization": {"stage": case.step.zero_stage, "reduce_bucket_size": 50_000_000},
        "optimizer": {"type": "AdamW", "params": {"lr": RATE, "torch_adam": True, "fused": True}},
        "gradient_clipping": CLIP,
    }
    if name == OURS:
        return initialize(model=copy.deepcopy(model), config={**config, "moe_npu": {"ep_size": case.ranks}})[0]
    if name == AUTOEP:
        baselines.require_autoep()
        config["expert_parallel"] = {"enabled": True, "autoep_size": case.ranks, "preset_model": "qwen3_moe"}
    return deepspeed.initialize(model=copy.deepcopy(model), config=config)[0]


class ShardedByTransformers:
    """transformers' expert parallelism, behind an engine's three calls. It needs FSDP2 in place of DeepSpeed.

    Like the others it updates fp32 weights, and computes in bf16 if `mixed`.
    """

    def __init__(self, model: Any, ranks: int, mixed: bool) -> None:
        baselines.require_transformers_ep()
        from transformers.distributed import DistributedConfig
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        self.module = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=model.state_dict(),
            dtype=torch.float32,
            experts_implementation="grouped_mm",
            distributed_config=DistributedConfig(fsdp_size=ranks, ep_size=ranks, fsdp_mixed_precision=mixed),
        )
        if model.is_gradient_checkpointing:
            self.module.gradient_checkpointing_enable({"use_reentrant": False})
        self.module.train()
        # The experts and the other weights are on different meshes, and no fused operator spans both.
        by_mesh: dict[object, list[Any]] = {}
        for parameter in self.module.parameters():
            by_mesh.setdefault(parameter.device_mesh, []).append(parameter)
        self.groups = list(by_mesh.values())
        self.optimizer = torch.optim.AdamW([{"params": group} for group in self.groups], lr=RATE, fused=True)

    def __call__(self, **inputs: Tensor) -> Any:
        return self.module(**inputs)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self) -> None:
        norms: list[Any] = [get_total_norm([parameter.grad for parameter in group]) for group in self.groups]
        total = torch.stack([norm.full_tensor() for norm in norms]).norm()
        for group in self.groups:
            clip_grads_with_norm_(group, CLIP, total)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Run:
    """Each call trains on the next batch, and notes its loss and the seconds of its phases."""

    def __init__(self, engine: Any, batches: Tensor) -> None:
        self.engine, self.batches = engine, batches
        self.losses: list[Tensor] = []
        self.seconds: list[list[float]] = []

    def __call__(self) -> None:
        ids = self.batches[len(self.losses)]
        marks = [time.perf_counter()]
        loss = self.engine(input_ids=ids, labels=ids).loss
        marks.append(_when_all_have_finished())
        self.engine.backward(loss)
        marks.append(_when_all_have_finished())
        self.engine.step()
        marks.append(_when_all_have_finished())
        self.losses.append(loss.detach())
        self.seconds.append([end - start for start, end in itertools.pairwise(marks)])

    def figures(self) -> dict[str, float]:
        by_phase = zip(PHASES, zip(*self.seconds[WARM_UP:], strict=True), strict=True)
        medians = {f"{phase}_ms": 1000 * statistics.median(seconds) for phase, seconds in by_phase}
        return {**medians, "loss": self.losses[-1].nan_to_num().item()}


def measure_steps(
    case: Case, device: torch.device, repeats: int, dropped: Mapping[str, str], announce: Announce = lambda _: None
) -> dict[str, Any]:
    """What `measure_case` gives for one layer. All ranks call this together."""
    try:
        model = make_model(case)
    except ImportError as error:
        return {"not_run": f"it needs ds_moe_npu[hf]: {error}"}
    length, generator = min(case.shape.tokens, SEQUENCE), torch.Generator().manual_seed(dist.get_rank())
    sizes = (WARM_UP + repeats, case.shape.tokens // length, length)
    batches = torch.randint(VOCABULARY, sizes, generator=generator).to(device)

    runs, figures = {}, dict[str, dict[str, Any]]()
    for name in (*case.baselines, OURS):
        if name in dropped:
            figures[name] = {"not_run": dropped[name]}
            continue
        announce(name)
        try:
            runs[name] = Run(start_engine(name, case, model), batches)
        except ImportError as error:
            if case.needs(name):
                raise
            figures[name] = {"not_run": str(error)}
    del model
    median_seconds(runs, WARM_UP, announce=announce)
    for name, seconds in median_seconds(runs, repeats, announce=announce).items():
        figures[name] = {"ms": 1000 * seconds, **runs[name].figures()}
        if len(runs) > 1:
            figures[name] |= _compared(runs[name], next(iter(runs.values())))
    return {
        "threads": torch.get_num_threads(),
        "repeats": repeats,
        "explain": re.split(r"\n(?! )", explain(runs[OURS].engine))[0],  # of the first layer
        **dict.fromkeys(("imbalance", "dense_size", "dense_gflops")),
        "contenders": {name: figures[name] for name in (OURS, *case.baselines)},
    }


def _compared(run: Run, reference: Run) -> dict[str, Any]:
    """By the worst step of the worst rank."""
    gaps = (torch.stack(run.losses).float() - torch.stack(reference.losses).float()).abs()
    (difference,) = largest_of_ranks(gaps.nan_to_num(torch.finfo(torch.float32).max).amax(0, keepdim=True))
    return {"difference": difference, "agrees": difference <= TOLERANCE}


def _when_all_have_finished() -> float:
    get_accelerator().synchronize()
    dist.barrier()
    return time.perf_counter()
