"""What the experts, forward and backward in bf16, ask of a GPU. With `-s` this prints the counts.

The shape is Qwen3-30B's, with an eighth of the tokens and of the widths. Kernels are recorded, and not run.
"""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from ds_moe_npu import ops
from ds_moe_npu.dispatch import deferred
from tests.ascend.level1.cost import MIB, Cost, stored_bytes
from tests.ascend.level1.watch import watching
from tests.cuda.interpreter import INTERPRETED, cuda_backend, needs_triton
from tests.support import accelerator
from tests.support.layers import chunked

pytestmark = needs_triton
T, H, F, E, K = 512, 256, 96, 128, 8


def routes(rank):
    return torch.rand(T, E, generator=torch.Generator().manual_seed(rank)).topk(K)


def lean_mib(ranks):
    """What rank 0 reads and writes in the leanest plain recipe, apart from indices and routing weights.

    That recipe has six grouped matmuls. It permutes three times (the tokens, their gradient, and the tokens again for
    the weight gradient), unpermutes twice, activates once, and takes the activation's gradient in one pass.
    """
    owners = torch.stack([routes(rank).indices for rank in range(ranks)]) // (E // ranks)
    rows, arrived = int((owners == 0).sum()), int((owners == 0).any(dim=2).sum())
    matmuls = 3 * (rows * (2 * H + 3 * F) + E // ranks * 3 * F * H)
    values = matmuls + 5 * (arrived + rows) * H + (3 + 6) * rows * F
    if ranks > 1:  # it copies the tokens beside their routes, and permutes or unpermutes for each of four all-to-alls
        sent = sum(int((owners[0] == rank).any(dim=1).sum()) for rank in range(ranks))
        values += 2 * T * H + 4 * (T + sent) * H
    return 2 * values / MIB


def make_step(rank=0, ranks=1):
    device, (scores, ids) = accelerator.device(), routes(rank)
    shapes = (T, H), (E // ranks, 2 * F, H), (E // ranks, H, F)
    x, *weights = (torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in shapes)
    scores, ids, grad = scores.to(device).requires_grad_(), ids.to(device), torch.ones_like(x)

    def step():
        group = dist.group.WORLD if ranks > 1 else None
        output = ops.dispatch_mlp_combine(x, ids, scores, *weights, functional.silu, group=group)
        return torch.autograd.grad(output, [x, scores, *weights], grad)

    return step


def _measure(chunks, torch_matmul):
    cost, step = Cost(), make_step(dist.get_rank(), dist.get_world_size())

    def record(kernel, *arguments, **_):
        """A kernel moves each of its tensors once. No expert is idle here, so no weight gradient is zeroed."""
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        moved = tensors[kernel.__name__ == "_zero_empty_groups" :]
        cost.calls[kernel.__name__] += 1
        cost.totals.update(calls=1, MiB=sum(map(stored_bytes, moved)) / MIB)

    with (
        cuda_backend(torch_matmul=torch_matmul, run=record),
        chunked(chunks) if chunks > 1 else contextlib.nullcontext(),
    ):
        step()  # the first one makes constants
        cost.totals.clear(), cost.calls.clear()
        with cost:
            step()
    cost.totals["calls"] -= cost.calls["_pin_memory"]  # the host does that by itself
    return cost.totals, cost.calls


@pytest.mark.parametrize(
    ("world", "chunks", "torch_matmul", "max_calls", "max_share"),
    # A second chunk reads the weights again, and its terms of the weight gradients are joined or added.
    [(1, 1, True, 30, 1.15), (1, 1, False, 30, 1.15), (8, 1, True, 70, 1.15), (8, 2, True, 70, 1.3)],
)
def test_the_step_stays_lean(ranks, world, chunks, torch_matmul, max_calls, max_share):
    (totals, calls), lean = ranks(world, _measure, chunks, torch_matmul)[0], lean_mib(world)
    print(f"\n{world} ranks, {chunks} chunks: {totals['calls']} calls, {totals['MiB']:.1f} MiB, lean {lean:.1f}", calls)
    assert totals["calls"] <= max_calls
    assert lean < totals["MiB"] <= max_share * lean


@contextlib.contextmanager
def waits_forbidden():
    if INTERPRETED:
        numpy = mock.patch.object(torch.Tensor, "numpy", side_effect=AssertionError("a wait"))
        with mock.patch.object(deferred, "_is_on_host", return_value=False), numpy, watching() as watch:
            yield
        assert not watch.waits
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("torch_matmul", [True, False])
def test_one_rank_never_waits_for_the_device(torch_matmul):
    step, launches = make_step(), mock.Mock()
    with cuda_backend(torch_matmul=torch_matmul, run=lambda kernel, *_, **__: launches(kernel)):
        with waits_forbidden():
            step()
        deferred.read_pending()
    assert launches.called
