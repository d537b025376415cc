"""Code that addresses a converted model's experts as transformers names them, against the unconverted model."""

import pickle

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load, save
from transformers import AutoConfig, Qwen3MoeForCausalLM
from transformers.initialization import normal_

from ds_moe_npu import convert, hf
from tests.hf.models import FAMILIES, build, close, logits, own_shard, section


def _experts(model, layer=0):
    return model.model.layers[layer].mlp.experts


def _pair(family="qwen3_moe", ep_size=1):
    return build(family), convert(build(family), section(ep_size))


def _load_whole(model):
    state = {key: 0.9 * value for key, value in build("gpt_oss").state_dict().items()}
    assert not any(model.load_state_dict(state))


def _load_one_stack(model):
    key = "model.layers.1.mlp.experts.down_proj"
    assert not model.load_state_dict({key: -build("gpt_oss").state_dict()[key]}, strict=False).unexpected_keys


def _load_by_assignment(model):
    model.load_state_dict({key: -value for key, value in build("gpt_oss").state_dict().items()}, assign=True)
    assert all(weight.untyped_storage().nbytes() == weight.nbytes for weight in model.parameters())


def _load_an_export_of_format_1(model):
    state = {key: 0.9 * value for key, value in build("gpt_oss").state_dict().items()}
    for key in [key for key in state if ".experts." in key and hasattr(_experts(model), "held")]:
        layer, _, name = key.rpartition(".")
        experts = enumerate(state.pop(key))
        state |= {f"{layer}.deepspeed_moe.experts.deepspeed_experts.{n}.{name}": weight for n, weight in experts}
    model.load_state_dict(state)


def _initialise(model):
    model.apply(model._init_weights)


def _change_the_gating(model):
    _experts(model).limit = _experts(model).limit / 4


def _same_effect():
    for change in (
        _load_whole,
        _load_one_stack,
        _load_by_assignment,
        _load_an_export_of_format_1,
        _initialise,
        _change_the_gating,
    ):
        plain, ours = _pair("gpt_oss", 2)
        before = logits(plain)
        for model in (plain, ours):
            torch.manual_seed(1)
            change(model)
        assert not torch.allclose(logits(plain), before, atol=1e-2), change.__name__
        close(logits(ours), logits(plain), msg=change.__name__)


def test_loading_and_initialising_reach_each_ranks_experts(ranks):
    ranks(2, _same_effect)


def _own_names():
    for family in FAMILIES:
        plain, ours = (dict(model.named_parameters()) for model in _pair(family, 2))
        assert list(ours) == list(plain)
        close(ours, {name: own_shard(name, weight) for name, weight in plain.items()}, atol=0, rtol=0)
        assert all(weight.untyped_storage().nbytes() == weight.nbytes for weight in ours.values())


def test_a_rank_has_its_shard_of_each_stack_under_the_same_name(ranks):
    ranks(2, _own_names)


def _state_dicts():
    plain, ours = _pair(ep_size=2)
    files = [None, None]
    dist.all_gather_object(files, save(ours.state_dict()))
    own, other = (load(files[index]) for index in (dist.get_rank(), 1 - dist.get_rank()))
    ours.load_state_dict(own)
    with pytest.raises(RuntimeError, match=f"from rank {1 - dist.get_rank()} of ep_size 2.*with experts"):
        ours.load_state_dict(other, strict=False)
    with pytest.raises(RuntimeError, match="without the mark of a rank"):
        ours.load_state_dict({name: other[name] for name in plain.state_dict()}, strict=False)
    close(logits(ours), logits(plain))
    for whole in _pair():
        with pytest.raises(RuntimeError, match="size mismatch"):
            whole.load_state_dict(own, strict=False)


def test_a_shard_is_never_taken_for_anothers_or_for_the_whole(ranks):
    ranks(2, _state_dicts)


class _UsersModel(Qwen3MoeForCausalLM):
    """transformers initialises a class from outside its package by other rules."""


def _from_meta(kind):
    config, device = build().config, build().device
    with torch.device("meta"):
        model = kind(config)
    model = convert(model, section(2)).to_empty(device=device)
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    torch.manual_seed(0)
    model.init_weights()
    assert _experts(model).gate_up_proj.std().item() == pytest.approx(config.initializer_range, rel=0.1)
    return _experts(model).gate_up_proj[:, 0, 0].tolist()


@pytest.mark.parametrize("kind", [Qwen3MoeForCausalLM, _UsersModel])
def test_experts_converted_on_the_meta_device_each_get_values_of_their_own(ranks, kind):
    first, second = ranks(2, _from_meta, kind)
    assert len({*first, *second}) == 8


