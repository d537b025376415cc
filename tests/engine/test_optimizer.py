"""The experts' optimizer groups, however the optimizer is made, and the schedulers that follow them."""

from functools import partial

import deepspeed
import pytest
import torch
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.lr_schedules import WarmupLR
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, OneCycleLR, SequentialLR

import ds_moe_npu
from tests.support.layers import assert_same, tokens
from tests.support.training import ds_config, model_of, outcome, start, train


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-4)


def bare(stage):
    return {key: value for key, value in ds_config(stage).items() if key != "optimizer"}


def layout(engine):
    return [bool(group.get("moe")) for group in engine.optimizer.param_groups]


def compare_forms(kind, ours):
    def run(config, arguments):
        model = model_of(kind)
        engine = start(model, config, ds_moe_npu.initialize if ours else deepspeed.initialize, **arguments(model))
        assert layout(engine) == [False, True]
        return outcome(engine, train(engine, steps=2))

    expected = run(ds_config(2), lambda _: {})
    assert_same(run(ds_config(2), lambda model: {"model_parameters": [{"params": model.parameters()}]}), expected)
    assert_same(run(bare(2), lambda _: {"optimizer": adam}), expected)
    assert_same(run(bare(2), lambda model: {"optimizer": adam(model.named_parameters())}), expected)


@pytest.mark.parametrize("ours", [False, True], ids=["deepspeed.initialize", "ours"])
def test_every_form_of_optimizer_gets_the_same_groups(ranks, kind, ours):
    ranks(2, compare_forms, kind, ours)


def layouts_without_zero(kind):
    model = model_of(kind)
    return [
        layout(start(model, ds_config(0))),
        layout(start(model, bare(0), optimizer=adam)),
        layout(start(model, bare(0), optimizer=adam(model.parameters()))),
    ]


def test_without_zero_each_kind_keeps_the_groups_of_its_stored_checkpoints(ranks, kind):
    split = [False, True]
    assert ranks(2, layouts_without_zero, kind)[0] == [split, *[split if kind == "converted" else [False]] * 2]


def _sequential(optimizer):
    return SequentialLR(optimizer, [LambdaLR(optimizer, lambda _: 0), LambdaLR(optimizer, lambda _: 1)], [2])


def rates_under_own_scheduler(kind, stage, first_group):
    """The user steps the scheduler, so no engine is told of it. All groups that remain should have the second rate."""
    for make in (lambda optimizer: WarmupLR(optimizer, 0.0, [1e-6, 0.1], 2), _sequential):
        model = model_of(kind)
        first, *others = model.parameters()
        assert not is_moe_param(first.requires_grad_(False))
        optimizer = adam([{"params": [first][: first_group == "frozen"], "lr": 1e-6}, {"params": others, "lr": 0.1}])
        scheduler = make(optimizer)
        engine = start(model, bare(stage), optimizer=optimizer)
        train(engine, steps=1)
        for _ in range(3):
            scheduler.step()
        assert set(engine.get_lr()) == {0.1}


@pytest.mark.parametrize(("stage", "first_group"), [(2, "frozen"), (2, "empty"), (0, "empty")])
def test_each_group_keeps_its_rate_when_one_is_split_and_one_dropped(ranks, kind, stage, first_group):
    ranks(2, rates_under_own_scheduler, kind, stage, first_group)


def rates_under_the_engines_scheduler(kind):
    model = model_of(kind)
    optimizer = adam([{"params": list(model.parameters())[first::2]} for first in (0, 1)])
    engine = start(model, bare(2), optimizer=optimizer, lr_scheduler=LambdaLR(optimizer, [lambda _: 1, lambda n: n]))
    train(engine, steps=2)
    return engine.get_lr()


def test_the_engines_scheduler_follows_the_split(ranks, kind):
    assert ranks(2, rates_under_the_engines_scheduler, kind)[0] == [0.01, 0.02, 0.01, 0.02]


