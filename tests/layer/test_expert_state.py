"""A change of anything that an expert reads takes effect at once."""

import argparse
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import os
import random
import sys
import weakref
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import pydantic
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from torch import nn
from torch.nn import functional as F

from ds_moe_npu import NPUMoE, ops
from ds_moe_npu.cli.bench.baselines import Expert
from ds_moe_npu.experts.module import SwiGLU
from ds_moe_npu.experts.trace import Trace
from ds_moe_npu.utils.log import warn_once
from tests.support.calls import package_calls
from tests.support.layers import HIDDEN, PLAIN, Gated, assert_same, build, experts_of, steer, step, tokens, two_layer
from tests.support.selective import assert_same_when_checkpointed


class Scaled(Gated):
    """A usual expert for as long as `read(state)` is 1."""

    def __init__(self, state, read):
        super().__init__()
        self.state, self.read = state, read

    def forward(self, x):
        return self.w2(self.w3(x) * F.silu(self.w1(x)) * self.read(self.state))


@dataclasses.dataclass(slots=True)
class Slots:
    scale: float = 1.0


class Settings(pydantic.BaseModel):
    scale: float = 1.0


def nested(depth):
    return {"in": nested(depth - 1)} if depth else [1.0]


def innermost(state):
    return innermost(state["in"]) if isinstance(state, dict) else state


def closure():
    scale = 1.0

    def access(new=None):
        nonlocal scale
        scale = new or scale
        return scale

    return access


def by_attribute(make):
    return make, lambda state: state.scale, lambda state: setattr(state, "scale", 2.0)


def by_item(make, find=lambda state: state):
    return make, lambda state: float(find(state)[0]), lambda state: find(state).__setitem__(0, 2)


# How to make the state, how the expert reads it, and how to change it to 2.
WATCHED = {
    "slots": by_attribute(Slots),
    "pydantic": by_attribute(Settings),
    "deque": by_item(lambda: collections.deque([1.0])),
    "list in a tuple": by_item(lambda: ([1.0],), lambda state: state[0]),
    "closure": (closure, lambda state: state(), lambda state: state(2.0)),
    "deeply nested": by_item(lambda: nested(6), innermost),
    "partial": (lambda: functools.partial(dict, a=1.0), lambda f: f()["a"], lambda f: f.keywords.update(a=2.0)),
}
UNWATCHED = {
    "array": by_item(lambda: np.ones(1)),
    "bytearray": by_item(lambda: bytearray([1])),
}


@pytest.mark.parametrize("kind", [*WATCHED, *UNWATCHED])
def test_change_of_state_is_honoured(kind):
    make, read, change = {**WATCHED, **UNWATCHED}[kind]
    layer = build(expert=lambda: Scaled(make(), read), **PLAIN)
    before = layer(tokens(9))[0]
    assert ("grouped matmul" if kind in WATCHED else "holds state whose changes cannot be watched") in layer.explain()
    for expert in experts_of(layer):
        change(expert.state)
    torch.testing.assert_close(layer(tokens(9))[0], 2 * before)


@pytest.mark.parametrize("kind", [*WATCHED, *UNWATCHED])
def test_change_of_state_in_the_class_is_honoured(kind):
    make, read, change = {**WATCHED, **UNWATCHED}[kind]

    class Shared(Scaled):
        common = (make(),)

        def forward(self, x):
            return self.w2(self.w3(x) * F.silu(self.w1(x)) * self.read(self.common[0]))

    layer = build(expert=lambda: Shared(None, read), **PLAIN)
    before = layer(tokens(9))[0]
    change(Shared.common[0])
    torch.testing.assert_close(layer(tokens(9))[0], 2 * before)


SCALE, TABLE, ARRAY, OPTIONS = 1.0, {"scales": [1.0]}, np.ones(1), ModuleType("options")
OPTIONS.scale = 1.0
VARIABLE, THIS = contextvars.ContextVar("scale", default=1.0), sys.modules[__name__]


