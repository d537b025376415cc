"""Layers inside `decoding`, through the wrappers of dispatch and combine v2."""

import contextlib
import functools

import pytest
import torch

from ds_moe_npu import decoding
from ds_moe_npu.experts import SwiGLU
from tests.ascend.level3.device import computing, watching
from tests.ascend.level3.reference import Reference, grouped_router
from tests.support import accelerator
from tests.support.layers import WIDTH, assert_same, build, rank

HIDDEN = 1024  # the least that an A3 takes
GROUPS = {"num_groups": 4, "top_groups": 2, "scale": 2.5}


@computing
@torch.no_grad()
def _decode(counts, quantize):
    section = {"router": {"score": "sigmoid", **GROUPS}, "decode": {"max_tokens_per_rank": 8, "quantize": quantize}}
    make = functools.partial(build, expert=lambda: SwiGLU(HIDDEN, WIDTH), hidden=HIDDEN, num_experts=8, k=3)
    layer = make(section=section, ep_size=2).bfloat16().eval()
    for count in (2, counts[rank()]):
        x = (torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(rank())) / 8).bfloat16()
        tokens = x.to(accelerator.device())
        with contextlib.ExitStack() as stack:
            with watching() as entering:
                stack.enter_context(decoding(layer, count))
            with watching() as seen:
                output, *_ = layer(tokens)
    assert entering.waits == ["_to_copy"]

    reference = Reference(make(section=section).bfloat16(), functools.partial(grouped_router, k=3, **GROUPS))
    expected = reference(x.double())[0] if len(x) else x.double()
    assert_same({"output": output.cpu().double()}, {"output": expected}, tolerance=0.04 if quantize else 0.02)
    return seen


@pytest.mark.parametrize(
    ("counts", "quantize", "most_launches"), [((5, 5), False, 44), ((7, 0), False, 44), ((5, 3), True, 50)], ids=str
)
def test_layer_is_right_and_never_waits(ranks, counts, quantize, most_launches):
    for seen in ranks(2, _decode, counts, quantize):
        exchanges = [name.rpartition("V")[0] for name in seen.launches if "Distribute" in name]
        assert exchanges == ["aclnnMoeDistributeDispatch", "aclnnMoeDistributeCombine"]
        assert (seen.waits, seen.legacy) == ([], [])
        assert len(seen.launches) <= most_launches
