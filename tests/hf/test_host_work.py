"""The host runs no Python of ours for each expert, in either kind of model."""

import sys
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._pytree import tree_leaves

from ds_moe_npu import convert
from tests.hf import models
from tests.support import accelerator, layers


def _block(kind, experts, ep_size):
    if kind == "NPUMoE":
        return layers.build(num_experts=experts, ep_size=ep_size, k=2, **layers.PLAIN)
    model = convert(models.build(num_experts=experts, hidden_size=layers.HIDDEN), {"moe_npu": {"ep_size": ep_size}})
    if kind == "LoRA":
        get_peft_model(model, LoraConfig(r=2, target_modules=[], target_parameters=["gate_up_proj", "down_proj"]))
    return model.model.layers[0].mlp.train()


def _calls(kind, experts, ep_size):
    block, calls = _block(kind, experts, ep_size), Counter()

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("ds_moe_npu"):
            calls[frame.f_globals["__name__"], frame.f_code.co_name] += 1

    for profile in (None, note):  # the first pass examines the experts
        x = layers.tokens(1, 64).requires_grad_()
        sys.setprofile(profile)
        try:
            tree_leaves(block(x))[0].sum().backward()
            with torch.no_grad():
                block(x)
        finally:
            sys.setprofile(None)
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
