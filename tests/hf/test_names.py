"""Code that addresses a converted model's experts as transformers names them, against the unconverted model."""

import pickle

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers import AutoConfig, Qwen3MoeForCausalLM
from transformers.initialization import normal_

from ds_moe_npu import convert, hf
from tests.hf.models import build, close, logits, section

SHARED_OUT = r"shared these experts out.*local_weights.*hf\.save_pretrained"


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


@torch.no_grad()
def _write_in_place(model):
    stack = model.get_parameter("model.layers.0.mlp.experts.gate_up_proj")
    stack.copy_(torch.randn(stack.shape, dtype=stack.dtype, device=stack.device))
    stack[5] = 0.5
    stack.data *= 0.5
    _experts(model).down_proj.data = torch.randn(8, 12, 16, device=stack.device)
    nn.init.kaiming_uniform_(_experts(model, 1).down_proj)
    nn.init.xavier_normal_(_experts(model, 1).gate_up_proj)


def _initialise(model):
    model.apply(model._init_weights)


def _change_the_gating(model):
    _experts(model).limit = _experts(model).limit / 4


def _same_effect():
    for change in (_load_whole, _load_one_stack, _load_by_assignment, _write_in_place, _initialise, _change_the_gating):
        plain, ours = _pair("gpt_oss", 2)
        before = logits(plain)
        for model in (plain, ours):
            torch.manual_seed(1)
            change(model)
        assert not torch.allclose(logits(plain), before, atol=1e-2), change.__name__
        close(logits(ours), logits(plain), msg=change.__name__)

    held = _experts(ours).local_weights("down_proj")
    assert list(held) == [4 * dist.get_rank() + local_id for local_id in range(4)]
    assert all(torch.equal(weight, _experts(plain).down_proj[number]) for number, weight in held.items())


def test_loading_writing_and_initialising_reach_each_ranks_experts(ranks):
    ranks(2, _same_effect)


class _UsersModel(Qwen3MoeForCausalLM):
    """transformers initialises a class from outside its package by other rules."""


@pytest.mark.parametrize("kind", [Qwen3MoeForCausalLM, _UsersModel])
def test_experts_converted_on_the_meta_device_are_initialised(kind, device):
    config = build().config
    with torch.device("meta"):
        model = kind(config)
    model = convert(model, section(1)).to_empty(device=device)
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    model.init_weights()
    weights = torch.stack(list(_experts(model).local_weights("gate_up_proj").values()))
    assert weights.std().item() == pytest.approx(config.initializer_range, rel=0.1)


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


def test_a_stack_describes_itself_and_can_be_frozen():
    plain, ours = (_experts(model.bfloat16()) for model in _pair())
    for field in ("shape", "dtype", "device", "ndim", "requires_grad"):
        assert getattr(ours.gate_up_proj, field) == getattr(plain.gate_up_proj, field)
    assert isinstance(ours, type(plain))
    assert ours.intermediate_dim == plain.intermediate_dim
    ours.down_proj.requires_grad_(False)
    assert all(weight.requires_grad == ("gate_up" in name) for name, weight in ours.named_parameters())


@pytest.mark.parametrize(
    "use",
    [
        lambda experts: experts.gate_up_proj[0],
        lambda experts: experts.gate_up_proj.data.norm(),
        lambda experts: experts.down_proj.grad,
        lambda experts: torch.cat([experts.down_proj]),
        lambda experts: torch.ones(8, 1, 16) @ experts.down_proj,
        lambda experts: setattr(experts, "down_proj", nn.Parameter(torch.ones(8, 16, 12))),
    ],
)
def test_reading_or_replacing_a_stack_is_told_what_to_call(use):
    with pytest.raises(RuntimeError, match=SHARED_OUT):
        use(_experts(convert(build(), section(1))))


def test_a_stack_of_another_shape_does_not_load():
    with pytest.raises(RuntimeError, match=r"experts\.down_proj has shape \[4, 16, 12\], but it should be \[8, 16"):
        _pair()[1].load_state_dict(build(num_experts=4).state_dict(), strict=False)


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
    monkeypatch.setattr("ds_moe_npu.huggingface.load.AutoModelForCausalLM", kind)
    with pytest.raises(ValueError, match=r"DiffusionGemmaModel ties 'encoder.*gate_up_proj'.*shared or tied"):
        hf.from_pretrained(tmp_path, section(1))
