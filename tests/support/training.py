"""A small model under the real engine."""

import contextlib
import copy
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from torch import nn

from ds_moe_npu import NPUMoE, convert
from tests.support.layers import HIDDEN, PLAIN, Gated, assert_same, rank, spread, tokens
from tests.support.ranks import forget_groups

ADAM = {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "torch_adam": True}}


class Block(nn.Module):
    def __init__(self, cls=NPUMoE, expert=Gated, first_expert=None, wrap=None, aux=None, **arguments):
        super().__init__()
        self.mix = nn.Linear(HIDDEN, HIDDEN)
        self.moe = spread(cls(HIDDEN, expert(), **{"num_experts": 4, "k": 2, **arguments}), first_expert)
        self.wrap, self.aux = wrap, aux

    def forward(self, x):
        output, l_aux, _ = self.wrap(self.moe, self.mix(x)) if self.wrap else self.moe(self.mix(x))
        if self.aux is not None:
            self.aux.append(l_aux)
        return x + 0.3 * output


class Model(nn.Module):
    def __init__(self, cls=NPUMoE, **arguments):
        super().__init__()
        torch.manual_seed(0)
        self.aux = []
        self.blocks = nn.Sequential(*(Block(cls, aux=self.aux, **arguments) for _ in range(2)))

    def forward(self, x):
        self.aux.clear()
        loss = (self.blocks(x).float() - x.float().flip(-1)).square().mean() + 0.1 * sum(self.aux)
        self.aux.clear()
        return loss


class Converted(nn.Module):
    """Two layers of transformers' DeepSeek-V3, which has a shared expert, called as `Model` is. Not yet converted."""

    def __init__(self):
        from tests.hf.models import build

        super().__init__()
        self.body = build("deepseek_v3", hidden_size=HIDDEN, n_routed_experts=4).model
        del self.body.embed_tokens

    def forward(self, x):
        return (self.body(inputs_embeds=x, use_cache=False).last_hidden_state - x.flip(-1)).square().mean()


def model_of(kind, ep_size=2):
    """Two MoE layers, each with 4 routed experts and a shared one, of the kind "NPUMoE" or "converted"."""
    if kind == "converted":
        return convert(Converted(), {"moe_npu": {"ep_size": ep_size}})
    return Model(ep_size=ep_size, config={"moe_npu": {"shared_intermediate_size": 5}}, **PLAIN)


def ds_config(stage=0, **more):
    base = {"train_micro_batch_size_per_gpu": 4, "optimizer": ADAM, "gradient_clipping": 1.0, "steps_per_print": 10**6}
    return copy.deepcopy({**base, "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5}, **more})


def start(model, config, initialize=deepspeed.initialize, **arguments):
    forget_groups()
    # DeepSpeed 0.16.9 takes torch_adam out of the dict it is given, and would compile its own Adam the next time.
    config = copy.deepcopy(config)
    if "optimizer" in config:
        arguments.setdefault("model_parameters", list(model.parameters()))
    # DeepSpeed refuses fp16 on processors without fp16 instructions, though torch computes in it.
    # ZeRO collects garbage before each of its memory reports, which takes longer than these tests do.
    with mock.patch.object(type(get_accelerator()), "is_fp16_supported", return_value=True), mock.patch("gc.collect"):
        return initialize(model=model, config=config, **arguments)[0]


def train(engine, steps=3, first=0, data_rank=None, batch=lambda seed: tokens(4, 6, seed=seed)):
    """The loss of every micro-step. Data and noise depend on the step's number and `data_rank` alone."""
    losses, dtype = [], next(engine.parameters()).dtype
    accumulation = engine.gradient_accumulation_steps()
    for number in range(first * accumulation, (first + steps) * accumulation):
        seed = 100 * number + (rank() if data_rank is None else data_rank)
        torch.manual_seed(seed)
        loss = engine(batch(seed).to(dtype))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def outcome(engine, losses):
    weights = {name: value.float().cpu() for name, value in engine.module.state_dict().items()}
    return {"losses": torch.tensor(losses), **weights}


def flat_gathers():
    """Stock's tensor parallelism gathers a shaped tensor into a flat one, which only gloo refuses."""
    gather = deepspeed.comm.all_gather_into_tensor
    return mock.patch.object(
        deepspeed.comm, "all_gather_into_tensor", lambda whole, part, *a, **k: gather(whole, part.flatten(), *a, **k)
    )


def assert_trains_like_stock(config, tolerance=2e-5, data_rank=None, mpu=None, **arguments):
    results = []
    for cls in (MoE, NPUMoE):
        model = Model(cls, **arguments)
        initial = model.blocks[0].moe.state_dict()
        initial = {name: value.clone() for name, value in initial.items()}
        engine = start(model, config, mpu=mpu)
        with flat_gathers() if cls is MoE else contextlib.nullcontext():
            results.append(outcome(engine, train(engine, data_rank=data_rank)))
        moved = [(results[-1][f"blocks.0.moe.{name}"] - value).abs().max() for name, value in initial.items()]
        assert min(moved) > 2e-3
    assert_same(results[1], results[0], tolerance)
    return engine


class TensorParallel:
    """The model-parallel unit of a job whose neighbouring ranks are slices of one model."""

    def __init__(self, size):
        world, self.size = dist.get_world_size(), size
        slices = [dist.new_group(list(range(first, first + size))) for first in range(0, world, size)]
        replicas = [dist.new_group(list(range(first, world, size))) for first in range(size)]
        self.slice, self.replicas = slices[rank() // size], replicas[rank() % size]

    def get_model_parallel_rank(self):
        return rank() % self.size

    def get_model_parallel_world_size(self):
        return self.size

    def get_model_parallel_group(self):
        return self.slice

    def get_data_parallel_rank(self):
        return rank() // self.size

    def get_data_parallel_world_size(self):
        return dist.get_world_size() // self.size

    def get_data_parallel_group(self):
        return self.replicas
