"""The jobs whose checkpoints are stored here, written against the public interface alone.

A stored checkpoint belongs to its job, so add jobs and never change one.
"""

import zlib
from typing import NamedTuple
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import ds_moe_npu

VOCABULARY, HIDDEN = 11, 8
SAVED_AT, FOLLOWING = 2, 3
_COMMON = {
    **{"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 3, "num_hidden_layers": 2},
    **{"num_attention_heads": 1, "num_key_value_heads": 1, "num_experts_per_tok": 2},
    **{"pad_token_id": None, "bos_token_id": None, "eos_token_id": None},
}
_FAMILIES = {
    "gpt_oss": {"num_local_experts": 4, "head_dim": 4, "num_hidden_layers": 1},
    "mixtral": {"num_local_experts": 4, "head_dim": 4, "num_hidden_layers": 1},
}
_BALANCED = {
    **{"num_experts": 4, "k": 2, "intermediate_size": 3, "shared_intermediate_size": 5},
    "router": {"score": "sigmoid", "balance": "bias", "bias_update_rate": 0.05},
}


class Job(NamedTuple):
    model: str  # a family of transformers, or "balanced"
    stage: int
    optimizer: str  # from the "config", or "ready" with two groups and a scheduler
    stock_initialize: bool = False
    lora: bool = False
    adapters_only: bool = False  # the checkpoint leaves the frozen weights out


JOBS = {
    "balanced-zero0": Job("balanced", 0, "config"),
    "converted-zero2-ready-stock": Job("gpt_oss", 2, "ready", stock_initialize=True),
    "lora-zero0": Job("mixtral", 0, "ready", lora=True),
    "lora-zero1-ready": Job("mixtral", 1, "ready", lora=True, adapters_only=True),
    "lora-zero3": Job("mixtral", 3, "config", lora=True),
}


class Balanced(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, HIDDEN), nn.Linear(HIDDEN, VOCABULARY)
        self.layers = nn.ModuleList(ds_moe_npu.NPUMoE.from_config(config, HIDDEN) for _ in range(2))

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = x + layer(x)[0]
        return {"loss": nn.functional.cross_entropy(self.head(x)[:, :-1].transpose(1, 2), labels[:, 1:])}


@torch.no_grad()
def _fill(model, seed):
    """By name, so that the weights do not depend on how a library initialises them."""
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        parameter.copy_(torch.rand(parameter.shape, generator=generator) - 0.5 + ("norm" in name))
    return model


def pretrained(family, seed=0):
    config = AutoConfig.for_model(family, **{**_COMMON, **_FAMILIES[family]})
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager", attn_implementation="eager")
    return _fill(model, seed)


def ds_config(job):
    config = {
        **{"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 1.0, "steps_per_print": 10**6},
        "zero_optimization": {"stage": job.stage, "reduce_bucket_size": 10**5},
        "moe_npu": {"ep_size": 2, **(_BALANCED if job.model == "balanced" else {})},
    }
    if job.optimizer == "config":
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.03, "eps": 1e-4, "torch_adam": True}}
    return config


def _model(job, config, seed):
    torch.manual_seed(seed)
    if job.model == "balanced":
        return Balanced(config)
    model = pretrained(job.model, 0 if job.adapters_only else seed)
    if job.lora or job.stock_initialize:
        model = ds_moe_npu.convert(model, config)
    return adapted(model) if job.lora else model


def adapted(model):
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    return get_peft_model(model, LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj"], target_parameters=experts))


def start(job, seed):
    """An engine. Every weight that a checkpoint of the job holds depends on `seed`."""
    config = ds_config(job)
    model = _model(job, config, seed)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    arguments = {"model_parameters": trained}
    if job.optimizer == "ready":
        groups = [{"params": trained[::2], "weight_decay": 0.3}, {"params": trained[1::2], "lr": 0.02}]
        optimizer = torch.optim.AdamW(groups, lr=0.04, eps=1e-4)
        arguments = {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}
    initialize = deepspeed.initialize if job.stock_initialize else ds_moe_npu.initialize
    with mock.patch("gc.collect"):  # ZeRO's memory reports would take longer than the job
        return initialize(model=model, config=config, **arguments)[0]


def batch(seed, device):
    ids = torch.randint(VOCABULARY, (4, 7), generator=torch.Generator().manual_seed(seed)).to(device)
    return {"input_ids": ids, "labels": ids}


def train(engine, first, steps):
    losses = []
    engine.train()
    for step in range(first, first + steps):
        loss = engine(**batch(100 * step + dist.get_rank(), engine.device))["loss"]
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def logits(model):
    """Of the last token of each sequence."""
    return model.eval()(batch(9, next(model.parameters()).device)["input_ids"]).logits[:, -1].flatten().tolist()
