"""What the ranks compare before any rows travel, in the forward pass and in its recomputation.

It starts with a header that describes the rank's call. All ranks see all headers, so they raise together, and choose
together everything that changes the collectives.

torch ends a recomputation as soon as it has all the tensors that the first pass saved. If nothing was saved after the
layer, the down projection and the combine can be left out. That can differ between the ranks: dropout, for one, saves
nothing on a rank without tokens. So the ranks compare, for all their checkpoints in one message, as backward begins.
"""

import contextlib
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.dispatch.group import ExpertGroup
from ds_moe_npu.dispatch.recomputation import reuses_plans
from ds_moe_npu.kernels.indices import constant_cache, to_device
from ds_moe_npu.utils.validation import FLOATS

# Messages of unequal length abort a rank, so their length cannot follow the number of experts, on which the ranks
# may disagree. Each group starts with a capacity of this many counts, and grows it on all ranks at once.
_FIRST_CAPACITY = 2048
_capacity: "weakref.WeakKeyDictionary[torch.distributed.ProcessGroup, int]" = weakref.WeakKeyDictionary()

OPERATORS = (
    "decoding",
    "opening the decode buffer",
    "an MoE layer",
    "all2all_grouped_matmul",
    "grouped_matmul_all2all",
    "the backward pass of a checkpoint",
    "the choice of the next forward pass",
)


class Header(NamedTuple):
    checksum: int = 0  # of the exchanges since the last message; filled in as it is sent
    failed: int = 0
    operator: int = 0  # an index into OPERATORS
    layer: int = 0
    experts: int = 0
    hidden: int = 0
    k: int = 0
    output_width: int = 0
    input_dtype: int = 0  # an index into FLOATS
    output_dtype: int = 0
    grad_enabled: int = 0
    needs_grad: int = 0
    recall: int = 0  # a `Recall`
    grouped: int = 0
    overlap: int = 0
    host: int = 0  # a checksum of its name
    chunks: int = 0  # as set, or 0
    chunks_on_one_host: int = 0  # the most that the back end would have
    chunks_between_hosts: int = 0
    fusable: int = 0
    release: int = 0  # of the fused operators
    spare_experts: int = 0
    min_loan: int = 0  # in rows
    experts_checksum: int = 0  # of what the experts are like, in a message that follows loans


_NAMES = {"operator": OPERATORS, "input_dtype": FLOATS, "output_dtype": FLOATS}
_MUST_AGREE = {
    "operator": "what they are running",
    "experts": "the number of experts",
    "hidden": "the hidden size",
    "k": "k",
    "output_width": "the width of the output",
    "input_dtype": "the dtype of the input",
    "output_dtype": "the dtype that the experts compute in",
    "chunks": "moe_npu.chunks (0: not set)",
    "spare_experts": "moe_npu.spare_experts",
    "layer": "which layer they are in",
}


class Agreement(NamedTuple):
    least: Header  # each field's minimum over the ranks
    most: Header  # and its maximum

    @property
    def needs_grad(self) -> bool:
        """On any rank."""
        return bool(self.most.needs_grad)


def anchor(needs_grad: bool) -> Tensor:
    """An input that puts a node into the graph on every rank if it is on any, as its backward is a collective."""
    return torch.empty(0, requires_grad=needs_grad)


