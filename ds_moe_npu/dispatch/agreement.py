"""The count message: the all-gather that precedes a pass's all-to-alls.

Before its counts, each rank's message has a `Header` that describes its call. All ranks see all headers. So they raise
together if they disagree or if one has bad input, and they choose the same collectives.
"""

import contextlib
import weakref
from typing import NamedTuple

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
    """What a rank says about its call. Each field is an int32."""

    checksum: int = 0  # of the all-to-alls since the last message; filled in as it is sent
    failed: int = 0  # whether this rank has raised on its input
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
    reuse: int = 0  # a `Reuse`
    grouped: int = 0  # whether this rank's experts are one grouped MLP
    overlap: int = 0
    host: int = 0  # a checksum of its name
    chunks: int = 0  # `moe_npu.chunks`, or 0
    chunks_on_one_host: int = 0  # the back end's `max_chunks`
    chunks_between_hosts: int = 0
    fusable: int = 0
    release: int = 0  # of the fused operators
    spare_experts: int = 0
    min_loan: int = 0  # in rows
    experts_checksum: int = 0  # of the experts' shapes and activation, in a message that follows loans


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
    """All ranks' headers, reduced. A flag is set in `least` if all ranks have it, and in `most` if any has."""

    least: Header  # each field's minimum over the ranks
    most: Header  # and its maximum

    @property
    def needs_grad(self) -> bool:
        """On any rank."""
        return bool(self.most.needs_grad)


def anchor(needs_grad: bool) -> Tensor:
    """Make an empty input for an autograd node whose backward is a collective.

    `needs_grad` is the group's. So the node is in the graph even on a rank whose own inputs need no gradient.
    """
    return torch.empty(0, requires_grad=needs_grad)


def gather_counts(
    ep_group: ExpertGroup, header: Header, counts: Tensor, capacity: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Send the count message, and wait for all ranks' headers [W, fields] and int32 `counts` [W, n].

    Pass the headers to `agree` before using the counts. If all ranks know n from an earlier message, give it as
    `capacity`: the message then has that length, and not the group's usual one.
    """
    fields = len(header)
    if not capacity and counts.shape[0] > _capacity.get(ep_group.process_group, _FIRST_CAPACITY):
        agree(ep_group, _read_messages(ep_group, _send_message(ep_group, header, counts[:0]))[:, :fields])
        _capacity[ep_group.process_group] = counts.shape[0]
    table = _read_messages(ep_group, _send_message(ep_group, header, counts, capacity))
    return table[:, :fields], table[:, fields : fields + counts.shape[0]]


def agree(ep_group: ExpertGroup, headers: np.ndarray) -> Agreement:
    """Reduce the ranks' headers. Raise on all ranks if one has failed, or if they disagree."""
    least, most = Header(*headers.min(axis=0).tolist()), Header(*headers.max(axis=0).tolist())
    if least == most and not most.failed:
        return Agreement(least, most)
    column = dict(zip(Header._fields, headers.T, strict=True))
    if most.failed:
        raise RuntimeError(
            f"{ep_group.label}: {ep_group.first_rank(column['failed'])} failed on its input; its own error says why."
        )
    for field, what in _MUST_AGREE.items():
        values = column[field]
        if (differs := values != values[0]).any():
            one, other = (_NAMES[field][v] if field in _NAMES else v for v in (values[0], values[differs.argmax()]))
            raise ValueError(
                f"{ep_group.label}: the ranks disagree on {what}: {one} on {ep_group.first_rank(~differs)}, {other} on "
                f"{ep_group.first_rank(differs)}. Build and call it the same way on all of them."
            )
    if most.needs_grad and not least.grad_enabled:
        raise RuntimeError(
            f"{ep_group.label}: {ep_group.first_rank(column['grad_enabled'] == 0)} runs with gradients off, but "
            f"{ep_group.first_rank(column['needs_grad'])} will run backward and wait for it. "
            "Use no_grad on all ranks or none."
        )
    return Agreement(least, most)


class ErrorsShared:
    """A context for the work before `gather_counts`. On an error it sends that message, so that all ranks raise.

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
                _send_message(ep_group, Header(failed=1), torch.zeros(0, dtype=torch.int32, device=device), capacity)
        if type(error) in (ValueError, TypeError):
            raise type(error)(f"{ep_group.label}, rank {torch.distributed.get_rank()}: {error}") from error


@constant_cache(256)
def _header_and_padding(header: tuple[int, ...], padding: int, device: torch.device) -> tuple[Tensor, ...]:
    """What stands before and after the counts."""
    return to_device(np.array(header + (0,) * padding, np.int32), device).split([len(header), padding])


@constant_cache(256)
def _on_device(value: int, device: torch.device) -> Tensor:
    return to_device(np.array([value], np.int32), device)


def _send_message(ep_group: ExpertGroup, header: Header, counts: Tensor, capacity: int = 0) -> Tensor:
    checksum = _on_device(ep_group.next_message(), counts.device)  # it changes more often than the rest
    before, after = _header_and_padding(
        header[1:],
        (capacity or _capacity.get(ep_group.process_group, _FIRST_CAPACITY)) - counts.shape[0],
        counts.device,
    )
    return ep_group.gather(torch.cat([checksum, before, counts, after]))


def _read_messages(ep_group: ExpertGroup, messages: Tensor) -> np.ndarray:
    """Copy the messages to the host. Raise if their checksums show that the ranks ran different all-to-alls."""
    table = messages.cpu().numpy()
    checksums = table[:, Header._fields.index("checksum")]
    if (differs := checksums != checksums[0]).any():
        raise RuntimeError(
            f"{ep_group.label}: the ranks have been out of step. Since their last forward pass, "
            f"{ep_group.first_rank(~differs)} and {ep_group.first_rank(differs)} have run different backward passes, "
            "or decoded different layers, or done so in different orders. What those gave is wrong. Run them alike on "
            "all ranks, and resume from a checkpoint."
        )
    return table
