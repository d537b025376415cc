import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional as F

from ds_moe_npu.ops import dispatch_mlp_combine
from tests.support import accelerator
from tests.support.layers import assert_same, rank

EXPERTS, HIDDEN, WIDTH, K = 6, 5, 7, 3
ACTIVATIONS = {"silu": F.silu, "module": nn.GELU(), "unknown": F.mish}


def batch(source):
    torch.manual_seed(source)
    count = (11, 0, 4)[source]
    return torch.randn(count, HIDDEN), (torch.rand(count, K) ** 2 * (EXPERTS + 1)).long() - 1, torch.rand(count, K)


def weights():
    torch.manual_seed(9)
    return torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) / 2, torch.randn(EXPERTS, HIDDEN, WIDTH) / 2


def by_loop(world, act):
    gate_up, down = (weight.double().requires_grad_() for weight in weights())
    for source in range(world):
        x, ids, probs = batch(source)
        x, probs = x.double().requires_grad_(), probs.double().requires_grad_()
        output = 0 * x + 0 * probs.sum()
        for token, choice in (ids >= 0).nonzero().tolist():
            gate, up = (gate_up[ids[token, choice]] @ x[token]).chunk(2)
            output[token] += probs[token, choice] * (down[ids[token, choice]] @ (act(gate) * up))
        output.square().sum().backward()
        if source == rank():
            mine = output.detach(), x.grad, probs.grad
    return *mine, gate_up.grad.chunk(world)[rank()], down.grad.chunk(world)[rank()]


def compare(activation, as_dtensor=False):
    device, world = accelerator.device(), dist.get_world_size() if dist.is_initialized() else 1
    x, ids, probs = (value.to(device) for value in batch(rank()))
    shards = [weight.chunk(world)[rank()].to(device) for weight in weights()]
    if as_dtensor:
        mesh = init_device_mesh(device.type, (world,))
        shards = [DTensor.from_local(shard, mesh, [Shard(0)]) for shard in shards]
    leaves = [value.requires_grad_() for value in (x, probs, *shards)]
    group = dist.group.WORLD if world > 1 else None
    output = dispatch_mlp_combine(x, ids, probs, *shards, ACTIVATIONS[activation], group=group)
    output.square().sum().backward()
    actual = [output.detach(), *(leaf.grad.to_local() if isinstance(leaf, DTensor) else leaf.grad for leaf in leaves)]
    expected = by_loop(world, ACTIVATIONS[activation])
    assert_same(dict(enumerate(value.cpu().double() for value in actual)), dict(enumerate(expected)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_matches_a_float64_loop(ranks, activation):
    compare(activation)
    ranks(3, compare, activation)


def test_takes_dtensor_shards(ranks):
    ranks(3, compare, "silu", as_dtensor=True)


def test_activation_with_parameters_is_trained(device):
    act = nn.PReLU().to(device)
    dispatch_mlp_combine(*(value.to(device) for value in (*batch(0), *weights())), act, group=None).sum().backward()
    assert act.weight.grad.item() != 0


def refuse_id(bad, group_size):
    x, ids, probs = (value.to(accelerator.device()) for value in batch(0))
    if rank() == group_size - 1:
        ids[3, 1] = bad
    shards = [weight.chunk(group_size)[rank()].to(x.device) for weight in weights()]
    with pytest.raises(ValueError, match=("rank 1: " if group_size > 1 else "") + "An expert id is out of range"):
        dispatch_mlp_combine(x, ids, probs, *shards, F.silu, group=dist.group.WORLD if group_size > 1 else None)


@pytest.mark.parametrize("bad", [EXPERTS, -2, 2**40])
def test_id_out_of_range_raises_on_every_rank(ranks, bad):
    refuse_id(bad, 1)
    ranks(2, refuse_id, bad, 2)


class PartlyUsed(torch.nn.PReLU):
    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.ones(2))


@pytest.mark.filterwarnings("ignore:.*no torch.float64 kernels")
def test_ids_may_be_reused_and_an_unused_parameter_gets_a_zero_gradient(device):
    weights = [torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 6, 4), (2, 4, 3)]]
    for act_fn in (torch.nn.SiLU(), PartlyUsed().to(device)):
        ids, inputs = (
            torch.tensor([[0], [1]], dtype=torch.int32, device=device),
            torch.ones(2, 4, device=device).double(),
        )
        doubles = [weight.double() for weight in weights]  # which the torch back end computes
        output = dispatch_mlp_combine(inputs, ids, inputs[:, :1], *doubles, act_fn.double(), group=None)
        ids.zero_()
        output.sum().backward()
    assert act_fn.unused.grad.tolist() == [0, 0]
