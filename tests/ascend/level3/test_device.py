"""The stand-in device sees what the other tests rule out."""

import pytest
import torch
import torch_npu

from tests.ascend.level3.device import computing, watching


@computing
def test_operator_is_launched_and_gives_its_value():
    x = torch.arange(6.0).view(2, 3).npu()
    with watching() as seen:
        x[:, 1:].mul_(x[:, :1])
    assert (seen.launches, seen.waits, seen.legacy) == (["aclnnInplaceMul"], [], [])
    assert x.tolist() == [[0, 0, 0], [3, 12, 15]]


@pytest.mark.parametrize(
    ("operator", "call"),
    [
        ("_local_scalar_dense", lambda x: x[0].item()),
        ("_to_copy", lambda x: x.cpu()),
        ("_to_copy", lambda x: torch.ones(2).to(x.device, non_blocking=True)),
        ("no operator", lambda x: torch.npu.synchronize()),
        ("special_bessel_j0", torch.special.bessel_j0),
    ],
    ids=["item", "copy to the host", "copy from unpinned memory", "synchronize", "fall back to the CPU"],
)
@computing
def test_wait_is_seen(operator, call):
    x = torch.ones(2).npu()
    with watching() as seen:
        call(x)
    assert set(seen.waits) == {operator}


def test_legacy_launch_is_seen():
    x = torch.ones(2, 3).npu()
    with watching() as seen:
        torch_npu.npu_transpose(x, [1, 0])
    assert seen.legacy == ["legacy:Transpose"]


@computing
def test_cpu_tensor_among_the_device_s_is_refused():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2).npu() + torch.ones(2)
