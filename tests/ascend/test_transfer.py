import weakref
from unittest import mock

import torch

from ds_moe_npu.dispatch.group import Transfer


def test_rows_that_leave_live_until_the_wait():
    """HCCL's work holds them only weakly. If they are gone by then, their memory is not reused for a long time."""
    leaving = torch.ones(2, 3)
    reference, transfer = weakref.ref(leaving), Transfer(None, mock.Mock(), leaving, torch.empty(0))
    del leaving
    assert reference() is not None
    transfer.wait()
    assert reference() is None
