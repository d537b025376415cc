"""Every MoE model type of transformers, tiny and with its fullest class, against the same model without us."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

from ds_moe_npu import convert, hf, initialize, routing_stats
from tests.hf.models import close, section
from tests.support import accelerator
from tests.support.training import start
from tests.tools.tiny_types import batch, build, fullest_class, model_types, trained_part

pytestmark = pytest.mark.tools

REFUSED = {
    "diffusion_gemma": "experts that are shared or tied cannot be spread over the ranks",
    "ergo": "besides their projections they have post_expert_norm.weight",
    "muse_spark": "besides their projections they have post_expert_norm.weight",
}
# transformers rejects their default configs. They count neither as working nor as refused.
UNUSABLE = {"gemma4_assistant": "hidden_size_per_layer_input must be 0"}
TYPES = model_types()
WORKING = [name for name in TYPES if name not in REFUSED | UNUSABLE]
# AutoModelForCausalLM takes these, and leaves their towers out.
WITH_A_LESSER_CLASS = [name for name in WORKING if CAUSAL.get(name) not in (None, fullest_class(name))]

_RATE = 0.1
_EAGER = {"attn_implementation": "eager"}
_new_group = dist.new_group


@functools.cache
def _group_of(ranks):
    return _new_group(list(ranks))


def _reusing_groups():
    """Each new gloo group has threads that poll, and the ranks would be replaced every few types."""
    return mock.patch.object(dist, "new_group", lambda ranks, **_: _group_of(tuple(ranks)))


def _exactly(found, due):
    assert found.keys() == due.keys(), sorted(found.keys() ^ due.keys())
    wrong = [name for name in due if found[name].dtype != due[name].dtype or not found[name].equal(due[name])]
    assert not wrong, wrong


def _open_plainly(model_class, folder):
    model, report = model_class.from_pretrained(
        folder, experts_implementation="eager", output_loading_info=True, **_EAGER
    )
    assert not any(report.values()), report
    return model.to(accelerator.device())


def _stored(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def _this_ranks_half(plain):
    """The state dict that a converted model should have."""
    state = plain.state_dict()
    for path, module in plain.named_modules():
        if "is_transposed" in vars(module):
            for name, _ in module.named_parameters():
                state[f"{path}.{name}"] = state[f"{path}.{name}"].chunk(2)[dist.get_rank()]
            state[f"{path}.shard"] = torch.tensor([dist.get_rank(), 2])
    assert state.keys() != plain.state_dict().keys(), "the tiny model has no experts"
    return state


def _run(model):
    torch.manual_seed(dist.get_rank())  # for dropout
    return model(**batch(getattr(model, "module", model), dist.get_rank()))


def _step_plainly(model):
    loss = _run(model.train()).loss
    loss.backward()
    weights = list(model.parameters())
    total = torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in weights])
    dist.all_reduce(total)
    for weight, gradient in zip(weights, total.split([each.numel() for each in weights]), strict=True):
        weight.data -= _RATE / 2 * gradient.view_as(weight)
    return loss


def _step(model):
    """With SGD and no clipping, so that the update shows the gradient's size."""
    config = section(2, gradient_clipping=0, zero_allow_untested_optimizer=True)
    del config["optimizer"]
    engine = start(model.train(), config, initialize, optimizer=torch.optim.SGD(model.parameters(), _RATE))
    loss = _run(engine).loss
    engine.backward(loss)
    engine.step()
    return loss


def _save_plainly(model_type, folder):
    plain = build(model_type).to(accelerator.device())
    plain.save_pretrained(folder)  # Rank 0 writes.
    dist.barrier()
    return plain


@_reusing_groups()
def _walk(model_type, folder):
    plain = _save_plainly(model_type, folder / "plain")

    converted = convert(copy.deepcopy(plain), section(2))
    _exactly(converted.state_dict(), _this_ranks_half(plain))
    with torch.no_grad():
        close(_run(trained_part(converted)).logits, _run(trained_part(plain)).logits)
    hf.save_pretrained(converted, folder / "converted")
    _exactly(_stored(folder / "converted"), _stored(folder / "plain"))

    model_class = type(plain) if model_type in WITH_A_LESSER_CLASS else None
    model, report = hf.from_pretrained(
        folder / "plain", section(2), model_class=model_class, output_loading_info=True, **_EAGER
    )
    assert type(model) is type(plain)
    assert not any(report.values()), report
    _exactly(model.to(plain.device).state_dict(), _this_ranks_half(plain))

    close(_step(trained_part(model)), _step_plainly(trained_part(plain)))
    close(model.state_dict(), _this_ranks_half(plain), atol=2e-5)

    hf.save_pretrained(model, folder / "tuned")
    _exactly(_this_ranks_half(_open_plainly(type(plain), folder / "tuned")), model.state_dict())


@pytest.mark.parametrize("model_type", WORKING)
def test_converts_loads_trains_and_saves(ranks, tmp_path, model_type):
    ranks(2, _walk, model_type, tmp_path)


