"""`generate` on ranks whose sequences end at different steps."""

import contextlib
import copy
import functools
import itertools
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import GatheredParameters
from peft import LoraConfig, get_peft_model
from transformers import BertConfig, BertLMHeadModel, ContinuousBatchingConfig, EncoderDecoderModel, GenerationMixin

from ds_moe_npu import convert, decoding, explain, recording_routes
from tests.hf.models import batch, build, restoring_linear, section
from tests.hf.test_lora import with_lora
from tests.support import accelerator, layers
from tests.zero3.jobs import engine_of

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


@pytest.mark.parametrize(
    ("world", "decode"), [(2, None), (4, {"max_tokens_per_rank": 7})], ids=["all ranks", "one of two groups, decode"]
)
def test_each_rank_gets_the_unconverted_models_tokens_whoever_calls(ranks, world, decode):
    first, second = ranks(world, _generating, 2, decode)[:2]
    assert all(first[name] < second[name] for name in first)


def _own_loop(model, input_ids, generation_config, **_):
    while input_ids.shape[1] < generation_config.max_length:
        input_ids = torch.cat([input_ids, model(input_ids).logits[:, -1:].argmax(-1)], dim=1)
    return input_ids


def _uneven_ways(other):
    """Ways in which a step is not one pass of one model, or in which the ranks differ. `other` is a second model."""
    rank = dist.get_rank()

    def contrast(ids, scores):
        return scores - other(input_ids=ids).logits[:, -1]

    return {
        "guidance": {"guidance_scale": 2.0},
        "guidance on one rank": {"guidance_scale": 2.0} if rank == 0 else {},
        "assistant": {"assistant_model": other},
        "assistant, synced": {"assistant_model": other, "synced_gpus": True},
        "early exit": {"assistant_early_exit": 1},
        "early exit beside beams": {"assistant_early_exit": 1} if rank % 2 else {"num_beams": 2},
        "prompt lookup": {"prompt_lookup_num_tokens": 2},
        "chunks on one rank": {"prefill_chunk_size": 2} if rank == 1 else {},
        "out of time on one rank": {"max_time": 0.0} if rank == 1 else {},
        "stopped on one rank": {"stopping_criteria": [lambda ids, _, **__: ids[:, 0] * 0 + rank == 1]},
        "custom loop": {"custom_generate": _own_loop},
        "a model in a logits processor": {"logits_processor": [contrast]},
    }


@contextlib.contextmanager
def _unwrapped(engines):
    """What TRL's `unwrap_model_for_generation` does under ZeRO-3."""
    with GatheredParameters([weight for engine in engines for weight in engine.parameters()]):
        for offload in (engine.optimizer.parameter_offload for engine in engines):
            for hook in (*offload.forward_hooks, *offload.backward_hooks):
                hook.remove()
        yield


@restoring_linear()
def _uneven_steps(stage, ep_size, decode, unwrap=False):
    plain, other = (build(output_router_logits=False, num_hidden_layers=depth).eval() for depth in (3, 2))
    plain = with_lora(plain, init_lora_weights=False, task_type="CAUSAL_LM") if stage == 2 else plain
    other.generation_config.update(num_assistant_tokens=2 + dist.get_rank(), assistant_confidence_threshold=0.0)
    engines = [engine_of(copy.deepcopy(model), ep_size, stage=stage) for model in (plain, other)]
    ours, our_other = (convert(engine.module.eval(), {"moe_npu": {"decode": decode}}) for engine in engines)
    options = {**_padded(dist.get_rank()), "max_new_tokens": 2 + 3 * (dist.get_rank() % 3), "eos_token_id": 49}
    with _unwrapped(engines) if unwrap else contextlib.nullcontext():
        for (name, way), our_way in zip(_uneven_ways(other).items(), _uneven_ways(our_other).values(), strict=True):
            expected = plain.generate(**options, **{**way, "synced_gpus": False})
            assert torch.equal(ours.generate(**options, **our_way), expected), name


@pytest.mark.parametrize(
    ("world", "stage", "ep_size", "decode", "unwrap"),
    [
        (2, 0, 2, None, False),
        pytest.param(4, 2, 2, {}, False, marks=pytest.mark.slow),
        pytest.param(4, 3, 2, None, False, marks=pytest.mark.slow),
        (2, 3, 2, {}, True),
        pytest.param(2, 3, 1, None, False, marks=pytest.mark.slow),
    ],
)
def test_a_step_may_take_any_passes_of_any_models(ranks, world, stage, ep_size, decode, unwrap):
    ranks(world, _uneven_steps, stage, ep_size, decode, unwrap)


def _an_adapter_for_each_sequence():
    plain = build(output_router_logits=False).eval()
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    plain = get_peft_model(plain, lora).eval()
    ids, names = batch(0, dist.get_rank())["input_ids"][:2], ["default", "__base__"]
    options = {"input_ids": ids, "adapter_names": names, "max_new_tokens": 2 + dist.get_rank()}
    assert torch.equal(_converted(plain, {}).generate(**options), plain.generate(**options))


def test_each_sequence_may_have_its_own_adapter(ranks):
    ranks(2, _an_adapter_for_each_sequence)


def _only_the_assistant_converted():
    plain, other = (build(output_router_logits=False, num_hidden_layers=depth).eval() for depth in (3, 2))
    options = {**_padded(dist.get_rank()), "max_new_tokens": 2 + 4 * dist.get_rank()}
    assert torch.equal(plain.generate(**options, assistant_model=_converted(other, None)), plain.generate(**options))


