"""The gradients of experts that have no replica go around ZeRO's buckets, and are those that ZeRO would have made."""

import contextlib
import functools
import weakref
from unittest import mock

import pytest
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import nn
from torch.utils.checkpoint import checkpoint

from ds_moe_npu.engine import buckets
from ds_moe_npu.utils import log
from ds_moe_npu.utils.private import DEEPSPEED
from tests.engine.settings import BF16, FP32_SUMS, OFFLOAD, TWO_MICRO_STEPS
from tests.support.layers import HIDDEN, PLAIN, Clamped, Gated, assert_same, rank, tokens
from tests.support.training import Model, ds_config, model_of, outcome, start, train


def config_of(stage, zero=None, **more):
    config = ds_config(stage, zero_force_ds_cpu_optimizer=False, **more)
    config["zero_optimization"] |= zero or {}
    return config


class Overlapping(Gated):
    """Autograd gives `one` and `other` the same memory for their gradients."""

    def __init__(self):
        super().__init__()
        self.one, self.other = nn.Parameter(torch.zeros(HIDDEN)), nn.Parameter(torch.zeros(HIDDEN))

    def forward(self, x):
        return super().forward(x) * (self.one.view(2, -1) + self.other.view(2, -1)).view(-1)


def experts_alone(**arguments):
    model = Model(ep_size=2, **arguments, **PLAIN)
    for weight in model.parameters():
        weight.requires_grad = is_moe_param(weight)
    return model


def with_second_layer(*cls, **arguments):
    model = Model(ep_size=2, **PLAIN)
    model.blocks[1] = Model(*cls, **arguments, **PLAIN).blocks[1]
    return model


MODELS = {
    "NPUMoE": lambda: model_of("NPUMoE"),
    "converted": lambda: model_of("converted"),
    "one by one": lambda: Model(ep_size=2, expert=Clamped, **PLAIN),
    "overlapping, in a stock layer": lambda: with_second_layer(MoE, ep_size=2, expert=Overlapping),
    "experts alone": experts_alone,
    "one layer with replicas": lambda: with_second_layer(ep_size=1),
    "three ranks": lambda: Model(ep_size=3, num_experts=6, **PLAIN),
}


def gradients(model, config):
    engine = start(model, config)
    for number in range(engine.gradient_accumulation_steps()):
        if number:
            engine.step()
        engine.backward(engine(tokens(4, 6, seed=10 * number + rank()).to(next(model.parameters()).dtype)))
    groups = engine.optimizer.averaged_gradients.items()
    return {f"{group}.{number}": each for group, found in groups for number, each in enumerate(found)}


def assert_gradients_are_zeros_own(name, config, most=2**18):
    with mock.patch.object(buckets, "bypass"):
        wanted = gradients(MODELS[name](), config)
    with (
        mock.patch.object(buckets, "chunk_numel", return_value=most),
        mock.patch.object(buckets, "_divide", wraps=buckets._divide) as divide,
    ):
        assert_same(gradients(MODELS[name](), config), wanted, tolerance=0)
    assert divide.called


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(config_of(1, **TWO_MICRO_STEPS), id="stage 1"),
        pytest.param(config_of(2, **TWO_MICRO_STEPS, **BF16), id="stage 2"),
        pytest.param(config_of(2, {"reduce_bucket_size": 90, "round_robin_gradients": True}), id="small buckets"),
    ],
)
def test_the_gradients_are_zeros_own(ranks, kind, config):
    ranks(2, assert_gradients_are_zeros_own, kind, config)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("NPUMoE", "converted")])
def test_they_are_so_for_other_models_and_in_short_runs(ranks, name):
    world = 3 if name == "three ranks" else 2
    ranks(world, assert_gradients_are_zeros_own, name, config_of(2, **TWO_MICRO_STEPS), 1 if world == 2 else 200)


fewer_hooks = pytest.mark.skipif(
    not DEEPSPEED.offers("create_gradient_handling_hooks"), reason="with this DeepSpeed, every hook stays"
)


def twice(engine, x):
    engine.backward(loss := engine(x), retain_graph=True)
    engine.backward(loss)


def past_the_engine(engine, x):
    engine.backward(engine.module(x))


WAYS = {"directly": lambda engine, x: engine(x).backward(), "twice": twice, "past the engine": past_the_engine}


