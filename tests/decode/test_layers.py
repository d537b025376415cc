"""Layers inside `decoding`, against the same layers outside it."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import groups
from torch import nn
from torch.utils.checkpoint import checkpoint

from ds_moe_npu import decoding
from ds_moe_npu.decode import layers as step
from ds_moe_npu.decode.exchange import Exchange
from ds_moe_npu.dispatch import ExpertGroup
from ds_moe_npu.utils import log
from tests.decode.cases import DISTRIBUTED, SHARED_MEMORY, on_transport
from tests.support.layers import HIDDEN, PLAIN, Clamped, Gated, build, rank, tokens, two_layer

SECTION = {"decode": {"max_tokens_per_rank": 8}}


@contextlib.contextmanager
def generating(transport):
    """Layers use torch.distributed's transport too, as the one does in which shared memory fails."""
    step._exchanges.clear()
    with on_transport(transport), mock.patch.object(Exchange, "refusal", return_value=""), torch.no_grad():
        yield


@contextlib.contextmanager
def fallbacks():
    """Yields a list, which afterwards holds what has been logged about the decode buffer."""
    messages = []
    with mock.patch.object(log, "_logged", set()), mock.patch.object(log.logger, "warning") as warning:
        yield messages
    messages += [message for (message,), _ in warning.call_args_list if "decod" in message]


def layer_of(section=SECTION, **arguments):
    return build(section=section, **{"ep_size": dist.get_world_size(), "k": 2, **PLAIN, **arguments}).eval()


def schedule_of(layer):
    return layer.explain().rpartition("schedule: ")[2]


def decoded(layer, x, *mask, tolerance=1e-5):
    """One step. Returns the schedule that ran, once its results have been compared with the ordinary ones."""
    with decoding(layer, len(x)):
        actual = layer(x, *mask)
    schedule, expected = schedule_of(layer), layer(x, *mask)
    scale = float(expected[0].abs().max()) if len(x) else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)
    return schedule


def _forms(transport):
    count = [5, 0, 8, 1][rank()]
    x, experts = tokens(count), {"num_experts": 12}
    with generating(transport):
        seen = {
            decoded(layer_of(**experts), x),
            decoded(layer_of(**experts), x[:0]),
            decoded(layer_of(**experts), x, torch.arange(count) % 3),
            decoded(layer_of(**experts, k=4, drop_tokens=True, min_capacity=1, eval_capacity_factor=0.5), x),
            decoded(layer_of(**experts, k=1, expert=two_layer, use_residual=True), x),
            decoded(layer_of(**experts, expert=Clamped, shared_mlp=Gated()), x),
            decoded(layer_of({**SECTION, "router": {"score": "sigmoid"}}, **experts), x),
            decoded(layer_of(**experts).bfloat16(), x.bfloat16(), tolerance=3e-2),
        }
        with torch.autocast("cpu"):
            seen |= {decoded(layer_of(**experts, expert=expert), x, tolerance=3e-2) for expert in (Gated, Clamped)}
        int8 = decoded(layer_of({"decode": {"quantize": True}}, **experts), x, tolerance=3e-2)
    assert int8.startswith(f"decode buffer over {transport}, int8")
    return seen


@pytest.mark.parametrize("world", [2, 3])
def test_every_form_of_layer_gives_its_ordinary_results(ranks, transport, world):
    for (schedule,) in ranks(world, _forms, transport):
        assert schedule.startswith(f"decode buffer over {transport}")
        assert ("not all on one host" in schedule) == (transport == DISTRIBUTED)


def _reasons(transport):
    layer, x, odd = layer_of(), tokens(3), rank() == 1
    with generating(transport), fallbacks() as logged:
        assert decoded(layer, x).startswith("decode buffer")
        reasons = [
            decoded(layer, tokens(9 if odd else 1)),
            decoded(layer_of({}), x),
            decoded(layer_of({} if odd else SECTION), x),
            decoded(layer_of().train(), x),
            decoded(layer_of().train(odd), x),
        ]
        reasons.append(decoded(layer_of({**SECTION, "backend": "torch"}).double(), x.double()))
        layer.requires_grad_(False)
        for enabled in (True, odd):
            with torch.set_grad_enabled(enabled):
                reasons.append(decoded(layer, x))
        assert decoded(layer, x).startswith(f"decode buffer over {transport}")
    return reasons, logged


def test_all_ranks_take_the_ordinary_schedule_together_and_say_why(ranks, transport):
    expected = [
        "rank 1 has 9 tokens, and moe_npu.decode.max_tokens_per_rank is 8",
        "the moe_npu section has no 'decode'",
        "the ranks differ in moe_npu.decode",
        "the layer is in training mode",
        "the ranks differ in training mode",
        "it does not carry torch.float64",
        "it needs eval() and torch.no_grad()",
        "the ranks differ in training mode, gradient mode",
    ]
    for reasons, logged in ranks(2, _reasons, transport):
        for reason, wanted in zip(reasons, expected, strict=True):
            assert reason.startswith(f"pipelined all-to-all (no decode buffer: {wanted}")
            assert sum(wanted in message for message in logged) == 1


def _no_grad_inside():
    step._exchanges.clear()
    layer = layer_of()
    with decoding(layer, 3), torch.no_grad():
        layer(tokens(3))
    plain = layer_of({**SECTION, "backend": "torch"})
    with torch.no_grad():
        return schedule_of(layer), decoded(plain, tokens(3))


