"""The two operators with an all-to-all inside the grouped matmul. The rows really travel, over gloo."""

import torch
import torch.distributed as dist

from tests.ascend.models import hccl
from tests.ascend.models.registry import before, model, require

MIB = 1 << 20


def _check(x, weight, hcom, ranks, send_counts, recv_counts, trans_gmm_weight):
    group = hccl.group_named(hcom)
    require(ranks == dist.get_world_size(group) and ranks in (8, 16, 32, 64), "8, 16, 32 or 64 ranks")
    require(x.dtype == weight.dtype and x.dtype in (torch.bfloat16, torch.float16), "bf16 or fp16 on both sides")
    require(x.is_contiguous() and weight.is_contiguous(), "transposition is given by the flag")
    weight = weight.mT if trans_gmm_weight else weight
    require(len(weight) <= 32 and ranks * len(weight) <= 256, "at most 32 experts per rank and 256 in all")
    require(len(send_counts) == len(recv_counts) == ranks * len(weight), "one count per peer and local expert")
    require(x.shape == (sum(send_counts), weight.shape[1]) and max(weight.shape[1:]) < 65536, "x does not fit")
    require(sum(send_counts) > 0 and sum(recv_counts) > 0, "both sides need rows")
    sent, received = torch.tensor(send_counts).view(ranks, -1), torch.tensor(recv_counts).view(ranks, -1)
    # By the width of x, even where it is the product that travels.
    volumes = torch.cat([sent.sum(1), received.sum(1)]) * x.shape[1] * x.element_size()
    require(not before("9.0.0") or volumes.min() >= 2 * MIB, "every peer's share is at least 2 MiB")
    require(not before("8.5.0") or volumes.max() <= 100 * MIB, "every peer's share is at most 100 MiB")
    return group, weight, sent, received


def _exchange(rows, group, sent, received):
    output = rows.new_empty(int(received.sum()), rows.shape[1])
    dist.all_to_all_single(output, rows, received.sum(1).tolist(), sent.sum(1).tolist(), group)
    return output


def _regroup(rows, counts):
    """Blocks that lie in the order of `counts`, put into the order of its transpose."""
    blocks, (height, width) = rows.split(counts.flatten().tolist()), counts.shape
    return torch.cat([blocks[row * width + column] for column in range(width) for row in range(height)])


def _grouped(rows, weight, counts):
    return torch.cat([part @ matrix for part, matrix in zip(rows.split(counts.sum(0).tolist()), weight, strict=True)])


def _shared(source_rows, mm_x=None, mm_weight=None, trans_mm_weight=False):
    if mm_x is None:
        return None
    require(mm_x.shape[1] <= 12288 and 2 <= source_rows // len(mm_x) <= 8, "the shared product is out of range")
    require(mm_x.is_contiguous() and mm_weight.is_contiguous(), "transposition is given by the flag")
    return mm_x @ (mm_weight.t() if trans_mm_weight else mm_weight)


@model("npu_alltoallv_gmm", chips=("A3",))
def alltoallv_gmm(x, weight, *call, trans_gmm_weight=False, permute_out_flag=False, **shared):
    group, weight, sent, received = _check(x, weight, *call, trans_gmm_weight)
    rows = _regroup(_exchange(x, group, sent, received), received)
    return _grouped(rows, weight, received), _shared(len(x), **shared), rows if permute_out_flag else None


@model("npu_gmm_alltoallv", chips=("A3",))
def gmm_alltoallv(x, weight, *call, trans_gmm_weight=False, **shared):
    group, weight, sent, received = _check(x, weight, *call, trans_gmm_weight)
    output = _exchange(_regroup(_grouped(x, weight, sent), sent.t()), group, sent, received)
    return output, _shared(len(output), **shared)