@_reusing_groups()
def _generating(model_type):
    """Rank 0 has no image and finishes first."""
    plain, rank = trained_part(build(model_type)).to(accelerator.device()), dist.get_rank()
    if plain.can_generate():
        for name, table in plain.named_buffers():
            if name.endswith("tid2eid"):  # Until it is loaded, this routing table names expert 0 twice for each token.
                table[:, 1] = 1
        model = convert(copy.deepcopy(plain), {"moe_npu": {"ep_size": 2, "decode": {}}})
        inputs = {name: value for name, value in batch(plain, rank, with_image=rank).items() if name != "labels"}
        # transformers cannot cache a model with only linear attention, as some of these tiny ones are.
        kinds = getattr(plain.config.get_text_config(), "layer_types", None) or ["full_attention"]
        inputs |= {"max_new_tokens": 1 + 2 * rank, "use_cache": set(kinds) != {"linear_attention"}}
        assert torch.equal(model.generate(**inputs), plain.generate(**inputs))


@pytest.mark.parametrize("model_type", WORKING)
def test_generates_on_ranks_that_finish_at_different_steps(ranks, model_type):
    ranks(2, _generating, model_type)


# The first computes its loss outside its language model, and the second classifies tokens.
COMPUTES_PADDING = ["nemotron_h_omni", "openai_privacy_filter"]


def _with_padding(model_type):
    plain, results = trained_part(build(model_type)).to(accelerator.device()), []
    inputs = batch(plain, 0, with_image=False)
    labels, mask = inputs.pop("labels"), (torch.arange(7) < torch.tensor([[7], [3]])).long().to(plain.device)
    # transformers cannot cache a model with only linear attention, nor give DeepSeek-V4's hash routers a loss.
    kinds = getattr(plain.config.get_text_config(), "layer_types", None) or ["full_attention"]
    options = {"max_new_tokens": 2, "use_cache": set(kinds) != {"linear_attention"}, "return_dict_in_generate": True}
    loss = {"labels": labels.masked_fill(mask == 0, -100), "output_router_logits": model_type != "deepseek_v4"}
    for keys in ({}, {"skip_padding": False}):
        model = convert(copy.deepcopy(plain), {"moe_npu": keys}).train()
        torch.manual_seed(0)
        values = {"loss": model(**inputs, **loss, attention_mask=mask).loss}
        values["loss"].backward()
        values |= {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        load = sum(sum(layer.load) for layer in routing_stats(model).values())
        if model.can_generate():
            values["new"] = (
                model.eval().generate(**inputs | options, attention_mask=mask.flip(1), output_logits=True).logits
            )
        results.append((values, load))
    (found, fewer), (expected, load) = results
    close(found, expected, atol=1e-5, rtol=1e-5)
    assert 14 * fewer == load * (14 if model_type in COMPUTES_PADDING else 10)


@pytest.mark.parametrize("model_type", WORKING)
def test_skipping_padding_changes_no_loss_gradient_or_new_token(ranks, model_type):
    ranks(1, _with_padding, model_type)


@_reusing_groups()
def _as_causal_lm(model_type, folder):
    _save_plainly(model_type, folder / "plain")
    with pytest.warns(RuntimeWarning, match=f"Pass model_class={fullest_class(model_type)}"):
        model = hf.from_pretrained(folder / "plain", section(2))
    plain = AutoModelForCausalLM.from_pretrained(folder / "plain")
    _exactly(model.state_dict(), _this_ranks_half(plain))
    plain.save_pretrained(folder / "theirs")
    hf.save_pretrained(model, folder / "ours")
    _exactly(_stored(folder / "ours"), _stored(folder / "theirs"))


@pytest.mark.parametrize("model_type", WITH_A_LESSER_CLASS)
def test_the_language_model_alone_loads_and_saves(ranks, tmp_path, model_type):
    ranks(2, _as_causal_lm, model_type, tmp_path)


def _refusals(model_type, folder):
    plain = _save_plainly(model_type, folder)
    with pytest.raises(ValueError, match=REFUSED[model_type]):
        hf.from_pretrained(folder, section(2))
    with pytest.raises(ValueError, match=REFUSED[model_type]):
        convert(plain, section(2))
    _exactly(plain.state_dict(), _open_plainly(type(plain), folder).state_dict())


@pytest.mark.parametrize("model_type", [name for name in TYPES if name in REFUSED])
def test_is_refused_at_the_start_and_left_unchanged(ranks, tmp_path, model_type):
    ranks(2, _refusals, model_type, tmp_path)


@pytest.mark.parametrize("model_type", [name for name in TYPES if name in UNUSABLE])
def test_transformers_itself_cannot_build(model_type):
    with pytest.raises(Exception, match=UNUSABLE[model_type]):
        CONFIG_MAPPING[model_type]()


def test_at_least_70_types_are_walked():
    assert len(WORKING) >= 70