def test_no_grad_may_come_second_and_the_torch_back_end_needs_no_extension(ranks):
    for schedule, plain in ranks(2, _no_grad_inside):
        assert schedule == "decode buffer over shared memory"
        assert "(no decode buffer: it would run over torch.distributed (moe_npu.backend is 'torch')" in plain


def _between_hosts():
    step._exchanges.clear()
    layer = layer_of()
    with on_transport(DISTRIBUTED), torch.no_grad(), fallbacks() as logged:
        schedules = [decoded(layer, tokens(3)) for _ in range(2)]
    return schedules[-1], logged


def test_layers_take_the_ordinary_schedule_where_the_buffer_would_be_slower(ranks):
    for schedule, (message,) in ranks(2, _between_hosts):
        assert schedule.startswith("pipelined all-to-all (no decode buffer: it would run over torch.distributed (")
        assert "where the ordinary schedule is faster" in message


def _checkpointed():
    layer, gradients = layer_of().train(), []
    for context in (decoding(layer, 4), contextlib.nullcontext()):
        x = tokens(4).requires_grad_()
        with context:
            output = checkpoint(lambda x: layer(x)[0], x, use_reentrant=True)
            assert not schedule_of(layer).startswith("decode buffer")
            output.sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def test_reentrant_checkpointing_stays_off_the_buffer(ranks):
    ranks(2, _checkpointed)


def _stack():
    layers = nn.ModuleList(
        [
            layer_of(),
            layer_of(num_experts=8, k=3, hidden=4 * HIDDEN, expert=lambda: Gated(4 * HIDDEN)),
            layer_of(ep_size=2),
            layer_of({"decode": {"max_tokens_per_rank": 2}}),
            layer_of(ep_size=1),
            layer_of(),
        ]
    )
    x = tokens(rank())
    inputs = [x.repeat(1, 4) if index == 1 else x for index in range(len(layers))]
    with generating(SHARED_MEMORY):
        expected = [layer(given)[0] for layer, given in zip(layers, inputs, strict=True)]
        with decoding(layers, len(x)):
            actual = [layer(given)[0] for layer, given in zip(layers, inputs, strict=True)]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        schedules = [schedule_of(layer).split()[0] for layer in layers]

        # Once the windows are open, a step does not use torch.distributed at all.
        with mock.patch.multiple(ExpertGroup, gather=None, exchange=None), decoding(layers, len(x)):
            for index in (0, 1, 2, 5):
                layers[index](inputs[index])
    return schedules, len(step._exchanges)


def test_layers_of_different_sizes_share_one_buffer_for_each_group(ranks):
    assert ranks(4, _stack) == [(["decode", "decode", "decode", "pipelined", "local", "decode"], 2)] * 4


class Slices:
    """Tensor-parallel slices of two ranks."""

    def __init__(self):
        self.slice = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank() // 2]
        self.replicas = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank() % 2]

    def get_model_parallel_group(self):
        return self.slice

    def get_model_parallel_world_size(self):
        return 2

    def get_model_parallel_rank(self):
        return rank() % 2

    def get_data_parallel_group(self):
        return self.replicas

    def get_data_parallel_world_size(self):
        return 2

    def get_data_parallel_rank(self):
        return rank() // 2


def _tensor_parallel():
    groups.mpu = Slices()
    with generating(SHARED_MEMORY):
        return decoded(layer_of(), tokens([5, 1][rank() // 2], seed=rank() // 2))


def test_tensor_parallel_ranks_decode_their_shares(ranks):
    assert ranks(4, _tensor_parallel) == ["decode buffer over shared memory"] * 4


def _failures(transport):
    layer, x, odd = layer_of(), tokens(3), rank() == 1
    looped = layer_of(expert=Clamped, k=4)

    def both_raise(own, others, call, model=layer, announced=3):
        with pytest.raises(Exception, match=own if odd else others), decoding(model, announced):
            call()
        assert decoded(layer, x).startswith("decode buffer")

    def failing_experts():
        with mock.patch.object(Clamped, "forward", side_effect=KeyError("oh")) if odd else contextlib.nullcontext():
            looped(x)

    def with_gradients():
        with torch.set_grad_enabled(odd):
            layer(x)

    failed = r"MoE layer \d+: .*rank 1 (has )?failed on its input"
    with generating(transport):
        both_raise("hidden_size is 8", failed, lambda: layer(x[:, : HIDDEN - odd]))
        both_raise("hidden_size is 8", "hidden_size is 8", lambda: layer(x[:, 1:]))
        both_raise("the weights are torch.float32", failed, lambda: layer(x.half() if odd else x))
        both_raise(r"has 4 tokens, but decoding\(\) was told of 3", failed, lambda: layer(tokens(3 + odd)))
        both_raise("num_tokens is -1", "rank 1 failed", lambda: None, announced=-1 if odd else 3)
        both_raise("oh", failed, failing_experts, looped)
        both_raise("rank 0 is dispatching|the ranks disagree", "has left the decode path", with_gradients)
        with decoding(layer, 3), pytest.raises(RuntimeError, match="already active"), decoding(layer, 3):
            pass


def test_failure_on_one_rank_raises_on_all_and_the_next_step_works(ranks, transport):
    ranks(2, _failures, transport)


def test_model_without_other_ranks_runs_as_usual():
    layer, x = build(section=SECTION).eval(), tokens(3)
    with torch.no_grad(), decoding(layer, 3):
        inside = layer(x)[0]
    assert torch.equal(inside, layer(x)[0])
    assert schedule_of(layer).startswith("local")
