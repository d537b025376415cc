"""`generate` on ranks whose sequences end at different steps."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

from ds_moe_npu import convert, decoding, explain, recording_routes
from tests.hf.models import batch, build, section
from tests.support import layers

WAYS = {
    "greedy": {},
    "as Seq2SeqTrainer calls it": {"synced_gpus": False},
    "beams": {"num_beams": 2, "early_stopping": True},
    "no cache": {"use_cache": False},
    "static cache": {"cache_implementation": "static"},
    "chunked prefill": {"prefill_chunk_size": 3},
    "as older scripts call it": {"synced_gpus": True},
}


def _padded(rank):
    ids = batch(0, rank)["input_ids"][:1, rank:]
    return {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1], device=ids.device) > 0).long()[None]}


def _converted(plain, decode):
    return convert(copy.deepcopy(plain), {"moe_npu": {"ep_size": 2, "decode": decode}})


def _generating(callers, decode):
    plain = build(output_router_logits=False).eval()
    ours = _converted(plain, decode)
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


@pytest.mark.parametrize("decode", [None, {"max_tokens_per_rank": 7}], ids=["ordinary", "decode"])
@pytest.mark.parametrize("world", [2, 4], ids=["all ranks", "one of two groups"])
def test_each_rank_gets_the_unconverted_models_tokens_whoever_calls(ranks, world, decode):
    first, second = ranks(world, _generating, 2, decode)[:2]
    assert all(first[name] < second[name] for name in first)


def _schedules():
    """Whether each pass has used the buffer."""
    model, used = _converted(build(output_router_logits=False), {}).train(), []
    model.register_forward_hook(lambda *_: used.append(explain(model).count("schedule: decode buffer") == 2))
    prompt = _padded(dist.get_rank())
    model.generate(**prompt, max_new_tokens=2 + 2 * dist.get_rank())
    assert all(module.training for module in model.modules())
    with pytest.raises(ZeroDivisionError):
        model.generate(**prompt, max_new_tokens=3, logits_processor=[lambda *_: 1 / 0])
    with torch.no_grad():
        model.eval()(**prompt)
    with decoding(model, 7):  # as a program may that was written before `generate` did it
        model.generate(**prompt, max_new_tokens=2)
    return used


def test_the_passes_after_the_prefill_use_the_buffer_and_no_others_do(ranks):
    assert ranks(2, _schedules) == [[False, True, True, True, False, False, True, True]] * 2


def _recording(decode):
    plain = build(output_router_logits=False).eval()
    model = get_peft_model(_converted(plain, decode), LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    ids = batch(0, dist.get_rank())["input_ids"][dist.get_rank() :, dist.get_rank() :]
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    options = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 2 + 3 * dist.get_rank(), "do_sample": True}
    for way in ({}, {"use_cache": False}, {"num_return_sequences": 2}, {"return_dict_in_generate": True}):
        with recording_routes(model) as generated:
            output = model.generate(**options, **way)
        read = getattr(output, "sequences", output)[:, :-1]
        real = torch.ones_like(read)
        real[: way.get("num_return_sequences", 1), :2] = 0
        with recording_routes(plain) as expected:
            plain(read, attention_mask=real, position_ids=(real.cumsum(1) - 1).clamp(min=0))
        assert generated.ids.shape == (read.numel(), 2, 2)
        assert generated.ids[real.flatten() > 0].equal(expected.ids[real.flatten() > 0]), way


@pytest.mark.parametrize("decode", [None, {}], ids=["ordinary", "decode"])
def test_recording_gives_the_routes_of_the_sequences_row_by_row(ranks, decode):
    ranks(2, _recording, decode)


@pytest.mark.parametrize(
    "way", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, {"guidance_scale": 2.0}, {"prefill_chunk_size": 1}]
)
def test_recording_refuses_what_it_cannot_follow(way):
    model = build(output_router_logits=False).eval()
    before = set(vars(model))
    with pytest.raises(ValueError, match="cannot follow"), recording_routes(model):
        model.generate(**_padded(0), max_new_tokens=3, **way)
    with pytest.raises(RuntimeError, match="missed this call"), recording_routes(model):
        type(model).generate(model, **_padded(0), max_new_tokens=3)
    assert set(vars(model)) == before


def _beside_a_wider_layer():
    model = build(output_router_logits=False).eval()
    wider = layers.build(expert=lambda: torch.nn.Linear(16, 16), hidden=16, ep_size=4).eval()
    model.model.norm.register_forward_hook(lambda _module, _inputs, output: output + wider(output)[0])
    steps = 1 + dist.get_rank()
    output = convert(model, section(2)).generate(**_padded(0), max_new_tokens=steps, synced_gpus=True)
    return output.shape[1] - 7


def test_synced_gpus_still_keeps_the_whole_job_in_step(ranks):
    assert ranks(4, _beside_a_wider_layer) == [1, 2, 3, 4]
