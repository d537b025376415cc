"""Packed experts through torch_npu's real wrappers, against the same weights unpacked on the CPU."""

import pytest
import torch

from ds_moe_npu import convert
from tests.ascend.level3.device import computing, watching
from tests.hf.models import build
from tests.hf.test_expert_bits import rounded
from tests.support import accelerator
from tests.support.layers import assert_same


def _pass(experts, device):
    generator, dtype = torch.Generator().manual_seed(0), experts.stacks()["down_proj"].dtype
    tokens, scores = (torch.randn(9, width, generator=generator) for width in (64, 8))
    weights, ids = (each.to(device) for each in scores.softmax(1).topk(2))
    tokens = tokens.to(device, dtype).requires_grad_()
    with watching() as forward:
        output = experts(tokens, ids, weights)
    with watching() as backward:
        output.backward(tokens.detach())
    return {"output": output.detach().cpu().float(), "gradient": tokens.grad.cpu().float()}, forward, backward


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("family", "dtype", "width", "weight_only"),
    [
        ("mixtral", torch.bfloat16, 32, True),
        ("gpt_oss", torch.float16, 32, True),
        ("mixtral", torch.bfloat16, 24, False),
        ("mixtral", torch.float32, 32, False),
    ],
)
@computing
def test_a_pass_is_right_and_never_waits(family, dtype, width, weight_only, bits):
    def experts(model, **keys):
        return convert(model, {"moe_npu": keys}).model.layers[0].mlp.experts

    def model():
        return build(family, hidden_size=64, intermediate_size=width, num_hidden_layers=1).cpu().to(dtype)

    packed = experts(model(), expert_bits=bits).to(accelerator.device())
    _pass(packed, accelerator.device())  # which makes the constants
    results, forward, backward = _pass(packed, accelerator.device())
    assert_same(results, _pass(experts(rounded(model(), bits)), "cpu")[0], max(8 * torch.finfo(dtype).eps, 1e-5))
    assert forward.waits + backward.waits + forward.legacy + backward.legacy == []
    unpacking = "aclnnAscendAntiQuant" if bits == 4 else "aclnnInplaceMul"
    assert (unpacking in forward.launches, unpacking in backward.launches) == (not weight_only, True)
