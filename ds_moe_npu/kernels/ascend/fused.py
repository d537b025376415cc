"""`npu_alltoallv_gmm` and `npu_gmm_alltoallv`, and the limits within which they run."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_moe_npu.kernels.ascend import hardware
from ds_moe_npu.kernels.ascend.matmul import MAX_WIDTH, dense
from ds_moe_npu.kernels.interface import Counts, FusedExchange, Product
from ds_moe_npu.utils.private import TORCH

_GROUP_SIZES = {"A3": (8, 16, 32, 64), "950": (2, 4, 8, 16, 32, 64)}
_MAX_LOCAL_EXPERTS, _MAX_EXPERTS = 32, 256
_MAX_ROWS = 52_428_799
_MAX_SHARED_WIDTH = 12288
_MIB = 1 << 20


class AscendFusedExchange(FusedExchange):
    def exists(self) -> bool:
        return hardware.family() in _GROUP_SIZES

    def refusal(self, ranks: int, local_experts: int, dtype: torch.dtype, widths: tuple[int, ...]) -> str:
        sizes = _GROUP_SIZES.get(hardware.family() or "")
        if sizes is None:
            chip = hardware.soc_name() or "unknown chip"
            return f"the fused operators need an Atlas A3 or a 950, and this is an {chip}"
        if ranks not in sizes:
            return f"the fused operators need a group of {', '.join(map(str, sizes))} ranks, not {ranks}"
        if dtype not in (torch.bfloat16, torch.float16):
            return f"the fused operators need bf16 or fp16, not {dtype}"
        if local_experts > _MAX_LOCAL_EXPERTS or local_experts * ranks > _MAX_EXPERTS:
            return f"the fused operators take at most {_MAX_LOCAL_EXPERTS} experts per rank and {_MAX_EXPERTS} in all"
        if not 1 < min(widths) <= max(widths) <= MAX_WIDTH:
            return f"the fused operators take matrix sides of 2 to {MAX_WIDTH}"
        return ""

    def release(self) -> int:
        return hardware.release_index()

    def volume_refusal(self, release: int, ranks: int, fewest_rows: int, most_rows: int, row_bytes: list[int]) -> str:
        least_mib, most_mib = hardware.RELEASES[release].fused_mib
        least = max(math.ceil(least_mib * _MIB / min(row_bytes)), 1)
        most = int(min(most_mib * _MIB / max(row_bytes), _MAX_ROWS // ranks))
        if least <= fewest_rows and most_rows <= most:
            return ""
        # Without the step's own figures, so that it is logged once.
        name = hardware.RELEASES[release].name
        return f"at these widths the fused operators of CANN {name} need {least} to {most} rows for every peer"

    def exchange_then_matmul(
        self, group: dist.ProcessGroup, counts: Counts, routed: Product, shared: Product | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        operator, inside = torch.ops.npu.npu_alltoallv_gmm, _shared_arguments(shared, counts)
        output, shared_output, rows = _call(
            operator, group, routed, counts.source, counts.expert, permute_out_flag=True, **inside
        )
        return output, shared_output if inside or shared is None else shared.plain(), rows

    def matmul_then_exchange(
        self, group: dist.ProcessGroup, counts: Counts, routed: Product, shared: Product | None
    ) -> tuple[Tensor, Tensor | None]:
        operator, inside = torch.ops.npu.npu_gmm_alltoallv, _shared_arguments(shared, counts)
        output, shared_output = _call(operator, group, routed, counts.expert, counts.source, **inside)
        return output, shared_output if inside or shared is None else shared.plain()


def _call(
    operator: Any,
    group: dist.ProcessGroup,
    routed: Product,
    sent: tuple[int, ...],
    received: tuple[int, ...],
    **keywords: Any,
) -> Any:
    weight, transposed = _stored(routed)
    name, ranks = communicator_name(group), dist.get_world_size(group)
    lists = list(sent), list(received)
    return operator(dense(routed.rows), weight, name, ranks, *lists, trans_gmm_weight=transposed, **keywords)


def _shared_arguments(shared: Product | None, counts: Counts) -> dict[str, Any]:
    """Empty if the operator would refuse the shared product. It is local, so each rank may decide for itself."""
    if shared is None or shared.rows.numel() == 0 or shared.weight.numel() == 0:
        return {}
    if not 2 <= sum(counts.source) // shared.rows.shape[0] <= 8 or max(shared.weight.shape) > _MAX_SHARED_WIDTH:
        return {}
    weight, transposed = _stored(shared)
    return {"mm_x": dense(shared.rows), "mm_weight": weight, "trans_mm_weight": transposed}


def _stored(product: Product) -> tuple[Tensor, bool]:
    """The weight as it lies in memory, and whether that is transposed. The operators go by the flag, not by strides."""
    weight = product.weight
    if not weight.is_contiguous() and weight.mT.is_contiguous():
        return weight.mT, not product.transposed
    return dense(weight), product.transposed


def communicator_name(group: dist.ProcessGroup) -> str:
    """All members call this, as it creates the communicator if the group has not communicated yet.

    The rank is the global one: early releases of torch_npu choose the device by it.
    """
    hccl = TORCH.get("_get_backend", group)(torch.device("npu"))
    return hccl.get_hccl_comm_name(dist.get_rank(), init_comm=True)
