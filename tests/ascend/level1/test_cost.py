"""What one layer, forward and backward in bf16, asks of the device. With `-s` this prints the Ascend page's table.

The step runs with an eighth of the tokens and of the widths, and its bytes are scaled back up.
"""

import functools
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.utils.checkpoint import DefaultDeviceType, checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from ds_moe_npu import NPUMoE, convert, ops
from ds_moe_npu.cli.bench.baselines import vendor_sequence
from ds_moe_npu.dispatch import choice
from ds_moe_npu.hf.compute import LoRADelta
from tests.ascend.level1.cost import Cost, stored_bytes
from tests.ascend.level1.watch import on_chip
from tests.support.calls import package_calls

SHRINK = 8
COLUMNS = ("calls", "MiB", "AiCPU", "collectives", "MiB sent", "MiB saved", "Python calls")


class Shape(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    k: int


SHAPES = {
    "Qwen3-30B": Shape(4096, 2048, 768, 128, 8),
    "DeepSeek-V2-Lite": Shape(2048, 2048, 1408, 64, 6),
    "Mixtral, half as wide": Shape(2048, 2048, 7168, 8, 2),
}


def _converted(shape, hidden, width, **keys):
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_experts": shape.experts}
    config = AutoConfig.for_model("qwen3_moe", vocab_size=8, num_hidden_layers=1, num_experts_per_tok=shape.k, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return convert(model, {"moe_npu": {"ep_size": dist.get_world_size(), **keys}}).model.layers[0].mlp.experts


def _measure(chip, entry, shape):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokens, hidden, width = (size // SHRINK for size in shape[:3])
    torch.manual_seed(rank)
    x = torch.randn(tokens, hidden).bfloat16().requires_grad_()
    if entry == "layer":
        section = {"num_experts": shape.experts, "ep_size": ranks, "k": shape.k, "intermediate_size": width}
        layer = NPUMoE.from_config({"moe_npu": {**section, "router": {}}}, hidden).bfloat16()
        layer.set_deepspeed_parallelism()
        forward, weights = lambda: layer(x)[0], list(layer.parameters())
    elif entry.startswith("lora"):  # and then the bits, if any
        experts = _converted(shape, hidden, width, expert_bits=int(entry[4:] or 0) or None).requires_grad_(False)
        factors = {
            name: [torch.randn(len(stack), *side).bfloat16() for side in ((stack.shape[1], 2), (2, stack.shape[2]))]
            for name, stack in experts.stacks().items()
        }
        deltas = [LoRADelta(name, a.requires_grad_(), b.requires_grad_(), 2) for name, (a, b) in factors.items()]
        scores, ids = torch.rand(tokens, shape.experts).topk(shape.k)
        forward, weights = functools.partial(experts, x, ids, scores, deltas), list(experts.parameters())
    elif entry in ("converted", "recomputed"):
        experts, (scores, ids) = _converted(shape, hidden, width), torch.rand(tokens, shape.experts).topk(shape.k)
        forward, weights = functools.partial(experts, x, ids, scores.requires_grad_()), list(experts.parameters())
        if entry == "recomputed":
            DefaultDeviceType.set_device_type("cpu")  # torch_npu has made it its own
            forward = functools.partial(checkpoint, forward, use_reentrant=False)
    else:
        scores, ids = torch.rand(tokens, shape.experts).topk(shape.k)
        sides = (2 * width, hidden), (hidden, width)
        weights = [torch.randn(shape.experts // ranks, *side).bfloat16().requires_grad_() for side in sides]
        call = vendor_sequence if entry == "vendor" else functools.partial(ops.dispatch_mlp_combine, act_fn=F.silu)
        forward = functools.partial(call, x, ids, scores.requires_grad_(), *weights, group=dist.group.WORLD)

    def full_size(tensor):
        """Ids, scores and routing weights have shrunk in one dimension, and the model's matrices in two."""
        by_expert = tensor.dim() == 2 and tensor.shape[1] <= shape.experts and tensor.shape[1] != width
        return stored_bytes(tensor) * (
            SHRINK if tensor.dim() < 2 or by_expert or not tensor.is_floating_point() else SHRINK**2
        )

    least = {"MIN_CHUNK_ROWS_PER_EXPERT": choice.MIN_CHUNK_ROWS_PER_EXPERT / SHRINK}
    least["MIN_CHUNK_BYTES"] = choice.MIN_CHUNK_BYTES / SHRINK**2
    grad, cost = torch.ones_like(x), Cost(full_size)
    with on_chip(chip), mock.patch.multiple(choice, **least):
        with torch.no_grad():
            forward()  # the first call examines the experts
        with cost.saving(weights), cost:
            output = forward()
        with cost:
            output.backward(grad)
        with package_calls() as calls:
            forward().backward(grad)
    cost.totals["Python calls"] = calls.total()
    return cost.totals


@pytest.fixture(scope="module")
def cost(ranks):
    @functools.cache
    def measure(chip, world, entry, name="Qwen3-30B"):
        totals = ranks(world, _measure, chip, entry, SHAPES[name])[0]
        print(f"\n{name}, {chip}, {world}, {entry}:", ", ".join(f"{key} {totals[key]:.0f}" for key in COLUMNS))
        return totals

    return measure


@pytest.mark.parametrize(
    ("case", "limits"),
    [
        (("A2", 1, "converted"), (30, 6400, 0, 0, 0, 130, 200)),
        (("A2", 8, "converted"), (70, 4700, 0, 11, 310, 200, 400)),
        (("A2", 8, "recomputed"), (90, 5600, 0, 14, 390, 0, 600)),
        (("A2", 8, "layer"), (100, 4900, 0, 11, 310, 220, 500)),
        (("A3", 8, "ops"), (30, 3100, 0, 1, 0)),
    ],
    ids=lambda value: " ".join(map(str, value)),
)
def test_the_step_stays_lean(cost, case, limits):
    totals = cost(*case)
    assert not {key: totals[key] for key, limit in zip(COLUMNS, limits, strict=False) if totals[key] > limit}
    assert totals["MiB"] > 2000  # the six matmuls and the activation alone


@pytest.mark.parametrize("world", [1, 8])
@pytest.mark.parametrize("bits", [8, 4])
def test_packed_experts_cost_four_more_calls_and_save_no_more(cost, world, bits):
    packed, plain = cost("A2", world, f"lora{bits}"), cost("A2", world, "lora")
    assert packed["calls"] <= plain["calls"] + 4
    assert packed["MiB saved"] <= plain["MiB saved"] + 0.01


@pytest.mark.parametrize("world", [1, 8])
def test_half_as_much_is_saved_for_backward_as_by_the_vendors_sequence(cost, world):
    assert cost("A2", world, "converted")["MiB saved"] < 0.5 * cost("A2", world, "vendor")["MiB saved"]


@pytest.mark.parametrize(("name", "most_mib"), [("DeepSeek-V2-Lite", 2750), ("Mixtral, half as wide", 2750)])
def test_other_shapes_are_as_lean_and_send_no_more_than_the_vendors_sequence(cost, name, most_mib):
    ours, vendor = (cost("A2", 8, entry, name) for entry in ("converted", "vendor"))
    assert ours["calls"] <= 70
    assert ours["AiCPU"] == 0
    assert ours["collectives"] <= 11
    assert ours["Python calls"] <= 400
    assert ours["MiB"] < most_mib
    assert ours["MiB sent"] < 1.01 * vendor["MiB sent"]
    assert ours["MiB saved"] < 0.7 * vendor["MiB saved"]
