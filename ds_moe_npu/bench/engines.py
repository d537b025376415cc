"""The contenders of a whole step: one Qwen3-MoE, and each library's way to train a copy of it."""

import copy
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from ds_moe_npu import initialize
from ds_moe_npu.bench import contenders
from ds_moe_npu.bench.cases import AUTOEP, OURS, TRANSFORMERS_EP, Case

VOCABULARY, LORA_RANK = 1024, 16
RATE, CLIP = 1e-5, 1.0


def make_model(case: Case) -> Any:
    """The same random model on every rank, with its adapters if the case has any."""
    from transformers import AutoModelForCausalLM

    assert case.step
    shape = case.shape
    config = contenders.qwen3_config(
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


def start(name: str, case: Case, model: nn.Module) -> Any:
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
        contenders.require_autoep()
        config["expert_parallel"] = {"enabled": True, "autoep_size": case.ranks, "preset_model": "qwen3_moe"}
    return deepspeed.initialize(model=copy.deepcopy(model), config=config)[0]


class ShardedByTransformers:
    """transformers' expert parallelism, behind an engine's three calls. It needs FSDP2 in place of DeepSpeed.

    Like the others it updates fp32 weights, and computes in bf16 if `mixed`.
    """

    def __init__(self, model: Any, ranks: int, mixed: bool) -> None:
        contenders.require_transformers_ep()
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
