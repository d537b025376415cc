"""The `torch` back end's route for GPUs, run through the same operator wherever the suite's device has it."""

import pytest
import torch

from ds_moe_npu.kernels import grouped_mm
from tests.support.layers import PLAIN, Gated, assert_same, build, steer, step, tokens
from tests.support.selective import assert_same_when_checkpointed

pytestmark = pytest.mark.skipif(torch.__version__ < (2, 10), reason="this torch has no grouped matmul for all devices")


@pytest.mark.parametrize("experts", [4, 8])
def test_layer_takes_no_loop_over_experts_and_gives_the_loops_results(monkeypatch, device, experts):
    if device.type == "npu":
        pytest.skip("torch_npu has its own grouped matmul")
    layer = build(expert=lambda: Gated(width=16, bias=True), section={"backend": "torch"}, num_experts=experts, **PLAIN)
    x = steer(layer.bfloat16(), tokens(14), [0] * 5 + [2] * 9).bfloat16()
    monkeypatch.setattr(grouped_mm, "has_kernel", lambda _: False)
    expected, operator, calls = step(layer, x), torch._grouped_mm, []

    def leaving_empty_groups_unwritten(left, right, ends):
        calls.append(1)
        output = operator(left, right, ends)
        if output.dim() == 3:
            output[ends.diff(prepend=ends[:1] * 0) == 0] = torch.nan
        return output

    monkeypatch.setattr(grouped_mm, "has_kernel", lambda _: True)
    monkeypatch.setattr(torch, "_grouped_mm", leaving_empty_groups_unwritten)
    for name in ("mm", "addmm"):
        monkeypatch.setattr(torch, name, lambda *_, **__: pytest.fail("an expert was multiplied on its own"))
    assert_same(step(layer, x), expected, 5e-2)
    assert len(calls) == 12
    assert_same_when_checkpointed(layer, x)
