"""Selective activation checkpointing, with a policy that saves all that the manual allows."""

import functools
import re
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    DefaultDeviceType,
    checkpoint,
    create_selective_checkpoint_contexts,
    set_checkpoint_early_stop,
)

from tests.support.layers import assert_same, step


def _saves(_context, operator, *_args, **_kwargs):
    writes = operator._schema.is_mutable or operator.namespace == "c10d"
    return not (writes or operator.is_view or re.search("empty|zeros", operator.__name__))


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.saveable = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.saveable += [operator] * _saves(None, operator)
        return operator(*args, **(kwargs or {}))


def selectively(region, x):
    """A saved result that is out of place need not show in the values, so the two passes' operators are compared."""
    passes = []

    def watched(x):
        with _Operators() as operators:
            result = region(x)
        passes.append(operators.saveable)
        assert passes[-1] == passes[0]
        return result

    contexts = functools.partial(create_selective_checkpoint_contexts, _saves)
    on_this_device = mock.patch.object(DefaultDeviceType, "get_device_type", return_value=x.device.type)
    with on_this_device, set_checkpoint_early_stop(False):  # torch_npu makes the default device its own
        return checkpoint(watched, x, use_reentrant=False, context_fn=contexts)


def assert_same_when_checkpointed(layer, x):
    def region(x):
        output, first, _ = layer(x)
        output, second, counts = layer(x + output.tanh() / 8)
        return output.tanh(), first + second, counts

    call = functools.partial(selectively, region)
    earliest = step(layer, x, call=call)  # a layer does some things in its first pass alone
    expected = step(layer, x, call=region)
    assert_same(earliest, expected, tolerance=0)
    assert_same(step(layer, x, call=call), expected, tolerance=0)
