"""`generate` on ranks whose sequences end at different steps."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

from ds_moe_npu import convert
from tests.hf.models import batch, build, section
from tests.support import layers

WAYS = {
    "greedy": {},
    "as Seq2SeqTrainer calls it": {"synced_gpus": False},
    "beams": {"num_beams": 2, "early_stopping": True},
    "no cache": {"use_cache": False},
    "static cache": {"cache_implementation": "static"},
    "as older scripts call it": {"synced_gpus": True},
}


def _padded(rank):
    ids = batch(0, rank)["input_ids"][:1, rank:]
    return {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1], device=ids.device) > 0).long()[None]}


def _generating(callers):
    plain = build(output_router_logits=False).eval()
    ours = convert(copy.deepcopy(plain), section(2))
    ours(batch(0, 0)["input_ids"])  # All ranks make the groups.
    if dist.get_rank() >= callers:
        return None
    stop = int(plain.generate(**_padded(0), max_new_tokens=1)[0, -1])  # Rank 0 ends at once.
    prompt = _padded(dist.get_rank())
    adapted = get_peft_model(copy.deepcopy(ours), LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    lengths = {}
    for name, way in WAYS.items():
        if way.get("synced_gpus") and callers < dist.get_world_size():
            continue
        options = {**prompt, "eos_token_id": stop, "max_new_tokens": 4 + dist.get_rank(), **way}
        expected = plain.generate(**{**options, "synced_gpus": False})
        for generate in (ours.generate, adapted.generate, lambda **given: type(ours).generate(ours, **given)):
            assert torch.equal(generate(**options), expected), name
        lengths[name] = expected.shape[1] - prompt["input_ids"].shape[1]
    return lengths


@pytest.mark.parametrize("world", [2, 4], ids=["all ranks", "one of two groups"])
def test_each_rank_gets_the_unconverted_models_tokens_whoever_calls(ranks, world):
    first, second = ranks(world, _generating, 2)[:2]
    assert all(first[name] < second[name] for name in first)


def _beside_a_wider_layer():
    model = build(output_router_logits=False).eval()
    wider = layers.build(expert=lambda: torch.nn.Linear(16, 16), hidden=16, ep_size=4).eval()
    model.model.norm.register_forward_hook(lambda _module, _inputs, output: output + wider(output)[0])
    steps = 1 + dist.get_rank()
    output = convert(model, section(2)).generate(**_padded(0), max_new_tokens=steps, synced_gpus=True)
    return output.shape[1] - 7


def test_synced_gpus_still_keeps_the_whole_job_in_step(ranks):
    assert ranks(4, _beside_a_wider_layer) == [1, 2, 3, 4]