def load_scheduler_saved_with_an_empty_last_group():
    """Trainer's optimizer has such a group under LoRA, and transformers' schedules are partial functions."""
    model = model_of("NPUMoE")
    optimizer = adam([{"params": list(model.parameters())}, {"params": []}])
    scheduler = LambdaLR(optimizer, partial(pow, 0.5))
    stored = scheduler.state_dict() | {"last_epoch": 3}
    start(model, bare(0), optimizer=optimizer)
    scheduler.load_state_dict(stored)
    return scheduler.last_epoch, len(optimizer.param_groups)


def test_a_stored_scheduler_that_still_counts_a_dropped_last_group_loads(ranks):
    assert ranks(2, load_scheduler_saved_with_an_empty_last_group) == [(3, 1)] * 2


class OwnScheduler:
    def __init__(self, optimizer):
        self.optimizer, self.peaks = optimizer, [0.1]

    def step(self):
        self.optimizer.param_groups[0]["lr"] = self.peaks[0]


def start_with_unknown_scheduler(kind):
    model = model_of(kind)
    scheduler = OwnScheduler(adam(model.parameters()))
    with pytest.raises(ValueError, match="scheduler's 'peaks'"):
        start(model, bare(2), optimizer=scheduler.optimizer)
    assert len(scheduler.optimizer.param_groups) == 1


def test_a_scheduler_that_could_not_follow_is_refused(ranks, kind):
    ranks(2, start_with_unknown_scheduler, kind)


def train_dense_weights_under_unknown_scheduler():
    model = model_of("NPUMoE")
    for parameter in filter(is_moe_param, model.parameters()):
        parameter.requires_grad_(False)
    scheduler = OwnScheduler(adam(model.parameters()))
    engine = start(model, bare(2), optimizer=scheduler.optimizer, lr_scheduler=scheduler)
    train(engine, steps=1)
    return engine.get_lr()


def test_frozen_experts_get_no_group_so_any_scheduler_will_do(ranks):
    assert ranks(2, train_dense_weights_under_unknown_scheduler) == [[0.1]] * 2


SCHEDULES = {
    "warm-up": lambda optimizer: LambdaLR(optimizer, [lambda step: step / 4, lambda step: 1 / (1 + step)]),
    "from the last rate": lambda optimizer: ExponentialLR(optimizer, 0.5),
    "with momentum": lambda optimizer: OneCycleLR(optimizer, [0.01, 0.03], total_steps=10),
}


def two_groups(model, rate=float):
    """Each has dense weights and experts."""
    return [{"params": list(model.parameters())[n::2], "lr": rate(0.01 * (1 + n))} for n in (0, 1)]


def settings_of(groups):
    return [(float(group["lr"]), group["betas"]) for group in groups]


def train_under(engine, step, steps, first=0):
    """Calls `step` after each of the engine's steps. Returns the settings that each of those used."""
    used = []
    for number in range(first, first + steps):
        train(engine, steps=1, first=number)
        used.append(settings_of(engine.optimizer.param_groups))
        step()
    return used


def scheduled_without_an_engine(make, steps):
    """The settings of each step, twice over: for the two dense groups, and then for the two of the experts."""
    optimizer = adam([{"params": [torch.zeros(1)], "lr": rate} for rate in (0.01, 0.02)])
    scheduler, expected = make(optimizer), []
    for _ in range(steps):
        expected.append(2 * settings_of(optimizer.param_groups))
        optimizer.step()
        scheduler.step()
    return expected


def schedule_the_source(kind, form, early):
    for make in SCHEDULES.values():
        model = model_of(kind)
        source = adam(two_groups(model))
        scheduler = make(source) if early else None
        groups = source.param_groups
        config, arguments = {
            "ready": (bare(2), {"optimizer": adam(groups)}),
            "function": (bare(2), {"optimizer": adam, "model_parameters": groups}),
            "ds_config": (ds_config(2), {"model_parameters": groups}),
        }[form]
        engine = start(model, config, ds_moe_npu.initialize if early else deepspeed.initialize, **arguments)
        assert train_under(engine, (scheduler or make(source)).step, 3) == scheduled_without_an_engine(make, 3)


