"""Language models of both kinds, trained on the same four micro-batches a step by any number of ranks."""

import torch
import torch.distributed as dist
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from ds_moe_npu import initialize
from tests.hf import models
from tests.support import accelerator
from tests.support.layers import HIDDEN, PLAIN, rank
from tests.support.training import Block, ds_config, start

SLOTS = 4


class Ours(nn.Module):
    """`NPUMoE` layers with a shared expert, between tied embeddings. Its sizes need padding on four ranks."""

    def __init__(self, ep_size, section=(), **arguments):
        super().__init__()
        torch.manual_seed(0)
        config = {"moe_npu": {"shared_intermediate_size": 5, **dict(section)}}
        self.embedding, self.bend = nn.Embedding(models.VOCABULARY, HIDDEN), nn.PReLU()
        self.blocks = nn.Sequential(*(Block(ep_size=ep_size, config=config, **PLAIN, **arguments) for _ in range(2)))
        self.head = nn.Linear(HIDDEN, models.VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels):
        logits = self.head(self.bend(self.blocks(self.embedding(input_ids))))
        return CausalLMOutput(loss=nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flip(1).flatten()))


def build(kind, ep_size=1):
    return Ours(ep_size).to(accelerator.device()) if kind == "NPUMoE" else models.build(kind)


def config(ep_size, stage=3, zero=(), **more):
    """Without ZeRO-3's defaults, under which it would never release weights as small as these."""
    whole = ds_config(stage, moe_npu={"ep_size": ep_size}, **more)
    whole["gradient_accumulation_steps"] = SLOTS // dist.get_world_size()
    if stage == 3:
        whole["zero_optimization"] |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    whole["zero_optimization"] |= dict(zero)
    return whole


def engine_of(model, ep_size, **settings):
    return start(model, config(ep_size, **settings), initialize)


def train(engine, steps=3, first=0):
    """The mean loss and the gradient norm of each step."""
    history, world = [], dist.get_world_size()
    engine.train()
    for step in range(first, first + steps):
        total = torch.zeros((), device=accelerator.device())
        for slot in range(rank(), SLOTS, world):
            loss = engine(**models.batch(step, slot)).loss
            engine.backward(loss)
            engine.step()
            total += loss.detach() / SLOTS
        dist.all_reduce(total)
        history.append((total.item(), float(engine.get_global_grad_norm())))
    return history


def train_plainly(model, steps=3):
    """The same in one process, with no engine."""
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, history = torch.optim.AdamW(trained, lr=0.01, eps=1e-4), []
    for step in range(steps):
        loss = torch.stack([model(**models.batch(step, slot)).loss for slot in range(SLOTS)]).mean()
        optimizer.zero_grad()
        loss.backward()
        history.append((loss.item(), nn.utils.clip_grad_norm_(trained, 1.0).item()))
        optimizer.step()
    return history


def exportable(model):
    """The state dict of a model that holds all its experts, as `export` writes it."""
    return {name: value.cpu() for name, value in model.state_dict().items()}