class WithProperty(type):
    computed = property(lambda _: SCALE)


class Config(metaclass=WithProperty):
    scale = 1.0


class Mode(enum.Enum):
    USUAL = 1

    def factor(self):
        return SCALE


CONFIG, ARGUMENTS = Config(), argparse.Namespace(scale=1.0, distributed=False)


@dataclasses.dataclass
class Printed:
    factor: float = 1.0

    def __repr__(self):
        return str(self.factor)


PRINTED, FLAGS, DOUBLING = Printed(), SimpleNamespace(factor=1.0), SimpleNamespace(factor=2.0)
WHOLE = argparse.Namespace(factor=1.0)


def doubled(owner):
    return lambda: mock.patch.dict(vars(owner), factor=2.0)


def helper():
    return SCALE


def two(*_):
    return 2.0


def imported():
    from tests.layer.test_expert_state import SCALE

    return SCALE


def tried():
    try:
        return OPTIONS.later
    except AttributeError:
        return 1.0


def matched():
    match ARGUMENTS:
        case argparse.Namespace(scale=found):
            return found


@contextlib.contextmanager
def variable_set():
    token = VARIABLE.set(2.0)
    yield
    VARIABLE.reset(token)


@contextlib.contextmanager
def item_set(container):
    container[0] = 2.0
    yield
    container[0] = 1.0


def new_scale():
    return mock.patch.object(THIS, "SCALE", 2.0)


# How the expert reads a number, and a context in which that is 2 and not 1.
OUTSIDE = {
    "global": (lambda: SCALE, new_scale),
    "global of a helper": (lambda: helper(), new_scale),
    "global of a method": (lambda: Mode.USUAL.factor(), new_scale),
    "global of a property": (lambda: Config.computed, new_scale),
    "global by a computed name": (lambda: globals()["scale".upper()], new_scale),
    "global that is imported": (imported, new_scale),
    "attribute of a module": (lambda: OPTIONS.scale, lambda: mock.patch.object(OPTIONS, "scale", 2.0)),
    "new attribute of a module": (tried, lambda: mock.patch.object(OPTIONS, "later", 2.0, create=True)),
    "attribute that may exist": (
        lambda: 1.0 + hasattr(OPTIONS, "later"),
        lambda: mock.patch.object(OPTIONS, "later", 2.0, create=True),
    ),
    "attribute in a pattern": (matched, lambda: mock.patch.object(ARGUMENTS, "scale", 2.0)),
    "attributes as keywords": (
        lambda: (lambda scale, **_: scale)(**ARGUMENTS.__dict__),
        lambda: mock.patch.object(ARGUMENTS, "scale", 2.0),
    ),
    "state of the accelerator": (
        lambda: 1.0 + (get_accelerator().communication_backend_name() == "other"),
        lambda: mock.patch.object(get_accelerator(), "_communication_backend_name", "other"),
    ),
    "attribute of a class": (lambda: Config.scale, lambda: mock.patch.object(Config, "scale", 2.0)),
    "attribute that hides the class's": (lambda: CONFIG.scale, lambda: mock.patch.object(CONFIG, "scale", 2.0)),
    "object in a comparison": (lambda: 1.0 + (FLAGS == DOUBLING), doubled(FLAGS)),
    "object in a list": (lambda: 1.0 + [DOUBLING].count(FLAGS), doubled(FLAGS)),
    "object beside a new one": (lambda: 1.0 + (argparse.Namespace(factor=1.0) != WHOLE), doubled(WHOLE)),
    "object in an f-string": (lambda: 1.0 + ("2" in f"{WHOLE}"), doubled(WHOLE)),
    "object in a format": (lambda: float("{.factor}".format(FLAGS)), doubled(FLAGS)),  # noqa: UP032
    "object after a percent sign": (lambda: 1.0 + ("2" in "%s" % FLAGS), doubled(FLAGS)),  # noqa: UP031
    "object as a string": (lambda: float(str(PRINTED)), doubled(PRINTED)),
    "container": (lambda: TABLE["scales"][0], lambda: item_set(TABLE["scales"])),
    "array": (lambda: float(ARRAY[0]), lambda: item_set(ARRAY)),
    "environment": (
        lambda: float(os.environ.get("EXPERT_SCALE", "1")),
        lambda: mock.patch.dict(os.environ, EXPERT_SCALE="2"),
    ),
    "context variable": (lambda: VARIABLE.get(), variable_set),
    "patched helper": (lambda: helper(), lambda: mock.patch.object(THIS, "helper", two)),
    "patched builtin": (lambda: abs(1.0), lambda: mock.patch.object(THIS, "abs", two, create=True)),
}