def test_loaded_experts_are_not_initialised_again(tmp_path, device):
    build().save_pretrained(tmp_path)
    for model in (
        hf.from_pretrained(tmp_path, section(1)),
        convert(Qwen3MoeForCausalLM.from_pretrained(tmp_path), section(1)),
    ):
        _initialise(model)
        close(logits(model.to(device)), logits(build()))


def test_loaded_experts_are_initialised_again_once_their_marks_are_cleared(tmp_path, device):
    build().save_pretrained(tmp_path)
    plain = Qwen3MoeForCausalLM.from_pretrained(tmp_path)
    ours = hf.from_pretrained(tmp_path, section(1)), convert(Qwen3MoeForCausalLM.from_pretrained(tmp_path), section(1))
    for model in (plain, *ours):
        for part in (*model.modules(), *model.parameters()):
            part._is_hf_initialized = False
        torch.manual_seed(1)
        model.init_weights()
    for model in ours:
        close(logits(model.to(device)), logits(plain.to(device)))


def test_a_method_set_on_the_experts_takes_effect():
    plain, ours = _pair("gpt_oss")
    for model in (plain, ours):
        _experts(model)._apply_gate = lambda both: both[..., ::2] * both[..., 1::2]
    assert not torch.allclose(logits(plain), logits(build("gpt_oss")), atol=1e-2)
    close(logits(ours), logits(plain))


def test_a_model_may_initialise_its_experts_from_the_module_around_them(tmp_path, monkeypatch, device):
    """As Qwen3-Omni does, also while it is being loaded."""
    stock = transformers.Qwen3MoePreTrainedModel._init_weights

    def init_weights(self, module):
        stock(self, module)
        if type(module).__name__ == "Qwen3MoeSparseMoeBlock":
            normal_(module.experts.gate_up_proj, std=0.3)

    monkeypatch.setattr(transformers.Qwen3MoePreTrainedModel, "_init_weights", init_weights)
    build().save_pretrained(tmp_path)
    close(logits(hf.from_pretrained(tmp_path, section(1)).to(device)), logits(build()))


def test_the_experts_stay_the_same_module_with_their_hooks():
    model, calls = build(), []
    experts = _experts(model)
    experts.register_forward_hook(lambda *_: calls.append(1))
    close(logits(convert(model, section(1))), logits(build()))
    assert _experts(model) is experts
    assert calls == [1]


def test_a_block_survives_pickling():
    plain, ours = _pair()
    ours.model.layers[0].mlp.experts = pickle.loads(pickle.dumps(_experts(ours)))
    assert isinstance(_experts(ours), type(_experts(plain)))
    close(logits(ours), logits(plain))


def _share_the_block(model):
    model.layers[1].mlp = model.layers[0].mlp


def _share_the_experts(model):
    model.layers[1].mlp.experts = model.layers[0].mlp.experts


def _tie_a_stack(model):
    model.layers[1].mlp.experts.down_proj = model.layers[0].mlp.experts.down_proj


@pytest.mark.parametrize("tie", [_share_the_block, _share_the_experts, _tie_a_stack])
def test_tied_experts_are_refused_or_stay_tied(tie, tmp_path, monkeypatch):
    model = build()
    model.save_pretrained(tmp_path)
    tie(model.model)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts.*layers\.1\.mlp\.experts.*shared or tied"):
        convert(model, section(1))
    convert(model, section(1, stage=3))
    assert _experts(model, 0).down_proj is _experts(model, 1).down_proj

    stock = transformers.Qwen3MoeModel.post_init
    monkeypatch.setattr(transformers.Qwen3MoeModel, "post_init", lambda self: (tie(self), stock(self)))
    with pytest.raises((ValueError, RuntimeError), match=r"shared or tied|or tied to another"):
        hf.from_pretrained(tmp_path, section(1))


def test_experts_shared_after_the_conversion_are_not_saved(tmp_path):
    model = convert(build(), section(1))
    _share_the_block(model.model)
    with pytest.raises(ValueError, match="shared or tied"):
        hf.save_pretrained(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_diffusion_gemma_is_refused_for_its_tied_experts(tmp_path, monkeypatch):
    text = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "head_dim": 8}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "global_head_dim": 8}
    text |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12}
    vision = {"model_type": "gemma4_vision", "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
    kind = transformers.DiffusionGemmaForBlockDiffusion
    model = kind(AutoConfig.for_model("diffusion_gemma", text_config=text, vision_config=vision))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"encoder.*decoder.*shared or tied"):
        convert(model, section(1))
    monkeypatch.setattr("ds_moe_npu.hf.load.AutoModelForCausalLM", kind)
    with pytest.raises(ValueError, match=r"DiffusionGemmaModel ties 'encoder.*gate_up_proj'.*shared or tied"):
        hf.from_pretrained(tmp_path, section(1))