@pytest.mark.parametrize(
    ("form", "early"), [("ready", True), ("ready", False), ("function", True), ("ds_config", False)]
)
def test_a_scheduler_on_another_optimizer_with_the_same_groups_reaches_the_experts(ranks, kind, form, early):
    ranks(2, schedule_the_source, kind, form, early)


def resume_with_the_source_scheduled(kind, stage, as_tensor, folder):
    def begin():
        model = model_of(kind)
        source = adam(two_groups(model, partial(torch.tensor, dtype=torch.float64) if as_tensor else float))
        return start(model, bare(stage), optimizer=adam(source.param_groups)), ExponentialLR(source, 0.5)

    engine, scheduler = begin()
    used = train_under(engine, scheduler.step, 2)
    engine.save_checkpoint(folder)
    stored = scheduler.state_dict()
    engine, scheduler = begin()
    engine.load_checkpoint(folder)
    scheduler.load_state_dict(stored)
    used += train_under(engine, scheduler.step, 2, first=2)
    assert used == scheduled_without_an_engine(SCHEDULES["from the last rate"], 4)


@pytest.mark.parametrize(
    ("kind", "stage", "as_tensor"), [("NPUMoE", 2, False), ("converted", 0, True)], indirect=["kind"]
)
def test_the_old_groups_still_set_the_rates_after_a_resume(ranks, kind, stage, as_tensor, tmp_path):
    ranks(2, resume_with_the_source_scheduled, kind, stage, as_tensor, str(tmp_path))


def set_rates_by_hand(kind):
    model = model_of(kind)
    engine = start(model, bare(2), optimizer=(optimizer := adam(model.parameters())))

    def rates_used():
        train(engine, steps=1)
        return engine.get_lr()

    optimizer.param_groups[0]["lr"] = rate = 0.04
    assert rates_used() == [0.04, 0.04]
    dense, experts = optimizer.param_groups
    dense["lr"], experts["lr"] = 0.01, rate
    assert rates_used() == rates_used() == [0.01, 0.04]
    for group in optimizer.param_groups:
        group["lr"] *= 0.5
    assert rates_used() == [0.005, 0.02]
    for group, rate in zip(optimizer.param_groups, (0.03, 0.06), strict=True):
        group.update(lr=rate)
    assert rates_used() == [0.03, 0.06]


def test_a_rate_set_by_hand_reaches_the_experts_unless_theirs_is_set_too(ranks, kind):
    ranks(2, set_rates_by_hand, kind)


def step_the_optimizer_directly(kind):
    model = model_of(kind)
    engine = start(model, bare(2), optimizer=(optimizer := adam(model.parameters())))
    before = [weight.clone() for weight in model.parameters()]
    optimizer.param_groups[0]["lr"] = 0.0
    engine.backward(engine(tokens(4, 6)))
    engine.optimizer.step()
    assert all(map(torch.equal, before, model.parameters()))


def test_a_rate_reaches_the_experts_without_the_engines_step(ranks, kind):
    ranks(2, step_the_optimizer_directly, kind)


def schedule_the_experts_alone(kind):
    model = model_of(kind)
    for parameter in model.parameters():
        parameter.requires_grad_(is_moe_param(parameter))
    source = adam(model.parameters())
    engine = start(model, bare(2), optimizer=adam(source.param_groups))
    return [rate for ((rate, _),) in train_under(engine, ExponentialLR(source, 0.5).step, 3)]


def test_the_old_group_sets_the_experts_rate_when_its_dense_weights_are_frozen(ranks, kind):
    assert ranks(2, schedule_the_experts_alone, kind) == [[0.01, 0.005, 0.0025]] * 2
