"""An expert's state is watched, or else the expert runs one by one. Examining it disturbs no random stream."""

import collections
import dataclasses
import functools
import itertools
import random
import threading
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest
import torch
from deepspeed.moe.layer import MoE
from torch.nn import functional as F

from ds_moe_npu import NPUMoE
from ds_moe_npu.log import warn_once
from tests.support.layers import PLAIN, Gated, build, experts_of, tokens, two_layer

SOURCES = SimpleNamespace(python=random.Random(0), numpy=np.random.default_rng(0))
uniform = np.random.uniform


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
    "partial": (lambda: functools.partial(dict, a=1.0), lambda f: f()["a"], lambda f: f.keywords.update(a=2.0)),
}
UNWATCHED = {
    "array": by_item(lambda: np.ones(1)),
    "bytearray": by_item(lambda: bytearray([1])),
    "deeply nested": by_item(lambda: nested(4), innermost),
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


def test_state_that_is_only_carried_leaves_the_grouped_path():
    config = SimpleNamespace(scale=1.0, table=np.ones(3), generator=random.Random(0), rope=nested(5))
    assert "grouped matmul" in build(expert=lambda: Scaled(config, lambda state: state.scale)).explain()


def counter():
    calls = []
    return lambda: calls.append(0) or len(calls)


STREAMS = {
    "own generator": (lambda: random.Random(0), lambda state: float(state.uniform(0, 1) > 0.3)),
    "own numpy generator": (lambda: np.random.default_rng(0), lambda state: float(state.uniform() < 0.7)),
    "iterator": (itertools.count, lambda state: 1.0 + (next(state) > 2)),
    "counter in a closure": (counter, lambda state: 1.0 + (state() > 10)),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_expert_that_advances_its_state_follows_stock(kind):
    make, read = STREAMS[kind]
    outputs = []
    for cls in (MoE, NPUMoE):
        layer = build(cls, expert=lambda: Scaled(make(), read), k=2, **PLAIN)
        outputs.append([layer(tokens(40))[0] for _ in range(6)])
    torch.testing.assert_close(*outputs)


def test_function_is_itself_in_the_probe():
    class Squares(Gated):
        def forward(self, x):
            hidden = self.act(self.w1(x))
            return self.w2(hidden * hidden if self.act is F.relu else hidden)

    layers = [build(cls, expert=lambda: Squares(act=F.relu), k=2, **PLAIN) for cls in (MoE, NPUMoE)]
    torch.testing.assert_close(*(layer(tokens(9))[0] for layer in layers))


def test_closure_over_an_object_that_keeps_changing_earns_a_warning():
    arguments = SimpleNamespace(step=0, inplace=False)
    layer = build(expert=lambda: Gated(act=lambda x: F.silu(x, arguments.inplace)), num_experts=1)
    warn_once.cache_clear()

    def train():
        for _ in range(20):
            arguments.step += 1
            layer(tokens(3))

    with pytest.warns(RuntimeWarning, match="keeps changing"):
        train()


def streams():
    numpy_state = np.random.get_state()
    held = SOURCES.python.getstate(), SOURCES.numpy.bit_generator.state
    return random.getstate(), numpy_state[1].tolist(), numpy_state[2:], torch.get_rng_state().tolist(), held


DRAWS = {
    "python": lambda: random.gauss(0, 1),
    "numpy": lambda: np.random.rand(),
    "imported by name": lambda: uniform(),
    "global python generator": lambda: SOURCES.python.getrandbits(8),
    "global numpy generator": lambda: SOURCES.numpy.normal(),
    "module in a closure": (lambda module: lambda: module.rand())(np.random),
    "torch": lambda: torch.rand(()),
    "seeding torch": lambda: torch.manual_seed(5),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_expert_is_stopped_before_it_draws(draw):
    layer = build(expert=lambda: Scaled(DRAWS[draw], lambda state: float(state() is not None)))
    before = streams()
    assert "one by one" in layer.explain()
    assert streams() == before


class Sealed:
    """Like a `TypeVar` of Python 3.12, it has room for attributes and no `__dict__` to show them."""

    scale = 1.0

    @property
    def __dict__(self):
        raise AttributeError("__dict__")


SEALED = Sealed()


def test_global_without_a_dict_leaves_the_grouped_path():
    assert "grouped matmul" in build(expert=lambda: Scaled(None, lambda _: SEALED.scale)).explain()


def test_another_thread_keeps_its_random_numbers_and_does_not_mislead_the_probe():
    asked, answered, drawn = threading.Semaphore(0), threading.Semaphore(0), []

    def prefetch():
        while asked.acquire() and SOURCES.turn:
            drawn.append((random.random(), np.random.rand(), torch.rand(()).item()))
            answered.release()

    def give_way(_):
        SOURCES.turn[0].release()
        return float(SOURCES.turn[1].acquire(timeout=60))

    layer, SOURCES.turn = build(expert=lambda: Scaled(None, give_way)), (asked, answered)
    thread = threading.Thread(target=prefetch, daemon=True)
    thread.start()
    try:
        assert "grouped matmul" in layer.explain()
    finally:
        SOURCES.turn = None
        asked.release()
        thread.join()
    assert len(drawn) >= 8
    assert [len(set(stream)) for stream in zip(*drawn, strict=True)] == [len(drawn)] * 3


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
