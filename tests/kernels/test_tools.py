"""Tools that record operators, and tensors that wrap others: right values or a refusal, and never a crash."""

import functools

import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ds_moe_npu import MoeDistributeBuffer, NPUExperts, NPUMoE, ops
from tests.support import accelerator
from tests.support.layers import HIDDEN, PLAIN, Gated, assert_same, build, experts_of, step, tokens

on_cpu = pytest.mark.skipif(accelerator.device().type != "cpu", reason="about the extensions for CPUs")
IDS = torch.tensor([[0, 3], [2, 1], [0, 2]])


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        result = self.function(x)
        return result[0] if isinstance(result, tuple) else result


def with_tangent(module, x):
    with forward_ad.dual_level():
        return module(forward_ad.make_dual(x, x + 1))


def on_fake_tensors(module, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return module(x)


TOOLS = {
    "torch.jit.trace": torch.jit.trace,
    "forward-mode AD": with_tangent,
    "torch.func": lambda module, x: torch.func.functionalize(module)(x),
    "make_fx": lambda module, x: make_fx(module)(x),
    "torch.export": lambda module, x: torch.export.export(module, (x,), strict=False),
    "FakeTensorMode": on_fake_tensors,
}


def entry(name, device):
    ids, shares = IDS.to(device), torch.ones(3, 2, device=device)
    up, down = torch.ones(4, 6, HIDDEN, device=device), torch.ones(4, HIDDEN, 3, device=device)
    order = torch.tensor([2, 0, 1], device=device)
    experts = NPUExperts(Gated(), 2).to(device)
    return {
        "layer": build(),
        "experts": lambda x: experts(x, [1, 2]),
        "grouped_matmul": lambda x: ops.grouped_matmul(x, [1, 0, 2, 0], up),
        "permute": lambda x: ops.npu_moe_token_permute(x, ids),
        "unpermute": lambda x: ops.npu_moe_token_unpermute(x, order),
        "dispatch_mlp_combine": lambda x: ops.dispatch_mlp_combine(x, ids, shares, up, down, F.silu, group=None),
    }[name]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("name", ["layer", "experts", "grouped_matmul", "permute", "unpermute", "dispatch_mlp_combine"])
def test_tool_that_would_miss_the_kernels_is_refused(device, name, tool):
    module = Call(entry(name, device))
    with torch.no_grad():
        with pytest.raises(NotImplementedError, match=f"cannot run under .*{tool}"):
            TOOLS[tool](module, tokens(3))
        assert module(tokens(3)).isfinite().all()


def test_forward_mode_is_refused_only_if_a_tangent_reaches_the_layer():
    layer, name = build(**PLAIN), "deepspeed_moe.experts.deepspeed_experts.1.w2.weight"
    with torch.no_grad():
        expected, weight = layer(tokens(9))[0], layer.get_parameter(name)
        with forward_ad.dual_level():
            assert torch.equal(layer(tokens(9))[0], expected)
            with pytest.raises(NotImplementedError, match="forward-mode AD"):
                torch.func.functional_call(layer, {name: forward_ad.make_dual(weight, weight + 1)}, tokens(9))


def checkpointed_selectively(ep_size):
    """The first pass examines the experts, and the recomputation does not."""
    aten, arguments = torch.ops.aten, {"k": 2, "ep_size": ep_size, **PLAIN}
    saved = [aten.mm.default, aten.mul.Tensor, aten.silu.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    layer = build(**arguments)
    call = functools.partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)
    assert_same(
        step(layer, tokens(21), call=call), step(build(MoE if ep_size == 1 else NPUMoE, **arguments), tokens(21))
    )
    assert "grouped matmul" in layer.explain()


@pytest.mark.parametrize("ep_size", [1, 2])
def test_selective_checkpointing_gives_the_same_gradients(ranks, ep_size):
    ranks(2, checkpointed_selectively, ep_size)


@pytest.mark.slow
def test_layer_that_the_compiler_has_given_up_on_gives_the_same_gradients():
    layer, stock = (build(cls, k=2, **PLAIN) for cls in (NPUMoE, MoE))
    call = torch.compile(layer.forward, backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        for x in (tokens(21), tokens(5), tokens(9)):
            assert_same(step(layer, x, call=call), step(stock, x))
    assert "grouped matmul" in layer.explain()
    torch.compiler.reset()


@pytest.mark.slow
def test_compiled_layer_gives_the_same_gradients():
    layer, stock = (build(cls, k=2, **PLAIN) for cls in (NPUMoE, MoE))
    call = torch.compile(layer.forward, backend="eager")
    for x in (tokens(21), tokens(21) * -2):
        assert_same(step(layer, x, call=call), step(stock, x))
    assert "grouped matmul" in layer.explain()
    for each in (layer, stock):
        experts_of(each)[1].act = F.relu
    assert_same(step(layer, tokens(21), call=call), step(stock, tokens(21)))
    torch.compiler.reset()


class Halved(torch.Tensor):
    """Like a quantised tensor, it stores other numbers than it stands for."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return function(*args, **(kwargs or {})).as_subclass(cls)


def halved(tensor):
    return torch.Tensor._make_subclass(Halved, tensor / 2)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


DEFERRED = {"collective": AsyncCollectiveTensor, "negated view": lambda tensor: torch._neg_view(-tensor)}


@pytest.mark.parametrize("wrap", DEFERRED)
@pytest.mark.parametrize("wrapped", ["rows", "weight", "listed weight", "bias", "gradient"])
def test_deferred_values_reach_the_kernels(wrap, wrapped):
    def given(name, tensor):
        return DEFERRED[wrap](tensor) if name == wrapped else tensor

    rows, weight, bias, grad = tokens(3), tokens(2, HIDDEN), tokens(2), tokens(3, seed=5)
    weights = [given(wrapped, matrix) for matrix in weight] if wrapped == "listed weight" else given("weight", weight)
    inputs = given("rows", rows).requires_grad_()
    output = ops.grouped_matmul(inputs, [1, 2], weights, given("bias", bias))
    (grad_rows,) = torch.autograd.grad(output, inputs, given("gradient", grad))
    torch.testing.assert_close(output, torch.einsum("noi,ni->no", weight[[0, 1, 1]], rows) + bias[[0, 1, 1]])
    torch.testing.assert_close(grad_rows, torch.einsum("noi,no->ni", weight[[0, 1, 1]], grad))


@on_cpu
def test_weight_that_stores_other_numbers_is_refused():
    with pytest.raises(ValueError, match=r"weight has no data of its own.*dequantize"):
        ops.grouped_matmul(tokens(3), [1, 2], [tokens(4), halved(tokens(4))])


class Wrapping(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return AsyncCollectiveTensor(result) if function is torch.ops.aten.empty.memory_format else result


@on_cpu
def test_dispatch_mode_cannot_hand_the_kernels_a_wrapper_to_write_to():
    rows, weight = tokens(3), tokens(1, 4)
    with Wrapping():
        output = ops.grouped_matmul(rows, [3], weight)
    torch.testing.assert_close(output, rows @ weight[0].T)


def round_trip(buffer, x, wrap):
    weights = torch.tensor([[0.25, 0.5]] * 3)
    rows, _, assist, _, counts, _ = buffer.npu_moe_distribute_dispatch_v2(x, wrap(IDS), 4)
    arguments = map(wrap, (rows, IDS, assist, counts, weights))
    return buffer.npu_moe_distribute_combine_v2(*arguments, 4, shared_expert_x=wrap(tokens(3)))


def through_the_windows():
    buffer = MoeDistributeBuffer(dist.group.WORLD)
    for bad in (halved, freed, FakeTensorMode().from_tensor):
        # The other rank raises too, and both can go on.
        with pytest.raises((ValueError, RuntimeError), match="rank 0" if dist.get_rank() else "has no data"):
            round_trip(buffer, tokens(3) if dist.get_rank() else bad(tokens(3)), torch.clone)
    torch.testing.assert_close(
        round_trip(buffer, AsyncCollectiveTensor(tokens(3)), AsyncCollectiveTensor), 1.75 * tokens(3)
    )
    torch.testing.assert_close(round_trip(buffer, torch._neg_view(tokens(3)), torch.clone), 0.25 * tokens(3))
    return buffer.exchange.name


@on_cpu
def test_decode_buffer_resolves_or_refuses_wrappers(ranks):
    assert ranks(2, through_the_windows) == ["shared memory"] * 2