@pytest.mark.parametrize("kind", OUTSIDE)
def test_change_outside_the_expert_is_honoured_on_the_grouped_path(kind):
    read, changed = OUTSIDE[kind]
    layer = build(expert=lambda: Scaled(None, lambda _: read()), **PLAIN)
    before = layer(tokens(9))[0]
    with changed():
        torch.testing.assert_close(layer(tokens(9))[0], 2 * before)
        assert "grouped matmul" in layer.explain()
    torch.testing.assert_close(layer(tokens(9))[0], before)


@pytest.mark.parametrize("kind", ["global", "context variable"])
def test_change_outside_is_honoured_when_decoding_one_token(kind):
    read, changed = OUTSIDE[kind]
    layer = build(expert=lambda: Scaled(None, lambda _: read()), **PLAIN).eval()
    token = steer(layer, tokens(1), [2])
    with torch.inference_mode():
        before = layer(token)[0]
        with changed():
            torch.testing.assert_close(layer(token)[0], 2 * before)


@pytest.mark.parametrize("kind", ["global", "context variable"])
def test_change_outside_an_activation_of_the_operator_is_honoured(kind, device):
    read, changed = OUTSIDE[kind]
    routes = torch.zeros(3, 1, dtype=torch.long, device=device), torch.ones(3, 1, device=device)
    weights = tokens(2, 2 * HIDDEN), tokens(2, HIDDEN)
    call = functools.partial(
        ops.dispatch_mlp_combine, tokens(3), *routes, *weights, lambda x: F.silu(x) * read(), group=None
    )
    before = call()
    with changed():
        torch.testing.assert_close(call(), 2 * before, rtol=1e-4, atol=1e-4)


def test_trace_in_each_pass_does_not_disturb_activation_checkpointing():
    layer = build(expert=lambda: Gated(act=lambda x: F.silu(Slope.apply(x))), k=2, **PLAIN)
    assert_same_when_checkpointed(layer, tokens(21))
    assert "grouped matmul" in layer.explain()


class Slope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * (SCALE * VARIABLE.get())


PATCHES = {
    "F.silu": (lambda: Gated(act=lambda x: F.silu(x)), lambda: mock.patch.object(F, "silu", F.relu)),
    "F.linear": (
        two_layer,
        lambda: mock.patch.object(F, "linear", lambda input, weight, bias=None: 2 * input @ weight.T),
    ),
    "GELU.forward": (two_layer, lambda: mock.patch.object(nn.GELU, "forward", lambda _, x: x.relu())),
    "Tensor.sigmoid": (
        lambda: Gated(act=lambda x: x * x.sigmoid()),
        lambda: mock.patch.object(torch.Tensor, "sigmoid", torch.Tensor.tanh),
    ),
    "global in a backward": (lambda: Gated(act=lambda x: Slope.apply(x)), new_scale),
    "context variable in a backward": (lambda: Gated(act=lambda x: Slope.apply(x)), variable_set),
}


