"""Decoding ranks that are in different layers raise, and an interrupted step does not spoil the next."""

import contextlib
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ds_moe_npu import decoding
from tests.decode.cases import SHARED_MEMORY
from tests.decode.test_layers import decoded, generating, layer_of
from tests.support.layers import rank, tokens


def _other_layers(transport):
    layers, x = nn.ModuleList([layer_of(), layer_of()]), tokens(3)
    with generating(transport):
        with pytest.raises(ValueError, match="the ranks disagree on which layer they are in"), decoding(layers, 3):
            layers[rank()](x)
        assert decoded(layers[0], x).startswith(f"decode buffer over {transport}")


def test_ranks_in_different_layers_raise(ranks, transport):
    ranks(2, _other_layers, transport)


def _interrupted_between_layers(transport):
    layer, x = layer_of(num_experts=6), tokens(3)

    def two_layers(interrupted):
        layer(x)
        if interrupted:
            raise KeyboardInterrupt
        layer(x)

    with generating(transport):
        for culprits in ([0], [2], [0, 1], [0, 1, 2]):
            with pytest.raises(KeyboardInterrupt if rank() in culprits else RuntimeError), decoding(layer, 3):
                two_layers(rank() in culprits)
            assert decoded(layer, x).startswith(f"decode buffer over {transport}")


def test_step_after_one_that_some_ranks_left_between_layers_works(ranks, transport):
    ranks(3, _interrupted_between_layers, transport)


@contextlib.contextmanager
def interrupted_soon():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt):
        yield
    signal.signal(signal.SIGALRM, previous)


def _interrupted_while_waiting():
    layer, x = layer_of(), tokens(3)

    def rank_1_is_late():
        if rank() == 1:
            dist.barrier()
            layer(x)
        with interrupted_soon():
            layer(x)
        dist.barrier()
        raise KeyboardInterrupt

    with generating(SHARED_MEMORY):
        decoded(layer, x)
        if rank() == 0:
            with interrupted_soon(), decoding(layer, 3):
                pytest.fail("rank 1 has not come")
        dist.barrier()
        assert decoded(layer, x) == "decode buffer over shared memory"

        with pytest.raises(RuntimeError if rank() else KeyboardInterrupt), decoding(layer, 3):
            rank_1_is_late()
        assert decoded(layer, x) == "decode buffer over shared memory"


def test_step_after_one_that_was_interrupted_as_it_waited_works(ranks):
    ranks(2, _interrupted_while_waiting)


def _infinite_token(transport):
    layer, x = layer_of(), tokens(5)
    layer.deepspeed_moe.gate.wg.weight.data[:, 0] = torch.tensor([1.0, -1, -1, -1])
    x[4, 0] = torch.inf
    with generating(transport):
        expected = layer(x)[0]
        with decoding(layer, 5):
            torch.testing.assert_close(layer(x)[0][:4], expected[:4])


def test_token_with_an_infinity_leaves_the_others_right(ranks, transport):
    ranks(2, _infinite_token, transport)
