"""The host runs no Python of ours for each expert, in either kind of model."""

from collections import Counter
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._pytree import tree_leaves

from ds_moe_npu import convert
from ds_moe_npu.kernels.portable import TorchBackend
from tests.hf import models
from tests.support import accelerator, layers
from tests.support.calls import package_calls, package_frames


def _block(kind, experts, ep_size, **section):
    if kind == "NPUMoE":
        return layers.build(num_experts=experts, ep_size=ep_size, k=2, section=section, **layers.PLAIN)
    model = convert(
        models.build(num_experts=experts, hidden_size=layers.HIDDEN), {"moe_npu": {"ep_size": ep_size, **section}}
    )
    if kind == "LoRA":
        get_peft_model(model, LoraConfig(r=2, target_modules=[], target_parameters=["gate_up_proj", "down_proj"]))
    return model.model.layers[0].mlp.train()


def _calls(kind, experts, ep_size):
    block = _block(kind, experts, ep_size)
    for _ in range(3):  # the first passes examine the experts and fill caches
        x = layers.tokens(1, 64).requires_grad_()
        with package_calls() as calls:
            tree_leaves(block(x))[0].sum().backward()
            with torch.no_grad():
                block(x)
    return calls


def _compare(kind, ep_size):
    few, many = _calls(kind, 4, ep_size), _calls(kind, 32, ep_size)
    assert few.total() > 100
    assert many - few == Counter()


@pytest.mark.skipif(accelerator.device().type != "cpu", reason="elsewhere, backward runs in another thread")
@pytest.mark.parametrize("ep_size", [1, 2])
@pytest.mark.parametrize("kind", ["NPUMoE", "converted", "LoRA"])
def test_many_experts_take_no_more_calls_than_few(ranks, kind, ep_size):
    ranks(2, _compare, kind, ep_size)


def _depths(kind, ep_size):
    block, depths, real = _block(kind, 4, ep_size, backend="torch"), [], TorchBackend.grouped_matmul

    def noting(*args, **kwargs):
        depths.append(package_frames())
        return real(*args, **kwargs)

    with mock.patch.object(TorchBackend, "grouped_matmul", noting):
        block(layers.tokens(1, 8).requires_grad_())
    return max(depths)


@pytest.mark.parametrize("ep_size", [1, 2])
@pytest.mark.parametrize("kind", ["NPUMoE", "converted"])
def test_a_kernel_is_at_most_eight_frames_from_forward(ranks, kind, ep_size):
    assert max(ranks(2, _depths, kind, ep_size)) <= 8