@pytest.mark.parametrize("kind", PATCHES)
def test_patched_function_follows_stock(kind):
    expert, patched = PATCHES[kind]
    layers = [build(cls, expert=expert, k=2, **PLAIN) for cls in (NPUMoE, MoE)]
    assert "grouped matmul" in layers[0].explain()
    with patched():
        result, expected = (step(layer, tokens(21)) for layer in layers)
    assert_same(
        *({name: each[name] for name, value in expected.items() if value is not None} for each in (result, expected))
    )


class LooksItselfUp(Gated):
    def __init__(self, find):
        super().__init__()
        self.find, self.number, self.flags = find, 0, SimpleNamespace(factor=1.0)

    def forward(self, x):
        return self.w2(self.w3(x) * F.silu(self.w1(x)) * (1.0 + self.find(self)))


CHOSEN, WEAKLY_CHOSEN = set(), weakref.WeakSet()
# How an expert learns that it is chosen, and how to choose it.
CHOICES = {
    "by number": (lambda expert: expert.number in CHOSEN, lambda expert: CHOSEN.add(expert.number)),
    "by number, unwatched": (lambda expert: expert.number == VARIABLE.get() + 0.5, None),
    "by a computed name": (
        lambda expert: hasattr(expert, f"flag{expert.number}"),
        lambda expert: setattr(expert, "flag0", None),
    ),
    "by a comparison": (lambda expert: expert.flags == DOUBLING, lambda expert: setattr(expert.flags, "factor", 2.0)),
    "by identity": (lambda expert: expert in CHOSEN, CHOSEN.add),
    "by id": (lambda expert: id(expert) in CHOSEN, lambda expert: CHOSEN.add(id(expert))),
    "by a layer": (lambda expert: expert.w1 in WEAKLY_CHOSEN, lambda expert: WEAKLY_CHOSEN.add(expert.w1)),
}


@pytest.mark.parametrize("kind", CHOICES)
def test_change_for_one_expert_alone_follows_stock(kind):
    find, choose = CHOICES[kind]

    def outputs(cls):
        layer = build(cls, expert=lambda: LooksItselfUp(find), k=2, **PLAIN)
        for number, expert in enumerate(experts_of(layer) if "number" in kind else ()):
            expert.number = number
        CHOSEN.clear()
        WEAKLY_CHOSEN.clear()
        before = layer(tokens(21))[0]
        choose(experts_of(layer)[2]) if choose else VARIABLE.set(1.5)
        return before, layer(tokens(21))[0]

    ours, stock = (contextvars.copy_context().run(outputs, cls) for cls in (NPUMoE, MoE))
    torch.testing.assert_close(ours, stock)
    assert not torch.allclose(*ours)


@pytest.mark.parametrize("kind", ["global", "context variable"])
def test_many_experts_take_no_more_checking_than_few(kind):
    read, _ = OUTSIDE[kind]

    def calls(count):
        layer = build(expert=lambda: Scaled(None, lambda _: read()), num_experts=count, **PLAIN)
        layer.explain()
        with package_calls() as counted:
            layer.explain()
        return counted

    assert calls(32) == calls(2)


def like_megatron():
    """As its linear layers do, this asks for the device and the environment, and skips a branch with collectives."""
    on_cuda, connections = get_accelerator().device_name() == "cuda", os.environ.get("EXPERT_CONNECTIONS")
    if hasattr(ARGUMENTS, "__flops__") or (on_cuda and connections):
        return 0.0
    if ARGUMENTS.distributed:
        from torch.distributed import is_initialized

        return VARIABLE.get() + 0 * is_initialized()
    return 1.0


def with_error_message():
    """It holds an array, compares with one namespace in reach, and formats only in a branch that it does not take."""

    def read(state):
        if state.scale != 1.0:
            raise ValueError(f"{state} is wrong")
        return state.scale

    return Scaled(SimpleNamespace(scale=1.0, history=np.zeros(3)), read)


