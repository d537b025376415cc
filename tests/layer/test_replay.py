"""Recording and replaying the routes of `NPUMoE`, and how long a replay lasts."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import deepspeed
import pytest
import torch
from deepspeed.moe.layer import MoE
from torch import nn
from torch.utils.checkpoint import checkpoint

from ds_moe_npu import recording_routes, replaying_routes
from tests.oldest.recording import deepspeed_at_most
from tests.support import accelerator
from tests.support.layers import PLAIN, assert_same, build, experts_of, rank, step, tokens
from tests.support.training import Model

GATES = {
    "k 1": {"k": 1, **PLAIN},
    "k 2": {"k": 2, **PLAIN},
    "k 3": {"k": 3, **PLAIN},
    "router": {"k": 2, "section": {"router": {"normalize": True, "num_groups": 2, "top_groups": 1}}, **PLAIN},
}
DROPPING = {f"dropping, k {k}": {"k": k, "capacity_factor": 0.5, "min_capacity": 0} for k in (1, 2, 3)}
reentrant, non_reentrant = partial(checkpoint, use_reentrant=True), partial(checkpoint, use_reentrant=False)
WRAPS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "deepspeed": lambda layer, x: deepspeed.checkpointing.checkpoint(layer, x),
    "nested": lambda layer, x: reentrant(partial(reentrant, layer), x),
    "mixed": lambda layer, x: reentrant(partial(non_reentrant, layer), x),
}


def any_routes(count, layers, k, experts=4, seed=0):
    scores = torch.rand(count, layers, experts, generator=torch.Generator().manual_seed(seed + 100 * rank()))
    return scores.topk(k).indices.to(accelerator.device())


def hooks_on(model):
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_choice_hooks")
    return sum(len(vars(module).get(kind, ())) for module in model.modules() for kind in kinds)


@pytest.mark.parametrize("gate", GATES)
def test_tokens_go_to_the_given_experts_with_the_live_routers_weights(gate):
    layer, x = build(**GATES[gate]), tokens(9)
    ids = any_routes(9, 1, GATES[gate]["k"])

    def by_hand(x):
        weights = layer.deepspeed_moe.gate.wg(x).softmax(1).gather(1, ids[:, 0])
        weights = weights if gate == "k 1" else weights / weights.sum(1, keepdim=True)
        outputs = torch.stack([expert(x) for expert in experts_of(layer)], 1)
        chosen = outputs[torch.arange(9)[:, None], ids[:, 0]]
        return (chosen * weights[..., None]).sum(1), x.new_zeros(()), ids.flatten().bincount(minlength=4)

    with recording_routes(layer) as recorded, replaying_routes(layer, ids):
        found = step(layer, x, aux=0)
    assert_same({**found, "l_aux": torch.zeros(())}, step(layer, x, call=by_hand))
    assert recorded.ids.equal(ids)


@pytest.mark.parametrize("gate", GATES | DROPPING)
def test_replaying_a_pass_of_its_own_changes_nothing(gate):
    layer, x = build(**(GATES | DROPPING)[gate]), tokens(2, 9)
    with recording_routes(layer) as recorded:
        expected = step(layer, x)
    assert recorded.ids.flatten().bincount(minlength=4).tolist() == expected["counts"].tolist()
    with replaying_routes(layer, recorded.ids.unflatten(0, (2, 9)).short().cpu().numpy()):
        assert_same(step(layer, x), expected, tolerance=0)


def test_tokens_outside_the_mask_route_freely_whatever_their_ids():
    layer, x, ids = build(**GATES["k 2"]), tokens(2, 3), any_routes(6, 1, 2)
    mask = torch.tensor([[1, 0, 1], [0, 1, 1]])
    with recording_routes(layer) as free:
        layer(x)
    ids[1], ids[3] = 0, 99
    with replaying_routes(layer, ids, mask), recording_routes(layer) as recorded:
        layer(x)
    ids[[1, 3]] = free.ids[[1, 3]]
    assert recorded.ids.equal(ids)


def _gradients(wrap, twice):
    """Of two replayed passes and a free one, whose backward passes come late, twice, and inside another block."""
    model = Model(wrap=wrap, ep_size=2, **PLAIN).to(accelerator.device())
    for block in model.blocks:
        block.moe.set_deepspeed_parallelism()
    x, routes = tokens(6).requires_grad_(), [any_routes(6, 2, 2, seed=seed) for seed in range(2)]
    with recording_routes(model) as recorded:
        free = model.blocks(x).square().sum()
        with replaying_routes(model, routes[0]):
            first, second = (model.blocks(scale * x).square().sum() for scale in (1, 2))
        with replaying_routes(model, routes[1]):
            model.blocks(x).square().sum().backward()
            free.backward()
            first.backward()
        model.aux.clear()
        if twice:
            second.backward(retain_graph=True)
        second.backward()
    assert recorded.ids[6:].equal(torch.cat([routes[0], routes[0], routes[1]]))
    assert hooks_on(model) == 0  # though the losses still hold their graphs
    return {name: weight.grad for name, weight in model.named_parameters()}


def _recomputing(kind):
    twice = kind != "deepspeed"  # which frees its inputs in the first backward pass
    assert_same(_gradients(WRAPS[kind], twice), _gradients(None, twice))


@pytest.mark.parametrize("kind", WRAPS)
def test_recomputation_takes_the_routes_of_its_own_forward_pass(ranks, kind, device):
    if kind == "deepspeed" and device.type == "cpu" and deepspeed_at_most("0.16.9"):
        pytest.skip("the checkpoint function of DeepSpeed 0.16.9 opens a stream, which its CPU accelerator lacks")
    ranks(2, _recomputing, kind)


def test_nothing_stays_after_a_block_without_a_backward_pass():
    layer = build(**GATES["k 2"])
    with torch.no_grad(), recording_routes(layer), replaying_routes(layer, any_routes(3, 1, 2)):
        layer(tokens(3))
    assert hooks_on(layer) == 0
    assert copy.deepcopy(layer)(tokens(5))[0].equal(layer(tokens(5))[0])


def test_a_copy_that_is_made_meanwhile_routes_freely():
    layer, x = build(**GATES["k 2"]), tokens(9)
    free = layer(x)[0]
    with recording_routes(layer) as recorded, replaying_routes(layer, any_routes(9, 1, 2)):
        assert not layer(x)[0].equal(free)
        assert copy.deepcopy(layer)(x)[0].equal(free)
        assert pickle.loads(pickle.dumps(layer))(x)[0].equal(free)
    assert len(recorded.ids) == 9


def test_the_balancing_loss_alone_is_recomputed_with_its_routes():
    layer, x, ids = build(**GATES["k 2"]), tokens(9), any_routes(9, 1, 2)
    gradients = []
    for wrap in (non_reentrant, lambda function, x: function(x)):
        with replaying_routes(layer, ids):
            loss = wrap(lambda x: layer(x)[1].square(), x)
        gradients.append(torch.autograd.grad(loss, layer.deepspeed_moe.gate.wg.weight)[0])
    assert torch.equal(*gradients)


def test_a_recomputation_that_would_miss_its_routes_is_refused():
    layer, x, ids = build(**GATES["k 2"]).requires_grad_(False), tokens(9), any_routes(9, 1, 2)
    scale = torch.ones((), device=x.device, requires_grad=True)

    def scaled(x):
        return (scale * layer(x)[0]).sum()

    def inside(x):
        with replaying_routes(layer, ids):
            return scaled(x)

    with pytest.raises(RuntimeError, match="backward pass inside"), replaying_routes(layer, ids):
        non_reentrant(scaled, x)
    with replaying_routes(layer, ids):
        non_reentrant(scaled, x).backward()
        torch.testing.assert_close(scale.grad, scaled(x))
    with pytest.raises(RuntimeError, match="in the thread"), replaying_routes(layer, ids), ThreadPoolExecutor() as pool:
        pool.submit(layer, x).result()
    with pytest.raises(RuntimeError, match="around the checkpointed function"):
        reentrant(inside, x.requires_grad_()).backward()


BAD = {
    "floats": (lambda ids: (ids.float(),), "should be integers"),
    "no layer axis": (lambda ids: (ids[:, 0],), r"should be \[tokens, 1, K\]"),
    "dense layers counted": (lambda ids: (ids.repeat(1, 2, 1),), "counted the dense layers"),
    "a token short": (lambda ids: (ids[:-1],), "has 5 tokens with 2 experts each, but .* routes 6 tokens"),
    "another k": (lambda ids: (ids[..., :1],), "with 1 experts each, but .* to 2 each"),
    "too high": (lambda ids: (ids + 4,), "token 0 in MoE layer 0 .* range is 0 to 3"),
    "negative": (lambda ids: (ids - 4,), "range is 0 to 3"),
    "padded with zeros": (lambda ids: (ids.index_fill(0, ids.new_tensor([4]), 0),), "token 4 .* twice.* mask"),
    "transposed": (lambda ids: (ids.view(3, 2, 1, 2),), r"has \[3, 2\] tokens, but .* as \[2, 3\]"),
    "a short mask": (lambda ids: (ids, [1, 1]), r"mask has shape \[2\]"),
    "a transposed mask": (lambda ids: (ids.view(2, 3, 1, 2), torch.ones(3, 2)), r"mask has shape \[3, 2\]"),
}


def _bad_on_rank_1():
    layer, x, ids = build(ep_size=2, **GATES["k 2"]), tokens(2, 3), any_routes(6, 1, 2)
    expected = step(layer, x)
    for spoil, message in BAD.values():
        raises = pytest.raises((ValueError, TypeError), match=message) if rank() else pytest.raises(RuntimeError)
        with raises, replaying_routes(layer, *(spoil(ids) if rank() else (ids,))):
            layer(x)
        assert_same(step(layer, x), expected)


def test_bad_routes_on_one_rank_raise_on_all_and_the_job_goes_on(ranks):
    ranks(2, _bad_on_rank_1)


def test_what_would_record_or_replay_nothing_is_refused():
    layer, ids = build(**GATES["k 2"]), any_routes(3, 1, 2)
    for model, message in [(nn.Linear(1, 1), "has no MoE layer"), (build(MoE), "Convert it"), (None, "nn.Module")]:
        with pytest.raises((TypeError, ValueError), match=message), recording_routes(model):
            pass
    with pytest.raises(RuntimeError, match="nothing was replayed"), replaying_routes(layer, ids):
        pass
    with pytest.raises(RuntimeError, match="already active"), contextlib.ExitStack() as stack:  # noqa: PT012
        stack.enter_context(replaying_routes(layer, ids))
        stack.enter_context(replaying_routes(nn.Sequential(layer), ids))
    both = nn.ModuleList([layer, build(**GATES["k 3"])])
    with recording_routes(both) as recorded:
        layer(tokens(3))
        with pytest.raises(RuntimeError, match="'1' did not run"):
            _ = recorded.ids
        both[1](tokens(3))
    with pytest.raises(RuntimeError, match=r"\[3, 2\] in '0' and \[3, 3\] in '1'"):
        _ = recorded.ids