def gather_counts(
    ep_group: ExpertGroup, header: Header, counts: Tensor, capacity: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """All ranks' headers [W, fields] and int32 `counts` [W, n], on the host. Trust the counts after `agree` only.

    `capacity` is for a message whose n all ranks know from an earlier one. It leaves the group's capacity as it is.
    """
    fields = len(header)
    if not capacity and counts.shape[0] > _capacity.get(ep_group.process_group, _FIRST_CAPACITY):
        agree(ep_group, _in_step(ep_group, _gather(ep_group, header, counts[:0]))[:, :fields])
        _capacity[ep_group.process_group] = counts.shape[0]
    table = _in_step(ep_group, _gather(ep_group, header, counts, capacity))
    return table[:, :fields], table[:, fields : fields + counts.shape[0]]


def agree(ep_group: ExpertGroup, headers: np.ndarray) -> Agreement:
    """Raise what any rank has to raise."""
    least, most = Header(*headers.min(axis=0).tolist()), Header(*headers.max(axis=0).tolist())
    if least == most and not most.failed:
        return Agreement(least, most)
    column = dict(zip(Header._fields, headers.T, strict=True))
    if most.failed:
        raise RuntimeError(
            f"{ep_group.label}: {ep_group.first(column['failed'])} failed on its input; its own error says why."
        )
    for field, what in _MUST_AGREE.items():
        values = column[field]
        if (differs := values != values[0]).any():
            one, other = (_NAMES[field][v] if field in _NAMES else v for v in (values[0], values[differs.argmax()]))
            raise ValueError(
                f"{ep_group.label}: the ranks disagree on {what}: {one} on {ep_group.first(~differs)}, {other} on "
                f"{ep_group.first(differs)}. Build and call it the same way on all of them."
            )
    if most.needs_grad and not least.grad_enabled:
        raise RuntimeError(
            f"{ep_group.label}: {ep_group.first(column['grad_enabled'] == 0)} runs with gradients off, but "
            f"{ep_group.first(column['needs_grad'])} will run backward and wait for it. "
            "Use no_grad on all ranks or none."
        )
    return Agreement(least, most)


class ErrorsShared:
    """Around the work before `gather_counts`: if it raises, the other ranks raise too and do not wait for this one.

    A recomputation that reuses its plan sends no message. There the others wait until this rank ends, or time out.
    """

    def __init__(self, ep_group: ExpertGroup, device: torch.device, capacity: int = 0) -> None:
        self._message = ep_group, device, capacity

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not isinstance(error, Exception):
            return
        ep_group, device, capacity = self._message
        if not reuses_plans():
            with contextlib.suppress(RuntimeError):
                _gather(ep_group, Header(failed=1), torch.zeros(0, dtype=torch.int32, device=device), capacity)
        if type(error) in (ValueError, TypeError):
            raise type(error)(f"{ep_group.label}, rank {torch.distributed.get_rank()}: {error}") from error


@constant_cache(256)
def _header_and_padding(header: tuple[int, ...], padding: int, device: torch.device) -> tuple[Tensor, ...]:
    """What stands before and after the counts."""
    return to_device(np.array(header + (0,) * padding, np.int32), device).split([len(header), padding])


@constant_cache(256)
def _on_device(value: int, device: torch.device) -> Tensor:
    return to_device(np.array([value], np.int32), device)


def _gather(ep_group: ExpertGroup, header: Header, counts: Tensor, capacity: int = 0) -> Tensor:
    checksum = _on_device(ep_group.next_message(), counts.device)  # it changes more often than the rest
    before, after = _header_and_padding(
        header[1:],
        (capacity or _capacity.get(ep_group.process_group, _FIRST_CAPACITY)) - counts.shape[0],
        counts.device,
    )
    return ep_group.gather(torch.cat([checksum, before, counts, after]))


def _in_step(ep_group: ExpertGroup, messages: Tensor) -> np.ndarray:
    """The messages on the host, unless they show that the exchanges before them were not paired rightly."""
    table = messages.cpu().numpy()
    checksums = table[:, Header._fields.index("checksum")]
    if (differs := checksums != checksums[0]).any():
        raise RuntimeError(
            f"{ep_group.label}: the ranks have been out of step. Since their last forward pass, "
            f"{ep_group.first(~differs)} and {ep_group.first(differs)} have run different backward passes, or decoded "
            "different layers, or done so in different orders. What those gave is wrong. Run them alike on all ranks, "
            "and resume from a checkpoint."
        )
    return table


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
        for each, applies in zip(undecided, table.min(axis=0), strict=True):
            each._on_all_ranks = bool(applies)
