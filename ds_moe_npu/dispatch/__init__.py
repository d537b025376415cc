"""Getting tokens to their experts and back. Start at `dispatcher.py`; `pipeline.py` is the usual schedule."""

from ds_moe_npu.dispatch.agreement import ErrorsShared
from ds_moe_npu.dispatch.batch import Batch, LocalExperts
from ds_moe_npu.dispatch.choice import choose_plan
from ds_moe_npu.dispatch.dispatcher import Dispatcher, dispatchers
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.dispatch.placement import ExpertPlacement
from ds_moe_npu.dispatch.plan import DispatchInfo, Plan

__all__ = [
    "Batch",
    "DispatchInfo",
    "Dispatcher",
    "ErrorsShared",
    "ExpertGroup",
    "ExpertPlacement",
    "LocalExperts",
    "Plan",
    "choose_plan",
    "dispatchers",
]
