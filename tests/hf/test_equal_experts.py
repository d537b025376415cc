"""Ranks that fill their shards from one seed draw the same experts. The engine notices that as it starts."""

import pytest
import torch
from torch import nn

from ds_moe_npu import convert, initialize
from tests.hf.models import build, restoring_linear, section
from tests.support.layers import rank
from tests.support.training import start


def _stack(model):
    return model.model.layers[1].mlp.experts.down_proj


def _filled(fill, config, seed=0, **sizes):
    model = convert(build(**sizes), config)
    torch.manual_seed(seed)
    fill(_stack(model).data)
    return model


def _upcycle(stack):
    stack.copy_(torch.randn_like(stack[0]))


@restoring_linear()
def _starting(stage):
    config = section(2, stage, bf16={"enabled": True})
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts.*same down_proj.*own seed"):
        start(_filled(nn.init.normal_, config), config, initialize)
    start(_filled(nn.init.normal_, config, seed=rank()), config, initialize)
    for fill in (_upcycle, nn.init.zeros_, nn.init.ones_):
        start(_filled(fill, config), config, initialize)

    grown = build()  # from 4 experts to 8, by repeating them
    _stack(grown).data[4:] = _stack(grown).data[:4]
    start(grown, config, initialize)


@pytest.mark.parametrize("stage", [2, 3])
def test_shards_from_one_seed_are_refused_but_experts_that_are_meant_to_be_equal_are_not(ranks, stage):
    ranks(2, _starting, stage)


def _starting_with_one_expert_each():
    with pytest.warns(RuntimeWarning, match="same down_proj.*upcycled"):
        start(_filled(nn.init.normal_, section(2), num_experts=2), section(2), initialize)


def test_with_one_expert_on_each_rank_it_may_be_upcycling_and_earns_a_warning(ranks):
    ranks(2, _starting_with_one_expert_each)
