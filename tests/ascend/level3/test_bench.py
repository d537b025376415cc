"""The benchmark's workload, implementations and value check, on the device."""

import pytest
import torch
import torch.distributed as dist

from ds_moe_npu.cli.bench import baselines, measure
from ds_moe_npu.cli.bench.baselines import vendor_sequence
from ds_moe_npu.cli.bench.cases import OURS, VENDOR, Case, Shape
from ds_moe_npu.cli.bench.measure import _first_step
from ds_moe_npu.cli.bench.workload import Workload
from tests.ascend.level3.device import computing, watching
from tests.support import accelerator


@computing
def _agreement():
    case = Case("tiny", Shape(tokens=12, hidden=32, width=16, experts=4, k=2), ranks=dist.get_world_size())
    workload = Workload.make(case, accelerator.device(), dist.get_rank())
    expected = measure.reference(workload)

    def agrees(layer):
        difference = measure.largest_difference(_first_step(layer, workload)[0], expected)
        return difference.item() <= measure.TOLERANCE[case.dtype]

    ours, vendor = (baselines.build(name, workload) for name in (OURS, VENDOR))
    right = agrees(ours), agrees(vendor)
    vendor.down_proj.data[0].mul_(1.25)
    return *right, agrees(vendor)


@computing
def test_the_vendors_sequence_never_waits_on_one_rank():
    case = Case("tiny", Shape(tokens=12, hidden=32, width=16, experts=4, k=2))
    workload = Workload.make(case, accelerator.device(), 0)
    vendor = baselines.build(VENDOR, workload)
    ids = torch.arange(24).remainder(4).view(12, 2).to(accelerator.device())
    tokens, weights = (torch.ones(12, width).to(ids.device, vendor.down_proj.dtype) for width in (32, 2))
    with watching() as seen:
        output = vendor_sequence(tokens, ids, weights, vendor.gate_up_proj, vendor.down_proj)
        output.backward(tokens)
    assert seen.launches
    assert seen.waits == []


@pytest.mark.parametrize("world", [1, 2])
def test_check_passes_right_implementations_and_fails_one_with_a_wrong_expert(ranks, world):
    assert ranks(world, _agreement) == [(True, True, False)] * world
