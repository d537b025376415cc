"""The two exchanging matmuls against the same products worked out in float64 on one rank."""

import itertools

import pytest
import torch
import torch.distributed as dist

from ds_moe_npu.ops import all2all_grouped_matmul, grouped_matmul_all2all
from tests.support import accelerator
from tests.support.layers import assert_same, rank


def skewed_counts(world, local):
    """C[source, expert], with an empty rank and an idle expert."""
    counts = (torch.rand(world, world * local, generator=torch.Generator().manual_seed(world)) ** 2 * 7).long()
    counts[1:2], counts[:, 2:3] = 0, 0
    return counts


def compare(exchange_first, counts, shared_rows, dtype=torch.float32, tolerance=2e-5, widths=(5, 7)):
    """The shared weight is square, so that a missing transpose gives wrong values and no error."""
    world, me, device = dist.get_world_size(), rank(), accelerator.device()
    local = counts.shape[1] // world
    torch.manual_seed(0)
    shapes = (world * local, *widths), (shared_rows or 0, 6), (6, 6), (61, widths[0]), (59, widths[1])
    weights, shared_x, shared_w, row_stock, grad_stock = (torch.randn(shape).to(dtype) for shape in shapes)
    ends = counts.flatten().cumsum(0).view(counts.shape)

    def block(source, expert):
        """The rows that go from a rank to an expert, their product's gradient, and the expert's weight."""
        numbers = torch.arange(ends[source, expert] - counts[source, expert], ends[source, expert])
        return row_stock[numbers % 61], grad_stock[numbers % 59], weights[expert]

    source_side = [block(me, expert) for expert in range(world * local)]
    by_expert = [[block(source, me * local + index) for source in range(world)] for index in range(local)]
    expert_side = list(itertools.chain(*by_expert))
    before, after = (source_side, expert_side) if exchange_first else (expert_side, source_side)
    shared = shared_x.double() @ shared_w.double()
    expected = [
        torch.cat([rows.double() @ weight.double() for rows, _, weight in after]),
        torch.cat([grad.double() @ weight.double().T for _, grad, weight in before]),
        torch.stack([sum(rows.double().T @ grad.double() for rows, grad, _ in blocks) for blocks in by_expert]),
        2 * shared @ shared_w.double().T,
        2 * shared_x.double().T @ shared,
        shared,
    ]

    mine = [torch.cat([rows for rows, _, _ in before]), weights.chunk(world)[me], shared_x, shared_w]
    leaves = [value.to(device, copy=True).requires_grad_() for value in mine[: 2 if shared_rows is None else 4]]
    source_counts, expert_counts = counts[me], counts[:, me * local : (me + 1) * local].flatten()
    if exchange_first:
        result = all2all_grouped_matmul(*leaves[:2], dist.group.WORLD, source_counts, expert_counts, *leaves[2:])
    else:
        lists = expert_counts.tolist(), source_counts.tolist()
        result = grouped_matmul_all2all(*leaves[:2], dist.group.WORLD, *lists, *leaves[2:])
    output, *shared_output = [result] if shared_rows is None else result
    grads = [torch.cat([grad for _, grad, _ in after]).to(device), *(2 * value.detach() for value in shared_output)]
    torch.autograd.backward([output, *shared_output], grads)

    actual = [value.detach().cpu().double() for value in (output, *(leaf.grad for leaf in leaves), *shared_output)]
    assert_same(dict(enumerate(actual)), dict(enumerate(expected[: len(actual)])), tolerance)


def compare_all():
    counts = skewed_counts(dist.get_world_size(), 3)
    for exchange_first, shared_rows in itertools.product((True, False), (None, 4)):
        compare(exchange_first, counts, shared_rows)
    for exchange_first in (True, False):
        compare(exchange_first, counts, 4, torch.bfloat16, 3e-2)
        compare(exchange_first, counts, 4, torch.float16, 4e-3)
        compare(exchange_first, counts * 0, 0)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_products_and_all_gradients_match_float64(ranks, world):
    ranks(world, compare_all)


def refuse_together():
    device, group = accelerator.device(), dist.group.WORLD
    rows, weights = torch.ones(4, 5, device=device), torch.ones(1, 5, 7, device=device)
    faults = {
        "Rank 0 counts 2 rows for expert 0 of rank 1, which counts 3": (rows, weights, group, [2, 2], [2 + rank(), 2]),
        "rank 1": (rows[rank() :], weights, group, [2, 2], [2, 2]),
        "the width of the output: 7 on rank 0, 6 on rank 1": (rows, weights[..., rank() :], group, [2, 2], [2, 2]),
        "Pass both or neither": (rows, weights, group, [2, 2], [2, 2], rows),
    }
    for message, arguments in faults.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            all2all_grouped_matmul(*arguments)


def test_bad_counts_or_shapes_raise_on_every_rank(ranks):
    ranks(2, refuse_together)
