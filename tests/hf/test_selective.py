"""Converted models under selective checkpointing."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ds_moe_npu import convert
from ds_moe_npu.engine.balancing import balancers
from tests.hf.models import batch, build
from tests.support.layers import rank
from tests.support.selective import selectively


def _gradients(family, lora, section, checkpointed):
    model = convert(build(family, norm_topk_prob=False), {"moe_npu": section})  # their routers normalise in place
    if lora:
        targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
        get_peft_model(model, LoraConfig(r=2, lora_alpha=6, init_lora_weights=False, **targets))
    for router in balancers(model):
        router.expect_steps()
    blocks = [layer.mlp for layer in model.train().model.layers]

    def region(x):
        for block in blocks:
            output = block(x)
            x = x + (output[0] if isinstance(output, tuple) else output).tanh()
        return x.square().sum()

    x = model.get_input_embeddings()(batch(0, rank())["input_ids"]).detach().requires_grad_()
    (selectively(region, x) if checkpointed else region(x)).backward()
    return [x.grad, *(weight.grad for block in blocks for weight in block.parameters() if weight.requires_grad)]


def _compare(*arguments):
    torch.testing.assert_close(_gradients(*arguments, True), _gradients(*arguments, False), rtol=0, atol=0)


@pytest.mark.parametrize("ep_size", [1, 2])
@pytest.mark.parametrize(
    ("family", "lora", "section"),
    [("qwen3_moe", False, {}), ("qwen3_moe", True, {}), ("deepseek_v3", False, {"router": {"balance": "bias"}})],
    ids=["plain", "LoRA", "bias"],
)
def test_gradients_are_the_same(ranks, backend_name, ep_size, family, lora, section):
    ranks(2, _compare, family, lora, {"backend": backend_name, "ep_size": ep_size, **section})