@pytest.mark.parametrize(
    "expert", [Gated, two_layer, lambda: SwiGLU(HIDDEN, 12), lambda: Expert(HIDDEN, 12), with_error_message]
)
def test_usual_experts_and_those_of_bench_are_traced_only_in_the_first_pass(expert):
    layer = build(expert=expert, **PLAIN)
    layer(tokens(9))
    with mock.patch.object(Trace, "run", autospec=True, side_effect=Trace.run) as traces:
        layer(tokens(9))
    assert traces.call_count == 0
    assert "grouped matmul" in layer.explain()


def test_array_counts_as_read_once_the_branch_that_formats_it_is_taken():
    def read(state):
        if state.is_printed:
            return 1.0 + ("7" in f"{state}")
        return 1.0

    def outputs(cls):
        state = SimpleNamespace(is_printed=False, history=np.zeros(3))
        layer = build(cls, expert=lambda: Scaled(state, read), **PLAIN)
        x, own = steer(layer, tokens(4), [2] * 4), experts_of(layer)[2].state
        found = [layer(x)[0]]
        own.is_printed = True
        found.append(layer(x)[0])
        own.history[0] = 7
        return [*found, layer(x)[0]]

    ours, stock = outputs(NPUMoE), outputs(MoE)
    torch.testing.assert_close(ours, stock)
    torch.testing.assert_close(ours[2], 2 * ours[1])


class CountsWhenPrinted(Gated):
    """Only its `__repr__`, which nothing names, touches the counter."""

    def __init__(self, counter):
        super().__init__()
        self.counter = counter

    def __repr__(self):
        self.counter[0] += 1
        return "early" if self.counter[0] < 3 else "late"

    def forward(self, x):
        return self.w2(self.w3(x) * (F.relu if f"{self}" == "early" else F.silu)(self.w1(x)))


@pytest.mark.parametrize("counter", [[0], np.zeros(1)], ids=["list", "array"])
def test_trace_leaves_alone_the_state_that_formatting_changes(counter):
    def outputs(cls):
        layer = build(cls, expert=lambda: CountsWhenPrinted(counter), **PLAIN)
        x = steer(layer, tokens(4), [0] * 4)
        return [layer(x)[0] for _ in range(4)], float(experts_of(layer)[0].counter[0])

    torch.testing.assert_close(outputs(NPUMoE), outputs(MoE))


def test_libraries_in_a_branch_that_is_not_taken_cost_no_trace_until_it_is(monkeypatch):
    layer = build(expert=lambda: Gated(act=lambda x: F.silu(x) * like_megatron()), **PLAIN)
    before = layer(tokens(9))[0]
    with mock.patch.object(Trace, "run", autospec=True, side_effect=Trace.run) as traces:
        for step_number in range(3):
            monkeypatch.setattr(ARGUMENTS, "scale", step_number)  # which the expert does not read
            layer(tokens(9))
    assert traces.call_count == 0
    assert "grouped matmul" in layer.explain()

    monkeypatch.setattr(ARGUMENTS, "distributed", True)
    torch.testing.assert_close(layer(tokens(9))[0], before)
    with variable_set():
        torch.testing.assert_close(layer(tokens(9))[0], 2 * before)


@pytest.mark.parametrize("at_its_prompt", [False, True])
def test_examination_under_a_debugger_misses_nothing_and_leaves_it_attached(at_its_prompt):
    layer, earlier = build(expert=lambda: Scaled(None, lambda _: VARIABLE.get()), **PLAIN), sys.gettrace()

    def debugger(frame, *_):
        if at_its_prompt and frame.f_code is helper.__code__:
            layer.explain()

    sys.settrace(debugger)
    try:
        helper()
        before = layer(tokens(9))[0]
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(earlier)
    with variable_set():
        torch.testing.assert_close(layer(tokens(9))[0], 2 * before)


def test_expert_that_can_reach_a_whole_program_runs_one_by_one():
    """Following all of it could take minutes."""
    program = [[[index] for index in range(200)] for _ in range(200)]
    layer = build(expert=lambda: Scaled(None, lambda _: len(program) / 200))
    assert "can reach more code and state than can be watched" in layer.explain()


