"""Noticing that a recomputation's router has chosen other experts than in the first pass.

The recomputation goes by the first pass's plan, so the router's gradient would be wrong. The ids are compared on the
device. One rank learns the result before the optimizer steps. The ranks of a group learn it together, in one message at
the end of the backward pass.
"""

import contextlib
import functools

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Variable

from ds_moe_npu.dispatch.agreement import OPERATORS, Header, agree, gather_counts
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.deferred import when_on_host
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.dispatch.plan import Plan
from ds_moe_npu.dispatch.recomputation import ROUTING_CHANGED, graph_task
from ds_moe_npu.private import TORCH


def check_routes(batch: Batch, plan: Plan, label: str) -> None:
    """`plan` is that of the batch's first pass."""
    if batch.ids.shape != plan.ids.shape:
        raise RuntimeError(f"{label}: {ROUTING_CHANGED}")
    # Selective checkpointing must not see operators that its first pass did not run.
    with contextlib.nullcontext() if plan.reusable else TORCH.get("_disable_current_modes")():
        differs = (batch.ids != plan.ids).any().view(1)
    if plan.ep_group is None:
        when_on_host(differs, functools.partial(_raise_if, label))
        return
    lockstep, task = plan.ep_group.lockstep, graph_task()
    if task == -1:  # someone is looking at saved tensors, outside a backward pass
        _compare_notes(plan.ep_group, [(label, differs)])
        return
    if lockstep.recomputed[0] != task:
        lockstep.recomputed = task, []
        lockstep.note(0)  # so that the lockstep's own callback comes first
        callback = functools.partial(_compare_notes, plan.ep_group, lockstep.recomputed[1])
        TORCH.get("_execution_engine", Variable).queue_callback(callback)
    lockstep.recomputed[1].append((label, differs))


def _raise_if(label: str, differs: np.ndarray) -> None:
    if differs.any():
        raise RuntimeError(f"{label}: {ROUTING_CHANGED}")


def _compare_notes(ep_group: ExpertGroup, layers: list[tuple[str, Tensor]]) -> None:
    labels, flags = zip(*layers, strict=True)
    ep_group = ExpertGroup(ep_group.process_group, labels[0])
    header = Header(operator=OPERATORS.index("the end of a recomputed backward pass"), layer=len(labels))
    headers, table = gather_counts(ep_group, header, torch.cat(flags).int())
    agree(ep_group, headers)
    for label, differs in zip(labels, table.T, strict=True):
        if differs.any():
            raise RuntimeError(f"{label}, {ep_group.first(differs)}: {ROUTING_CHANGED}")
