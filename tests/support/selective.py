"""Selective activation checkpointing, with a policy that saves all that the manual allows."""

import functools
import re
from unittest import mock

from torch.utils.checkpoint import DefaultDeviceType, checkpoint, create_selective_checkpoint_contexts

from tests.support.layers import assert_same, step


def _saves(_context, operator, *_args, **_kwargs):
    writes = operator._schema.is_mutable or operator.namespace == "c10d"
    return not (writes or operator.is_view or re.search("empty|zeros", operator.__name__))


def selectively(region, x):
    contexts = functools.partial(create_selective_checkpoint_contexts, _saves)
    with mock.patch.object(DefaultDeviceType, "get_device_type", return_value=x.device.type):  # else torch_npu's
        return checkpoint(region, x, use_reentrant=False, context_fn=contexts)


def assert_same_when_checkpointed(layer, x):
    """The region has the layer twice, since a saved result that is out of place goes to a later operator."""

    def region(x):
        output, first, _ = layer(x)
        output, second, counts = layer(x + output.tanh() / 8)
        return output.tanh(), first + second, counts

    call = functools.partial(selectively, region)
    earliest = step(layer, x, call=call)  # a layer does some things in its first pass alone
    expected = step(layer, x, call=region)
    assert_same(earliest, expected, tolerance=0)
    assert_same(step(layer, x, call=call), expected, tolerance=0)
