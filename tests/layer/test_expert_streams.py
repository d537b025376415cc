"""Examining an expert advances no random stream, iterator or counter."""

import itertools
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from deepspeed.moe.layer import MoE

from ds_moe_npu import NPUMoE
from tests.layer.test_expert_state import Scaled
from tests.support.layers import PLAIN, build, tokens

SOURCES = SimpleNamespace(python=random.Random(0), numpy=np.random.default_rng(0))
uniform = np.random.uniform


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
    assert len(drawn) >= 2
    assert [len(set(stream)) for stream in zip(*drawn, strict=True)] == [len(drawn)] * 3
