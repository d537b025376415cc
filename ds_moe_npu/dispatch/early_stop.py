"""Whether a recomputation needs the layer's output.

torch ends a recomputation as soon as it has all the tensors that the first pass saved. If nothing was saved after the
layer, the down projection and the combine can be left out. That can differ between the ranks: dropout, for one, saves
nothing on a rank without tokens. So the ranks compare, for all their checkpoints in one message, as backward begins.
"""

import weakref
from typing import Any

import numpy as np
import torch

from ds_moe_npu.dispatch.agreement import OPERATORS, Header, agree, gather_counts
from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.kernels.indices import to_device


class EarlyStop:
    """For one pass inside a checkpoint, whose `state` is torch's or DeepSpeed's. Only torch's can stop early."""

    def __init__(self, state: Any, ep_group: ExpertGroup | None, device: torch.device) -> None:
        self._state, self._group, self._device = weakref.ref(state), ep_group, device
        self._saved = -1  # how many tensors the checkpoint had when the pass ended
        self._on_all_ranks: bool | None = None
        if ep_group:
            ep_group.lockstep.early_stops.append(self)

    def end_pass(self) -> None:
        self._saved = len(getattr(self._state(), "weak_holders", ()))

    def applies(self) -> bool:
        """Whether the recomputation ends with this pass, on all ranks. The first call may be a collective."""
        if self._group is None:
            return self._applies_here()
        if self._on_all_ranks is None:
            self._compare(ExpertGroup(self._group.process_group, self._group.label))
        return bool(self._on_all_ranks)

    def _applies_here(self) -> bool:
        state = self._state()
        can_stop = getattr(state, "early_stop", False) and getattr(state, "forward_completed", False)
        return bool(can_stop) and len(getattr(state, "weak_holders", ())) == self._saved

    def _compare(self, ep_group: ExpertGroup) -> None:
        undecided, self._on_all_ranks = list(ep_group.lockstep.early_stops), False
        ep_group.lockstep.early_stops.clear()
        mine = to_device(np.array([each._applies_here() for each in undecided], np.int32), self._device)
        header = Header(operator=OPERATORS.index("the backward pass of a checkpoint"), layer=len(undecided))
        headers, table = gather_counts(ep_group, header, mine)
        agree(ep_group, headers)
        for each, applies in zip(undecided, table.all(axis=0).tolist(), strict=True):
            each._on_all_ranks = applies
