"""A recomputation under non-reentrant checkpointing goes by its own first pass's plan, and does no needless work."""

import collections
import contextlib
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, set_checkpoint_early_stop

from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.kernels import backend_for
from tests.support.layers import (
    HIDDEN,
    PLAIN,
    WIDTH,
    Clamped,
    Gated,
    assert_same,
    build,
    cut,
    experts_of,
    rank,
    steer,
    step,
    tokens,
)

recomputed = functools.partial(checkpoint, use_reentrant=False)


def make(section=None, **arguments):
    return build(section=section, **{"ep_size": dist.get_world_size(), "k": 2, **PLAIN, **arguments})


@contextlib.contextmanager
def counting(backend):
    seen = collections.Counter()

    def noting(owner, name):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: (seen.update([name]), real(*a, **k))[1])

    with noting(ExpertGroup, "gather"), noting(ExpertGroup, "exchange"), noting(backend, "mlp_up"):  # noqa: SIM117
        with noting(backend, "mlp_down"):
            yield seen


def _work_of_backward(backend_name, shared, after):
    section = {"backend": backend_name, "chunks": 2, "shared_intermediate_size": 5 if shared else None}
    layer, x = make(section), tokens(20).requires_grad_()
    with cut(own_first=False):
        output = recomputed(lambda x: after(layer(layer(x)[0])[0]), x)
    with counting(type(backend_for(x, backend_name))) as seen:
        output.sum().backward()
    return dict(seen)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("after", "downs"), [(torch.neg, 1), (torch.sin, 2)], ids=["saves nothing", "saves"])
def test_no_counts_travel_and_only_outputs_that_are_needed_are_computed(ranks, backend_name, shared, after, downs):
    assert ranks(1, _work_of_backward, backend_name, shared, after) == [{"mlp_up": 2, "mlp_down": downs}]
    # Each of two passes has five exchanges in backward, and dispatches its two chunks again. The one message is the
    # ranks' agreement on which outputs they need.
    expected = {"gather": 1, "exchange": 2 * (5 + 2) + 2 * downs, "mlp_up": 4, "mlp_down": 2 * downs}
    assert ranks(2, _work_of_backward, backend_name, shared, after) == [expected] * 2


def _several_passes(expert):
    layer = make({"shared_intermediate_size": 5}, expert=expert)
    inputs = [tokens(count + rank(), seed=count) for count in (9, 9, 4)]

    def region(x):
        with torch.no_grad():
            layer(x.flip(0) * 2)
        return layer(layer(x)[0].tanh())[0]

    def gradients(wrap):
        layer.zero_grad()
        losses = [wrap(region, x.clone().requires_grad_()).square().sum() for x in inputs]
        for index in (1, 0, 2, 1):  # in another order than forward, and one of them twice
            losses[index].backward(retain_graph=True)
        return {name: weight.grad.cpu() for name, weight in layer.named_parameters()}

    expected = gradients(lambda region, x: region(x))
    for early_stop in (True, False):
        with set_checkpoint_early_stop(early_stop):
            assert_same(gradients(recomputed), expected, tolerance=1e-6)
    assert_same(
        gradients(lambda region, x: recomputed(lambda x: recomputed(region, x).relu() * 0 + recomputed(region, x), x)),
        expected,
        1e-6,
    )


@pytest.mark.parametrize("expert", [Gated, Clamped])
@pytest.mark.parametrize("world", [1, 2])
def test_each_recomputation_finds_the_plans_of_its_own_pass(ranks, world, expert):
    ranks(world, _several_passes, expert)


def _unlike_ranks():
    for shared, wrap in itertools.product((None, 5), (recomputed, None)):
        layer = make({"shared_intermediate_size": shared})
        if rank() == 1:
            experts_of(layer)[0].register_forward_hook(lambda *_: None)
        expected, block = step(layer, tokens(9)), torch.nn.Sequential(layer)
        call = functools.partial(wrap, layer) if wrap else checkpoint_by_hooks(block)
        assert_same(step(layer, tokens(9), call=call), expected, tolerance=1e-6)


def test_grouped_experts_on_one_rank_recompute_in_step_with_ungrouped_ones_on_another(ranks):
    ranks(2, _unlike_ranks)


def _unlike_after_the_layer(expert):
    layer = make({"shared_intermediate_size": 5}, expert=expert)
    cases = [
        (tokens(9), lambda x: layer(x, x[:, 0] > 0 if rank() else None)),
        (tokens(9 * rank()), lambda x: (F.dropout((results := layer(x))[0], 0.5), *results[1:])),
        (tokens(9), lambda x: ((torch.sin if rank() else torch.neg)(layer(layer(x)[0].tanh())[0]), 0 * x.sum(), x[0])),
    ]
    for x, region in cases:
        assert_same(step(layer, x, call=functools.partial(recomputed, region)), step(layer, x, call=region), 1e-6)


@pytest.mark.parametrize("expert", [Gated, Clamped])
def test_only_some_ranks_may_save_something_after_the_layer(ranks, expert):
    ranks(2, _unlike_after_the_layer, expert)


def test_a_hook_that_goes_between_the_passes_is_named():
    layer = build(**PLAIN)
    with experts_of(layer)[0].register_forward_hook(lambda *_: None):
        output = recomputed(layer, tokens(5))[0]
    with pytest.raises(RuntimeError, match="a hook on its experts was added or removed"):
        output.sum().backward()


def _rerouted_with_equal_counts(selective):
    layer, other = make(k=1), make(k=1)
    first, second = (steer(layer, tokens(8), [*two, 2, 3] * 2) for two in ([0, 1], [1, 0]))
    keywords = {"context_fn": functools.partial(create_selective_checkpoint_contexts, [])} if selective else {}
    shifts = iter([0, second - first if rank() == dist.get_world_size() - 1 else 0])
    output = recomputed(other, recomputed(lambda x: layer(x + next(shifts))[0], first.requires_grad_(), **keywords))[0]
    with pytest.raises(
        RuntimeError, match=f"{layer.deepspeed_moe.dispatcher.label}(, rank 1)?: the routing has changed"
    ):
        output.sum().backward()
    assert step(layer, first.detach())["input"].isfinite().all()


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("selective", [False, True])
def test_other_routes_are_noticed_even_if_their_counts_are_the_same(ranks, world, selective):
    ranks(world, _rerouted_with_equal_counts, selective)


def _saved_widths(backend_name):
    layer, widths = make({"backend": backend_name}, expert=functools.partial(Gated, bias=True)), []

    def pack(tensor):
        if not isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and tensor.dim() == 2:
            widths.append(tensor.shape[1])
        return tensor

    with cut(own_first=False), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        routed = layer.deepspeed_moe
        ids = torch.tensor([[0, 3]] * 9, device=tokens(1).device)
        routed.dispatcher(tokens(9).requires_grad_(), ids, torch.ones_like(ids).float(), routed.experts.local())
    return sorted(widths)


@pytest.mark.parametrize("world", [1, 2])
def test_only_the_input_its_weights_and_the_pre_activation_are_saved(ranks, backend_name, world):
    assert ranks(world, _saved_widths, backend_name) == [[2, HIDDEN, 2 * WIDTH]] * world
