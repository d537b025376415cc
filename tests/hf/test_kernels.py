"""`experts_implementation="ds_moe_npu"`, and what `convert` refuses. One process, no engine."""

import inspect
from types import MethodType

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.integrations.moe import use_experts_implementation

from ds_moe_npu import convert, hf
from ds_moe_npu.experts.recognise import as_clamped_swiglu
from ds_moe_npu.hf.block import blocks
from ds_moe_npu.kernels.mlp import ClampedSwiGLU
from tests.hf.models import FAMILIES, batch, build, close, logits, reopen, section


def test_the_public_names():
    assert hf.__all__ == ["MoECallback", "enable", "from_pretrained", "named_weights", "save_pretrained"]


@pytest.mark.parametrize("family", FAMILIES)
def test_our_kernels_give_the_loss_and_gradients_of_the_plain_loop(family, tmp_path, device):
    plain = build(family)
    plain.save_pretrained(tmp_path)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="ds_moe_npu").to(device)
    results = []
    for model in (plain, ours):
        loss = model.train()(**batch(0, 0)).loss
        loss.backward()
        results.append({"loss": loss, **{name: parameter.grad for name, parameter in model.named_parameters()}})
    close(*results)


def test_gpt_oss_gating_is_recognised_for_as_long_as_it_is_its_own():
    experts = build("gpt_oss").model.layers[0].mlp.experts
    assert as_clamped_swiglu(experts, experts._apply_gate) == ClampedSwiGLU(experts.limit, 1.702, 1, interleaved=True)
    experts.limit = 0.25
    assert as_clamped_swiglu(experts, experts._apply_gate).limit == 0.25
    experts.limit = torch.tensor(0.5)
    assert as_clamped_swiglu(experts, experts._apply_gate) is None
    experts.limit = 0.25
    assert as_clamped_swiglu(experts, MethodType(lambda self, pre: type(self)._apply_gate(self, pre), experts)) is None


def test_autocast_and_generation():
    plain, ours = build(output_router_logits=False), convert(build(output_router_logits=False), section(1))
    prompt = batch(0, 0)["input_ids"][:1]
    assert torch.equal(*(model.eval().generate(prompt, max_new_tokens=4, do_sample=False) for model in (plain, ours)))
    tokens, ids = torch.randn(5, 16, device=prompt.device), torch.tensor([[0, 3]] * 5, device=prompt.device)
    with torch.autocast(prompt.device.type, torch.bfloat16):
        outputs = [model.model.layers[0].mlp.experts(tokens, ids, torch.ones_like(ids) / 2) for model in (plain, ours)]
    close(*outputs, atol=0.1, rtol=0.02)


def _holder(activation, implementation, norm=None):
    """Experts of a shape that none of the six families has, with a plain loop to compare with."""
    flags = {"has_post_expert_norm": True} if norm else {}
    if not flags.keys() <= inspect.signature(use_experts_implementation).parameters.keys():
        pytest.skip("this transformers has no norm after an expert")

    @use_experts_implementation(has_gate=False, **flags)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.up_proj, self.down_proj = nn.Parameter(torch.randn(4, 6, 5)), nn.Parameter(torch.randn(4, 5, 6))
            self.act_fn, self.norm = activation(), norm() if norm else nn.Identity()

        def _apply_post_expert_norm(self, rows, ids):
            return self.norm(rows) * (1 + ids[:, None])

        def forward(self, tokens, ids, weights):
            hidden = self.act_fn(torch.einsum("tkfh,th->tkf", self.up_proj[ids], tokens))
            rows = torch.einsum("tkhf,tkf->tkh", self.down_proj[ids], hidden)
            if norm:
                rows = self._apply_post_expert_norm(rows.flatten(0, 1), ids.flatten()).view_as(rows)
            return (rows * weights[..., None]).sum(dim=1)

    torch.manual_seed(0)
    return nn.Sequential(Experts(PreTrainedConfig(experts_implementation=implementation)))


@pytest.mark.parametrize(
    ("activation", "norm"), [(nn.ReLU, None), (nn.Mish, None), (nn.PReLU, None), (nn.GELU, lambda: nn.RMSNorm(5))]
)
def test_ungated_experts_with_any_activation_or_a_norm(activation, norm):
    ids, results = torch.tensor([[0, 2], [2, 3], [2, 0]]), []
    for implementation in ("eager", "ds_moe_npu"):
        experts = _holder(activation, implementation, norm)[0]
        inputs = [torch.randn(3, 5, requires_grad=True), torch.rand(3, 2, requires_grad=True)]
        output = experts(inputs[0], ids, inputs[1])
        results.append([output, *torch.autograd.grad(output.square().sum(), [*inputs, *experts.parameters()])])
    close(*results)


def test_experts_with_parameters_of_their_own_are_not_sharded():
    with pytest.raises(ValueError, match=r"cannot be converted exactly.*act_fn\.weight"):
        convert(_holder(nn.PReLU, "eager"), section(1))


def _own_forward(experts):
    experts.__class__ = type("Scaled", (type(experts),), {"forward": lambda self, *args: args[0]})


def _quantize(experts):
    experts.down_proj = nn.Parameter(experts.down_proj.to(torch.float8_e4m3fn))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_own_forward, "their forward"),
        (_quantize, "quantized"),
        (lambda experts: experts.register_buffer("scale", torch.ones(8)), "they have scale"),
        (lambda experts: setattr(experts, "has_post_expert_norm", True), "norm after each expert"),
    ],
)
def test_experts_that_we_cannot_compute_are_refused_and_nothing_changes(spoil, message):
    model = build()
    spoil(model.model.layers[1].mlp.experts)
    with pytest.raises(ValueError, match=rf"layers\.1\.mlp\.experts.*{message}"):
        convert(model, section(1))
    assert not blocks(model)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"k": 2}, r"remove moe_npu\.k"),
        ({"router": {"score": "sigmoid"}}, r"remove moe_npu\.router"),
        ({"ep_size": 3}, "does not divide the 8 experts"),
        ({"ep_size": 2}, "does not divide the 1 ranks"),
    ],
)
def test_keys_that_do_not_fit_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        convert(build(), {"moe_npu": keys})


def test_a_dense_model_is_refused(tmp_path):
    dense = build("llama")
    dense.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no MoE layer to convert"):
        convert(dense, section(1))
    with pytest.raises(ValueError, match="has no experts"):
        hf.from_pretrained(tmp_path, section(1))


def test_a_second_conversion_changes_the_back_end_but_not_the_sharding(backend_name):
    model = convert(convert(build(), section(1)), {"moe_npu": {"backend": backend_name}})
    assert [block.dispatcher.settings.backend for block in blocks(model).values()] == [backend_name] * 2
    close(logits(model), logits(build()))
    with pytest.raises(ValueError, match="already sharded with ep_size 1"):
        convert(model, section(2))


def test_a_rank_with_all_the_experts_saves_by_itself(tmp_path):
    convert(build(), section(1)).save_pretrained(tmp_path)
    close(reopen(tmp_path).state_dict(), build().state_dict(), atol=0, rtol=0)
