"""`arrange`: when the experts' weights are viewed where they lie, and when they are copied."""

import sys
from unittest import mock

import pytest
import torch

from ds_moe_npu.kernels.mlp import MLP, Activation, LoRA, Projection, stacked
from ds_moe_npu.utils.log import Fallback
from tests.cuda.interpreter import needs_triton

pytestmark = needs_triton
F, H = 3, 5


def in_one_buffer(device, order=("gate", "up", "down", "bias"), experts=4):
    """Each expert's Parameters side by side, as ZeRO lays them out."""
    shapes = {"gate": (F, H), "up": (F, H), "down": (H, F), "bias": (H,)}
    sizes = [torch.Size(shapes[name]).numel() for name in order]
    buffer, stacks = torch.randn(1 + experts * sum(sizes), device=device), {name: [] for name in order}
    for name, part in zip(order * experts, buffer[1:].split(sizes * experts), strict=True):
        stacks[name].append(torch.nn.Parameter(part.view(shapes[name])))
    ups = Projection(stacks["gate"]), Projection(stacks["up"])
    return buffer, MLP(ups, Projection(stacks["down"], stacks["bias"]), Activation("silu", gated=True))


def arranged(backend, mlp, buffer, dtype=torch.float32):
    """The number of `ups`, which stacks still lie in the buffer, and whether a copy was logged."""
    with mock.patch.object(Fallback, "log") as log, torch.no_grad():
        result = backend.arrange(mlp, dtype)
    before, after = (
        [torch.cat([stacked(up.weight) for up in each.ups], dim=1), *map(stacked, each.down[:2])]
        for each in (mlp, result)
    )
    torch.testing.assert_close(after, [stack.to(dtype) for stack in before], rtol=0, atol=0)
    in_buffer = [stack.untyped_storage().data_ptr() == buffer.data_ptr() for stack in result.stacks()]
    return len(result.ups), in_buffer, log.called


@pytest.mark.parametrize("experts", [1, 4])
@pytest.mark.parametrize(
    ("order", "ups"),
    [(("gate", "up", "down", "bias"), 1), (("up", "gate", "down", "bias"), 2), (("gate", "down", "bias", "up"), 2)],
)
def test_weights_in_one_buffer_are_not_copied(cuda, device, experts, order, ups):
    buffer, mlp = in_one_buffer(device, order, experts)
    assert arranged(cuda, mlp, buffer) == (ups, [True] * (ups + 2), False)


def test_a_cast_joins_gate_and_up(cuda, device):
    buffer, mlp = in_one_buffer(device, ("up", "gate", "down", "bias"))
    assert arranged(cuda, mlp, buffer, torch.bfloat16) == (1, [False] * 3, False)


@pytest.mark.parametrize(
    "disturb",
    [
        lambda weights: [weight.clone() for weight in weights],
        lambda weights: [weights[0], weights[1].clone(), *weights[2:]],
        lambda weights: [weights[index] for index in (0, 2, 1, 3)],
        lambda weights: weights[::-1],
        lambda weights: weights[:1] * 4,
        lambda weights: [weights[0], weights[1].view(H, F).T, *weights[2:]],
    ],
    ids=["separate", "one elsewhere", "out of order", "descending", "tied", "other strides"],
)
def test_other_weights_are_stacked_and_that_is_logged(cuda, device, disturb):
    buffer, mlp = in_one_buffer(device)
    mlp = mlp._replace(ups=(Projection(disturb(mlp.ups[0].weight)), mlp.ups[1]))
    assert arranged(cuda, mlp, buffer) == (1, [False, True, True], True)


def test_evenly_spaced_tensors_with_storages_of_their_own_are_stacked(cuda, device):
    buffer, mlp = in_one_buffer(device)
    apart = [torch.from_dlpack(weight.detach()) for weight in mlp.down.weight]
    assert arranged(cuda, mlp._replace(down=mlp.down._replace(weight=apart)), buffer) == (1, [True, False, True], True)


@pytest.mark.parametrize("extra", ["bias", "loras"])
def test_gate_and_up_stay_apart_if_one_has_a_bias_or_a_lora(cuda, device, extra):
    buffer, mlp = in_one_buffer(device)
    values = {"bias": buffer.new_ones(4, F), "loras": (LoRA(buffer.new_ones(4, 2, H), buffer.new_ones(4, F, 2), 1.0),)}
    mlp = mlp._replace(ups=(mlp.ups[0], mlp.ups[1]._replace(**{extra: values[extra]})))
    assert arranged(cuda, mlp, buffer)[0] == 2


def test_python_calls_do_not_grow_with_the_experts(cuda, device):
    def calls(experts):
        mlp, events = in_one_buffer(device, experts=experts)[1], []
        sys.setprofile(lambda _frame, event, _argument: events.append(event))
        try:
            cuda.arrange(mlp, torch.float32)
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert calls(64) == calls(2)
