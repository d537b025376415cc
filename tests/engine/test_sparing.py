"""The optimizer step's work on the host does not follow the number of experts. `test_training.py` has its values."""

from unittest import mock

import pytest
import torch

from ds_moe_npu.engine.sparing import joined
from tests.support.layers import PLAIN, assert_same, experts_of
from tests.support.training import Model, ds_config, outcome, start, train


def test_only_neighbours_in_one_storage_are_joined():
    flat, other = torch.arange(40.0), torch.arange(4.0)
    tensors = [flat[:6].view(2, 3), flat[6:8], flat[10:14], other, flat[14:20].view(2, 3).t(), flat[20:24], flat[24:]]
    result = joined(tensors)
    assert [tensor.numel() for tensor in result] == [8, 4, 4, 6, 20]
    assert torch.equal(*(torch.cat([tensor.flatten() for tensor in each]) for each in (result, tensors)))


def gradients_in_the_norm(stage, experts):
    engine = start(Model(ep_size=2, num_experts=experts, **PLAIN), ds_config(stage))
    with mock.patch.object(
        engine.optimizer, "get_grad_norm_direct", wraps=engine.optimizer.get_grad_norm_direct
    ) as norm:
        seen = []
        norm.side_effect = lambda gradients, *_, **__: (seen.append(len(gradients)), mock.DEFAULT)[1]
        train(engine, steps=1)
    return sum(seen)


@pytest.mark.parametrize("stage", [1, 2])
def test_the_norm_takes_as_many_tensors_for_many_experts_as_for_few(ranks, stage):
    assert ranks(2, gradients_in_the_norm, stage, 16) == ranks(2, gradients_in_the_norm, stage, 4)


def train_after_moving_a_weight():
    results = []
    for moved in (False, True):
        engine = start(Model(ep_size=2, **PLAIN), ds_config(2))
        losses = train(engine, steps=2)
        if moved:
            weight = experts_of(engine.module.blocks[0].moe)[1].w1.weight
            weight.data = weight.data.clone()
        results.append(outcome(engine, losses + train(engine, steps=2, first=2)))
    assert_same(*results, tolerance=0)


def test_a_weight_that_has_left_the_flat_buffer_goes_on_training(ranks):
    ranks(2, train_after_moving_a_weight)
