"""Three steps of the real engine give stock's losses and weights."""

import importlib
import os
from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.pipe import PipelineModule
from torch.utils.checkpoint import checkpoint

import ds_moe_npu
from ds_moe_npu import NPUMoE
from tests.oldest.recording import deepspeed_at_most
from tests.support.layers import PLAIN, Clamped, Gated, assert_same, chunked, experts_of, rank, tokens, two_layer
from tests.support.training import (
    Block,
    Converted,
    Model,
    TensorParallel,
    assert_trains_like_stock,
    ds_config,
    model_of,
    outcome,
    start,
    train,
)

FP16 = {"enabled": True, "initial_scale_power": 6}
OFFLOAD = {"stage": 2, "reduce_bucket_size": 10**5, "offload_optimizer": {"device": "cpu"}}
CASES = {
    "zero 0": (ds_config(0), {}),
    "zero 1": (ds_config(1), {"k": 1, "expert": two_layer, "use_residual": True}),
    "zero 2": (ds_config(2), {}),
    "one by one": (ds_config(2), {"expert": Clamped}),
    "accumulation": (ds_config(2, gradient_accumulation_steps=3), {}),
    "clipping": (ds_config(1, gradient_clipping=0.01), {}),
    "offload": (ds_config(zero_optimization=OFFLOAD, zero_force_ds_cpu_optimizer=False), {}),
    # Every token goes to every expert, so that rounding cannot change a route.
    "fp16": (ds_config(2, fp16=FP16), {"tolerance": 5e-3, "num_experts": 2, **PLAIN}),
    "bf16": (ds_config(2, bf16={"enabled": True}), {"tolerance": 2e-2, "num_experts": 2, **PLAIN}),
}


def compare(case):
    config, arguments = CASES[case]
    with chunked(2):
        engine = assert_trains_like_stock(config, ep_size=2, **arguments)
    assert ("grouped matmul" in engine.module.blocks[0].moe.explain()) == (case != "one by one")


@pytest.mark.parametrize("case", CASES)
def test_engine_matches_stock_with_expert_data_parallelism(ranks, case):
    ranks(4, compare, case)


WRAPS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "deepspeed": lambda layer, x: deepspeed.checkpointing.checkpoint(layer, x),
}


def compare_checkpointed(kind):
    assert_trains_like_stock(ds_config(2), ep_size=2, wrap=WRAPS[kind], **PLAIN)


@pytest.mark.parametrize("kind", WRAPS)
def test_activation_checkpointing_matches_stock(ranks, kind, device):
    if kind == "deepspeed" and device.type == "cpu" and deepspeed_at_most("0.16.9"):
        pytest.skip("the checkpoint function of DeepSpeed 0.16.9 opens a stream, which its CPU accelerator lacks")
    ranks(4, compare_checkpointed, kind)


class SumOverSlice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mpu, backward):
        ctx.mpu, ctx.in_backward, x = mpu, backward, x.clone()
        if not backward:
            dist.all_reduce(x, group=mpu[0].slice)
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        if ctx.in_backward:
            dist.all_reduce(grad, group=ctx.mpu[0].slice)
        return grad, None, None


