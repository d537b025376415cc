"""On one rank the host does not wait for the ids. What is wrong with them is raised before the optimizer steps."""

from unittest import mock

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ds_moe_npu import initialize, ops, routing_stats
from ds_moe_npu.dispatch import deferred
from ds_moe_npu.utils import log
from tests.ascend.level3.device import computing, watching
from tests.support import accelerator
from tests.support.layers import HIDDEN, PLAIN, WIDTH, build, steer, tokens
from tests.support.training import ds_config, start

OUT_OF_RANGE = "earlier pass.*An expert id is out of range"


def _call(bad):
    """The output for some ids, of which one is `bad`, and the experts' weights."""
    device, shapes = accelerator.device(), ((4, 2 * WIDTH, HIDDEN), (4, HIDDEN, WIDTH))
    weights = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
    ids, x, scores = torch.tensor([[0, 1], [2, bad], [3, -1]]).to(device), tokens(3), torch.ones(3, 2).to(device)
    with watching() as seen:
        output = ops.dispatch_mlp_combine(x, ids, scores, *weights, F.silu, group=None)
    assert seen.waits == []
    return output, weights


@pytest.mark.parametrize("bad", [4, -2, 2**32])
@computing
def test_an_id_out_of_range_stops_a_plain_optimizer(bad):
    output, weights = _call(bad)
    assert not output.detach().cpu().isfinite().any()
    before, optimizer = weights[0].detach().cpu(), torch.optim.SGD(weights, lr=1, foreach=False)
    output.sum().backward()
    with pytest.raises(ValueError, match=OUT_OF_RANGE):
        optimizer.step()
    assert torch.equal(weights[0].detach().cpu(), before)
    optimizer.step()


@computing
def test_without_gradients_the_output_shows_it_and_a_later_call_raises():
    with torch.no_grad(), mock.patch.object(deferred, "MAX_PENDING", 3):
        assert _call(3)[0].cpu().isfinite().all()
        assert not _call(4)[0].cpu().isfinite().any()
        with pytest.raises(ValueError, match=OUT_OF_RANGE):
            _call(3)


@computing
def _rerouted_under_an_engine():
    engine = start(build(k=1, **PLAIN), ds_config(0), initialize)
    layer = engine.module
    first, second = (steer(layer, tokens(4), choices) for choices in ([0, 1, 2, 3], [1, 0, 2, 3]))
    shifts, before = iter([0, second - first]), {key: value.cpu() for key, value in layer.state_dict().items()}
    layer(first)  # examines the experts
    with watching() as seen:
        output = checkpoint(lambda x: layer(x + next(shifts))[0], first.requires_grad_(), use_reentrant=False)
        (grad,) = torch.autograd.grad(output, first, first.detach())
    assert (seen.waits, grad.shape) == ([], first.shape)
    engine.backward(engine(second)[0].sum())
    with pytest.raises(RuntimeError, match="the routing has changed"):
        engine.step()
    assert all(torch.equal(value.cpu(), before[key]) for key, value in layer.state_dict().items())


def test_a_recomputation_that_routes_differently_stops_the_engines_step(ranks):
    ranks(1, _rerouted_under_an_engine)


@computing
def test_statistics_and_the_warning_of_heavy_dropping_arrive_when_they_are_read():
    layer = build(k=1, capacity_factor=1, min_capacity=1, use_rts=False)
    x = steer(layer, tokens(8), [0] * 8)
    log.warn_once.cache_clear()
    for _ in range(50):
        layer(x)
    with pytest.warns(RuntimeWarning, match="drops more than"):
        stats = routing_stats(layer)[""]
    assert (stats.load, stats.rank_load, stats.dropped) == ([400, 0, 0, 0], [100], 0.75)