def test_experts_that_would_each_need_a_trace_in_every_pass_run_one_by_one():
    layer = build(expert=lambda: Scaled(0, lambda _: VARIABLE.get()), num_experts=8)
    for number, expert in enumerate(experts_of(layer)):
        expert.state = number
    assert "calls code whose state cannot be watched" in layer.explain()


def test_expert_that_counts_in_a_global_runs_one_by_one_and_one_that_fills_a_cache_does_not():
    calls, cache = SimpleNamespace(count=0), SimpleNamespace(scale=None)

    def count(_):
        calls.count += 1
        return 1.0

    def cached(_):
        cache.scale = cache.scale or 1.0
        return cache.scale

    assert "grouped matmul" in build(expert=lambda: Scaled(None, cached)).explain()
    layer = build(expert=lambda: Scaled(None, count), **PLAIN)
    assert "changes its own attributes or other state" in layer.explain()
    calls.count = 0
    busy = [layer(tokens(21))[2].count_nonzero() for _ in range(3)]
    assert calls.count == sum(busy)


def test_expert_that_reads_a_config_of_transformers_follows_it():
    config = pytest.importorskip("transformers").LlamaConfig(scale=1.0)
    layer = build(expert=lambda: Scaled(config, lambda state: state.scale), **PLAIN)
    before = layer(tokens(9))[0]
    assert "grouped matmul" in layer.explain()
    for expert in experts_of(layer):
        expert.state.scale = 2.0
    torch.testing.assert_close(layer(tokens(9))[0], 2 * before)


def test_state_that_is_only_carried_leaves_the_grouped_path():
    config = SimpleNamespace(scale=1.0, table=np.ones(3), generator=random.Random(0), rope=nested(5))
    assert "grouped matmul" in build(expert=lambda: Scaled(config, lambda state: state.scale)).explain()


def test_function_is_itself_in_the_probe():
    class Squares(Gated):
        def forward(self, x):
            hidden = self.act(self.w1(x))
            return self.w2(hidden * hidden if self.act is F.relu else hidden)

    layers = [build(cls, expert=lambda: Squares(act=F.relu), k=2, **PLAIN) for cls in (MoE, NPUMoE)]
    torch.testing.assert_close(*(layer(tokens(9))[0] for layer in layers))


def test_closure_over_a_value_that_keeps_changing_earns_a_warning():
    arguments = SimpleNamespace(step=0)
    layer = build(expert=lambda: Gated(act=lambda x: F.silu(x, arguments.step < 0)), num_experts=1)
    warn_once.cache_clear()

    def train():
        for _ in range(20):
            arguments.step += 1
            layer(tokens(3))

    with pytest.warns(RuntimeWarning, match="keeps changing"):
        train()


class Sealed:
    """Like a `TypeVar` of Python 3.12, it has room for attributes and no `__dict__` to show them."""

    scale = 1.0

    @property
    def __dict__(self):
        raise AttributeError("__dict__")


SEALED = Sealed()


def test_global_without_a_dict_leaves_the_grouped_path():
    assert "grouped matmul" in build(expert=lambda: Scaled(None, lambda _: SEALED.scale)).explain()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("part", ["whole", "one layer"])
def test_scripted_expert_follows_stock(part, device):
    def expert():
        # torch copies a scripted module's weights into tensors that are no leaves, and those cannot change device.
        plain = two_layer().to(device)
        plain[0] = torch.jit.script(plain[0])
        return torch.jit.script(plain) if part == "whole" else plain

    results = []
    for cls in (MoE, NPUMoE):
        layer, x = build(cls, expert=expert, k=2, **PLAIN), tokens(21).requires_grad_()
        output = layer(x)[0]
        results.append([output, *torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert "expert 0 has TorchScript" in layer.explain()