def trained(stage, alone, reentrant, way):
    wrap = None if reentrant is None else functools.partial(checkpoint, use_reentrant=reentrant)
    model = experts_alone(wrap=wrap) if alone else Model(ep_size=2, wrap=wrap, **PLAIN)
    engine = start(model, config_of(stage, **TWO_MICRO_STEPS))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    for number in range(4):
        WAYS[way](engine, tokens(4, 6, seed=10 * number + rank()).requires_grad_())
        engine.step()
    assert all(not torch.equal(value, before[name]) for name, value in model.state_dict().items() if ".w1." in name)
    return outcome(engine, [])


def assert_the_pass_ends_as_zeros_own(*arguments):
    with mock.patch.object(buckets, "bypass"):
        wanted = trained(*arguments)
    assert_same(trained(*arguments), wanted, tolerance=1e-6)


@fewer_hooks
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("stage", "alone", "reentrant"), [(1, False, True), (1, True, None), (2, False, False), (2, True, True)]
)
def test_any_way_to_run_backward_trains_as_with_all_hooks(ranks, stage, alone, reentrant, way):
    ranks(2, assert_the_pass_ends_as_zeros_own, stage, alone, reentrant, way)


def experts_hooked(name):
    """How many of ZeRO's hooks on the experts run in one step."""
    model = MODELS[name]()
    flags = [weight.requires_grad for weight in model.parameters()]
    engine = start(model, config_of(2))
    assert [weight.requires_grad for weight in model.parameters()] == flags
    with mock.patch.object(engine.optimizer, "process_gradients", wraps=engine.optimizer.process_gradients) as hook:
        train(engine, steps=1)
    return sum(is_moe_param(call.args[0]) for call in hook.call_args_list)


@fewer_hooks
@pytest.mark.parametrize(("name", "count"), [("NPUMoE", 0), ("converted", 0), ("one layer with replicas", 12)])
def test_only_experts_with_replicas_run_a_hook(ranks, name, count):
    assert ranks(2, experts_hooked, name) == [count, count]


def experts_in_buckets(ep_size, config, untested=None):
    """How many of the experts' gradients enter a bucket in one step."""
    name = "reduce_independent_p_g_buckets_and_remove_grads"
    log.warn_once.cache_clear()
    warned = pytest.warns(RuntimeWarning, match=untested) if untested else contextlib.nullcontext()
    with mock.patch.object(DEEPSPEED, "untested", untested), warned:
        engine = start(Model(ep_size=ep_size, **PLAIN), config)
    with mock.patch.object(engine.optimizer, name, wraps=getattr(engine.optimizer, name)) as enter:
        train(engine, steps=1)
    return sum(is_moe_param(call.args[0]) for call in enter.call_args_list)


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        pytest.param((2, config_of(1)), 0, id="stage 1"),
        pytest.param((2, config_of(2, **BF16)), 0, id="stage 2"),
        pytest.param((1, config_of(2)), 24, id="replicas"),
        pytest.param((2, config_of(2, OFFLOAD)), 12, id="offload"),
        pytest.param((2, config_of(2, **FP32_SUMS)), 12, id="wider"),
        pytest.param((2, config_of(2), "a release from the future"), 12, id="untested"),
    ],
)
def test_only_gradients_that_need_the_buckets_enter_them(ranks, arguments, count):
    assert ranks(2, experts_in_buckets, *arguments) == [count, count]


def assert_no_gradient_is_held_twice():
    engine = start(model := Model(ep_size=2, **PLAIN), config_of(2))
    optimizer, first = engine.optimizer, []
    for weight in filter(is_moe_param, model.parameters()):
        weight.register_post_accumulate_grad_hook(lambda weight: first.append(weakref.ref(weight.grad)))

    def release():
        assert first
        assert not any(gradient() is not None for gradient in first)
        assert all(each._base is None for each in optimizer.averaged_gradients[1])  # or `offload_states` frees none
        dense = [weight for group in optimizer.params_in_partition for weight in group if not is_moe_param(weight)]
        assert optimizer.grads_in_partition.numel() == sum(weight.numel() for weight in dense)
        DeepSpeedZeroOptimizer._release_ipg_buffers(optimizer)

    with mock.patch.object(optimizer, "_release_ipg_buffers", side_effect=release) as released:
        train(engine, steps=2)
    assert released.call_count == 2


def test_no_gradient_is_held_twice(ranks):
    ranks(2, assert_no_gradient_is_held_twice)
