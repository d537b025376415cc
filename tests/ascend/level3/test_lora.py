"""A converted transformers model with LoRA on its experts, against PEFT on the unconverted model on the CPU."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._pytree import tree_leaves

from ds_moe_npu import convert
from tests.ascend.level3.device import computing, watching
from tests.hf.models import batch, build, own_shard
from tests.support import accelerator
from tests.support.layers import assert_same, rank

# The family, the dtype, the layers, and the most launches of one MoE block on one rank and on two. In bf16, a second
# layer's router would turn rounding into other routes.
CASES = {
    "qwen3": ("qwen3_moe", torch.float32, 2, (76, 147)),
    "qwen3 in bf16": ("qwen3_moe", torch.bfloat16, 1, (78, 145)),
    "gpt-oss": ("gpt_oss", torch.float32, 2, (116, 225)),
}


def _with_lora(family, dtype, layers):
    model = build(family, num_hidden_layers=layers, output_router_logits=False).cpu()
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **targets))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("experts" not in name or "lora" in name)
    return model.to(dtype)


def _gradients(model):
    return {name: p.grad.cpu().float() for name, p in model.named_parameters() if p.requires_grad}


@computing
def _step(name, ep_size):
    *arguments, _ = CASES[name]
    model = convert(_with_lora(*arguments).to(accelerator.device()), {"moe_npu": {"ep_size": ep_size}})
    output = model(**batch(0, rank()))
    with watching() as whole:
        output.loss.backward()
    assert (whole.waits, whole.legacy) == ([], [])
    logits, gradients = output.logits.detach().cpu().float(), _gradients(model)

    # transformers waits as it builds the attention mask, so forward is watched on one block.
    block = model.get_submodule("model.model.layers.0.mlp")
    x, grad = torch.randn(2, 3, 9, model.config.hidden_size).to(accelerator.device(), model.dtype)
    model.zero_grad()
    with watching() as forward:
        output = tree_leaves(block(x.requires_grad_()))[0]
    with watching() as backward:
        output.backward(grad)
    return logits, gradients, forward, backward


@pytest.mark.parametrize("ep_size", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_step_is_right_and_waits_only_for_the_other_ranks_counts(ranks, name, ep_size):
    family, dtype, layers, most_launches = CASES[name]
    results = [_step(name, 1)] if ep_size == 1 else ranks(2, _step, name, 2)
    plain, tolerance = computing(_with_lora)(family, dtype, layers), max(4 * torch.finfo(dtype).eps, 1e-5)
    for number, (logits, _, forward, backward) in enumerate(results):
        output = plain(**{key: value.cpu() for key, value in batch(0, number).items()})
        output.loss.backward()
        assert_same({"logits": logits}, {"logits": output.logits.detach().float()}, tolerance)
        assert (forward.waits, backward.waits) == (["_to_copy"] * (ep_size > 1), [])
        assert forward.legacy + backward.legacy == []
        assert len(forward.launches + backward.launches) <= most_launches[ep_size - 1]
    expected = _gradients(plain)
    dense = {key: expected.pop(key) for key in list(expected) if ep_size == 1 or ".experts." not in key}
    assert_same({key: sum(result[1][key] for result in results) for key in dense}, dense, tolerance)
    for number, (_, gradients, *_) in enumerate(results if expected else ()):
        shards = {key: own_shard(key, whole, number) for key, whole in expected.items()}
        assert_same({key: gradients[key] for key in shards}, shards, tolerance)
