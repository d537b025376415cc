"""Getting tokens to their experts and back: the plan, and the schedules that carry it out."""

from ds_moe_npu.dispatch.agreement import errors_shared
from ds_moe_npu.dispatch.batch import Batch, LocalExperts
from ds_moe_npu.dispatch.core import ExpertParallel, cores
from ds_moe_npu.dispatch.link import Link
from ds_moe_npu.dispatch.placement import ExpertPlacement
from ds_moe_npu.dispatch.schedule import Outcome, predict, run

__all__ = [
    "Batch",
    "ExpertParallel",
    "ExpertPlacement",
    "Link",
    "LocalExperts",
    "Outcome",
    "cores",
    "errors_shared",
    "predict",
    "run",
]
