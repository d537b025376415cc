"""The dispatcher: getting tokens to their experts and back.

Read these in order. They are one pass:

1. `dispatcher.py` checks the arguments, and makes a `Batch` of them.
2. `counts.py` exchanges the token counts, and `choice.py` makes a `Plan` from them.
3. `pipeline.py`, the usual schedule, runs the plan. `exchange.py` has its all-to-alls, and `kernels` its arithmetic.
"""

from ds_moe_npu.dispatch.agreement import ErrorsShared
from ds_moe_npu.dispatch.batch import Batch, LocalExperts
from ds_moe_npu.dispatch.choice import choose_plan
from ds_moe_npu.dispatch.dispatcher import Dispatcher, dispatchers
from ds_moe_npu.dispatch.group import ExpertGroup, ExpertPlacement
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