def test_an_unconverted_model_may_have_a_converted_assistant(ranks):
    ranks(2, _only_the_assistant_converted)


def _encoder_decoder():
    """No encoder-decoder type of transformers has the experts interface, but any model may be an encoder."""
    encoder, rank = build(output_router_logits=False).model, dist.get_rank()
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    decoder = BertLMHeadModel(BertConfig(**sizes, initializer_range=0.5, is_decoder=True, add_cross_attention=True))
    plain = EncoderDecoderModel(encoder=encoder, decoder=decoder).to(accelerator.device()).eval()
    options = {**_padded(rank), "max_new_tokens": 2 + 3 * rank, "decoder_start_token_id": 1}
    for decode, way in itertools.product((None, {}), ({}, {"num_beams": 1 + rank})):
        assert torch.equal(_converted(plain, decode).generate(**options, **way), plain.generate(**options, **way))


def test_an_encoder_decoder_model_may_finish_at_different_steps(ranks):
    ranks(2, _encoder_decoder)


def _without_agreeing():
    models = build(output_router_logits=False), convert(build(output_router_logits=False), section(1))
    sharded = _converted(build(), None).train()
    with mock.patch("ds_moe_npu.hf.lockstep.Lockstep", side_effect=AssertionError):
        for model in models:
            model.generate(**_padded(0), max_new_tokens=2)
            assert "_call_impl" not in vars(model)
        sharded(**batch(0, dist.get_rank())).loss.backward()


def test_training_and_models_without_sharded_experts_send_no_message_to_choose_a_pass(ranks):
    ranks(2, _without_agreeing)


def _continuous_batching():
    plain, rank = build(output_router_logits=False).eval(), dist.get_rank()
    plain.generation_config.update(max_new_tokens=2 + 3 * rank, eos_token_id=-1)
    settings = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
    prompts = batch(0, rank)["input_ids"][rank:].tolist()
    ours, expected = (
        model.generate_batch(prompts, model.generation_config, settings) for model in (_converted(plain, None), plain)
    )
    assert all(len(each.generated_tokens) == 2 + 3 * rank for each in ours.values())
    assert [each.generated_tokens for each in ours.values()] == [each.generated_tokens for each in expected.values()]


@pytest.mark.skipif(accelerator.device().type != "cpu", reason="elsewhere, it may record the model in a graph")
def test_continuous_batching_may_finish_at_different_steps(ranks):
    ranks(2, _continuous_batching)


def _with_a_tools_generate():
    plain = build(output_router_logits=False).eval()
    model = copy.deepcopy(plain)
    model.generate = MethodType(GenerationMixin.generate.__wrapped__, model)  # bound before our import
    options = {**_padded(dist.get_rank()), "max_new_tokens": 2 + 2 * dist.get_rank()}
    assert torch.equal(convert(model, section(2)).generate(**options), plain.generate(**options))


def test_a_tool_may_have_replaced_generate(ranks):
    ranks(2, _with_a_tools_generate)


def _errors_on_one_rank(decode):
    plain = build(output_router_logits=False).eval()
    model, rank = _converted(plain, decode), dist.get_rank()
    generate = functools.partial(model.generate, **_padded(rank), max_new_tokens=4)
    expected = plain.generate(**_padded(rank), max_new_tokens=4)

    def fail_at(call):
        calls = []

        def fail(*arguments):
            calls.append(None)
            if rank == 0 and len(calls) == call:
                raise ZeroDivisionError
            return arguments[-1] if isinstance(arguments[0], torch.Tensor) else None

        return fail

    def raises(own=ZeroDivisionError):
        return pytest.raises(own) if rank == 0 else pytest.raises(RuntimeError, match="rank 0")

    with raises(ValueError):
        generate(**({"no_such_option": 1} if rank == 0 else {}))
    for call in (1, 4):
        with raises():
            generate(logits_processor=[fail_at(call)])
        for module in (model.model.embed_tokens, model.model.layers[1], model.lm_head):
            with module.register_forward_pre_hook(fail_at(call)), raises():
                generate()
            assert torch.equal(generate(), expected)

    other = _converted(plain, decode)
    for way in ({"assistant_model": other}, {"logits_processor": [lambda ids, _: other(ids).logits[:, -1]]}):
        with pytest.raises(ValueError, match="Pass assistant_model"):
            generate(**(way if rank == 0 else {}))
    assert torch.equal(generate(), expected)


@pytest.mark.parametrize("decode", [None, {}], ids=["ordinary", "decode"])
def test_an_error_on_one_rank_is_raised_on_all_and_the_next_call_works(ranks, decode):
    ranks(2, _errors_on_one_rank, decode)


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


def _recording_beside_drafts():
    plain = build(output_router_logits=False).eval()
    model, ids = _converted(plain, None), batch(0, 0)["input_ids"][:1]
    if dist.get_rank() == 1:
        model.generate(ids, max_new_tokens=4, assistant_early_exit=1)
        return
    with recording_routes(model) as generated:
        output = model.generate(ids, max_new_tokens=4)
    with recording_routes(plain) as expected:
        plain(output[:, :-1])
    assert generated.ids.equal(expected.ids)


def test_recording_leaves_out_the_passes_that_serve_other_ranks(ranks):
    ranks(2, _recording_beside_drafts)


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