def compare_tensor_parallel(split_experts, ep_size, stage):
    mpu = TensorParallel(2)

    class Split(Gated):
        """Its width is divided among the ranks of a slice, as in Megatron."""

        def forward(self, x):
            return SumOverSlice.apply(super().forward(SumOverSlice.apply(x, [mpu], True)), [mpu], False)

    arguments = {"ep_size": ep_size, "enable_expert_tensor_parallelism": split_experts}
    if split_experts:
        arguments.update(expert=Split, first_expert=10 * rank())
    assert_trains_like_stock(ds_config(stage), data_rank=rank() // 2, mpu=mpu, **arguments)


@pytest.mark.parametrize(
    ("split_experts", "ep_size", "stage"), [(False, 2, 0), (False, 4, 1), (True, 2, 0), (True, 2, 1)]
)
def test_tensor_parallelism_matches_stock(ranks, split_experts, ep_size, stage):
    ranks(4, compare_tensor_parallel, split_experts, ep_size, stage)


def train_odd_batch(size):
    engine = start(Model(ep_size=2, **PLAIN), ds_config(), mpu=TensorParallel(size))
    return train(engine, steps=1, data_rank=0, batch=lambda seed: tokens(7, seed=seed))


def test_tensor_parallelism_takes_a_batch_that_it_does_not_divide(ranks):
    assert ranks(2, train_odd_batch, 2)[0] == pytest.approx(ranks(2, train_odd_batch, 1)[0])


def compare_pipeline():
    results = []
    for cls, initialize in ((MoE, deepspeed.initialize), (NPUMoE, deepspeed.initialize), (MoE, ds_moe_npu.initialize)):
        torch.manual_seed(0)
        blocks = [Block(cls, ep_size=2) for _ in range(2)]
        model = PipelineModule(blocks, num_stages=2, loss_fn=torch.nn.MSELoss(), partition_method="uniform")
        engine = start(model, ds_config(1, gradient_accumulation_steps=2), initialize)
        data = ((x, x.flip(-1)) for x in (tokens(4, 6, seed=10 * index + rank() % 2) for index in range(6)))
        results.append(outcome(engine, [engine.train_batch(data).item() for _ in range(3)]))
    assert isinstance(blocks[rank() // 2].moe, NPUMoE)
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


def test_two_stage_pipeline_matches_stock(ranks):
    ranks(4, compare_pipeline)


def update_at(ep_size, stage):
    model = Model(ep_size=ep_size, **PLAIN)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = ds_config(stage, zero_allow_untested_optimizer=True, gradient_clipping=0.0)
    del config["optimizer"]
    losses = train(start(model, config, ds_moe_npu.initialize, optimizer=optimizer), steps=2)
    layer = model.blocks[0].moe
    first = rank() % ep_size * layer.num_local_experts
    return losses, {first + index: expert.w2.weight.detach().cpu() for index, expert in enumerate(experts_of(layer))}


@pytest.mark.parametrize("stage", [0, 2])
def test_update_does_not_depend_on_ep_size(ranks, stage):
    whole, *others = (ranks(4, update_at, ep_size, stage) for ep_size in (1, 2, 4))
    for results in others:
        for (losses, weights), (expected_losses, expected) in zip(results, whole, strict=True):
            assert losses == pytest.approx(expected_losses, rel=1e-5)
            assert_same(weights, {number: expected[number] for number in weights}, 1e-6)


def train_with_idle_replicas(expert, hook_on_rank_zero):
    """One token per rank, so replicas of an expert differ in whether they are used."""
    results = []
    for stage in (0, 2):
        model = Model(ep_size=2, k=1, expert=expert, **PLAIN)
        if hook_on_rank_zero and rank() == 0:
            experts_of(model.blocks[0].moe)[0].register_forward_hook(lambda *_: None)
        # DeepSpeed 0.16.9 clips differently at these two stages.
        engine = start(model, ds_config(stage, gradient_clipping=0.0))
        results.append(outcome(engine, train(engine, batch=lambda seed: 3 * tokens(1, seed=seed))))
    assert_same(*results)


@pytest.mark.parametrize(("expert", "hook_on_rank_zero"), [(Gated, False), (Clamped, False), (Gated, True)])
def test_zero_2_reduces_the_right_gradients_when_replicas_differ(ranks, expert, hook_on_rank_zero):
    ranks(4, train_with_idle_replicas, expert, hook_on_rank_zero)


def train_watched(make):
    def trained(watch=lambda model: None, **more):
        watch(model := make())
        engine = start(model, ds_config(2, **more))
        return outcome(engine, train(engine, steps=2))

    def hook_on_rank_zero(model):
        for module in model.modules() if rank() == 0 else ():
            module.register_forward_hook(lambda *_: None)

    expected = trained()
    assert_same(trained(hook_on_rank_zero), expected)
    assert_same(trained(flops_profiler={"enabled": True, "profile_step": 1, "output_file": os.devnull}), expected)


def test_watching_one_rank_does_not_change_what_zero_2_learns(ranks, kind):
    ranks(4, train_watched, partial(model_of, kind))


def stacked_on_our_kernels():
    importlib.import_module("ds_moe_npu.hf")
    model = Converted()
    model.body.set_experts_implementation("ds_moe_npu")
    return model


def test_watching_one_rank_does_not_change_what_stacked_experts_learn(ranks):
    pytest.importorskip("transformers")
    ranks(2, train_watched, stacked_on_our_kernels)
