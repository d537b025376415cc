"""`Exchange`: dispatch and combine over torch.distributed, and the notices by which the ranks compare their calls.

The host works out where the slots go. `shared_memory.py` replaces how notices and rows travel, and `ascend.py` replaces
the whole dispatch and combine.
"""

import contextlib
import enum
import functools
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.decode import arithmetic
from ds_moe_npu.decode.arithmetic import as_bytes, from_bytes, unpack_blocks
from ds_moe_npu.decode.call import Call, Dispatched, Results, Tokens
from ds_moe_npu.dispatch import ExpertGroup, agreement
from ds_moe_npu.kernels import DTYPES
from ds_moe_npu.kernels.indices import Permutation, to_device
from ds_moe_npu.kernels.portable import TorchBackend
from ds_moe_npu.utils.validation import in_memory

NOTICE_LENGTH = 16
Notice = Sequence[int]  # a `Kind`, then its values, padded with zeros


class Kind(enum.IntEnum):
    FAILED = 1
    ORDINARY = 2
    STEP = 3
    DISPATCH = 4
    COMBINE = 5


_DOING = {
    Kind.ORDINARY: "has failed on its input, or has left the decode path by its mode or its layer",
    Kind.STEP: "is entering decoding()",
    Kind.DISPATCH: "is dispatching",
    Kind.COMBINE: "is combining",
}
_FIELDS = (
    "moe_expert_num",
    "shared_expert_num",
    "shared_expert_rank_num",
    "the hidden size",
    "the number of choices per token",
    "zero_expert_num",
    "copy_expert_num",
    "const_expert_num",
    "the dtype",
    "the use of int8",
    "the largest batch (with unequal batches, global_bs is the largest times the number of ranks)",
    "which layer they are in",
)


def notice(kind: Kind, *values: int) -> Notice:
    return (int(kind), *values, *[0] * (NOTICE_LENGTH - 1 - len(values)))


@functools.lru_cache(maxsize=1024)
def notice_of(kind: Kind, call: Call) -> Notice:
    sizes = call.hidden, call.k, call.zero, call.copy, call.const
    form = DTYPES.index(call.dtype), int(call.int8)
    return notice(kind, *call.roles[1:], *sizes, *form, call.max_tokens, call.layer)


def digest(*values: object) -> int:
    """A number by which ranks can compare these values in a notice."""
    return zlib.crc32(repr(values).encode()) >> 1


@contextlib.contextmanager
def failure_shared(share: Callable[[Notice], object]) -> Iterator[None]:
    """If the block raises, tell the peers with a notice. They may be waiting in shared memory, not in a collective."""
    try:
        yield
    except Exception:
        with contextlib.suppress(RuntimeError):
            share(notice(Kind.FAILED))
        raise


def check_kinds(ep_group: ExpertGroup, notices: Sequence[Notice]) -> None:
    """Raise if a rank has failed, or is in another kind of call."""
    kinds = [Kind(each[0]) for each in notices]
    if Kind.FAILED in kinds:
        rank = ep_group.global_rank(kinds.index(Kind.FAILED))
        raise RuntimeError(f"{ep_group.label}: rank {rank} failed on its input; its own error says why.")
    for peer, kind in enumerate(kinds):
        if kind != kinds[ep_group.rank]:
            raise RuntimeError(
                f"{ep_group.label}: this rank {_DOING[kinds[ep_group.rank]]}, but rank {ep_group.global_rank(peer)} "
                f"{_DOING[kind]}. All ranks must make the same calls in the same order."
            )


def check_calls(ep_group: ExpertGroup, notices: Sequence[Notice]) -> None:
    """Raise unless all ranks are making the same dispatch or combine."""
    check_kinds(ep_group, notices)
    for what, values in zip(_FIELDS, list(zip(*notices, strict=True))[1:], strict=False):
        for peer, value in enumerate(values):
            if value != values[0]:
                one, other = (DTYPES[v] if what == "the dtype" else v for v in (values[0], value))
                raise ValueError(
                    f"{ep_group.label}: the ranks disagree on {what}: {one} on rank {ep_group.global_rank(0)}, "
                    f"{other} on rank {ep_group.global_rank(peer)}."
                )


class Unavailable(Exception):
    """The ranks cannot exchange in this way. All of them raise it together, before any row has moved."""


class Outbound(NamedTuple):
    """A dispatch as `Exchange._send` takes it. The tensors are contiguous, and the last three are to be filled."""

    targets: np.ndarray  # [B, K + shared]
    rows: Tensor  # one per token or, if `per_slot`, one per slot
    scales: Tensor | None  # of `rows`
    per_slot: bool
    waits: Tensor | None
    expanded: Tensor  # [A, H]
    expanded_scales: Tensor  # [A]
    ends: np.ndarray  # [e * W]: running totals of the rows, by expert and then by source


class Inbound(NamedTuple):
    """A combine as `Exchange._bring_back` takes it. The tensors are contiguous."""

    targets: np.ndarray
    rows: Tensor  # [N, H], or their packed blocks
    ends: np.ndarray
    lengths: np.ndarray  # [e, W]
    weights: Tensor  # [B, K] fp32
    addend: Tensor | None  # [B, H] fp32
    waits: Tensor | None


class Exchange:
    """Notices travel in an all-gather, and rows in an all-to-all. Tensors have the shapes and dtypes of `call.py`.

    Args:
        reason: why no faster exchange runs.
    """

    name = "torch.distributed"
    window_bytes = 0
    counts_on_device = False  # whether reading the counts of a dispatch would wait for the device

    def __init__(self, ep_group: ExpertGroup, device: torch.device, reason: str = "") -> None:
        self.ep_group, self.device, self.reason = ep_group, device, reason
        self.group_name: str = ep_group.process_group.group_name
        self._abandoned = False

    def share(self, notice: Notice) -> list[Notice]:
        """Return every rank's notice. A peer that is in `dispatch` or `combine` instead sees it, and raises."""
        return self._gather(notice, [0] * (1 + self.ep_group.size))[0]

    def enter_step(self, notice: Notice) -> list[Notice]:
        """`share` at the start of a model step. It also recovers from an interrupted step."""
        abandoned, self._abandoned = self._abandoned, False
        notices = self.share(notice)
        # Ranks that were still in the abandoned step raise on seeing this notice, and come to the next one.
        late = abandoned and any(each[0] in (Kind.DISPATCH, Kind.COMBINE) for each in notices)
        return self.share(notice) if late else notices

    def abandon_step(self) -> None:
        """Give up this step: this rank will make no more of its calls."""
        self._abandoned = True

    def announce_ordinary(self) -> None:
        """Tell the peers that a layer is about to send its count message. Here they see that message itself."""

    def errors_shared(self) -> contextlib.AbstractContextManager[None]:
        """Around the work before a dispatch or combine: if it raises, the other ranks do not wait for this one."""
        return failure_shared(self.share)

    def refusal(self, call: Call) -> str:
        """Why a layer cannot make such a call, or "". It is the same on all ranks."""
        cause = f" ({self.reason.rstrip('.')})" if self.reason else ""
        return f"it would run over {self.name}{cause}, where the ordinary schedule is faster"

    def prepare(self, call: Call, x: Tensor, ids: Tensor, weights: Tensor) -> Tokens:
        """Mask a layer's dropped choices, whose `ids` are -1. An exchange may also pad with inactive tokens."""
        return Tokens(x, ids, ids != -1, weights, prepared=True)

    def dispatch(self, call: Call, tokens: Tokens) -> Dispatched:
        rank, ranks, device = self.ep_group.rank, self.ep_group.size, tokens.x.device
        with self.errors_shared():
            targets = arithmetic.targets_of(call, rank, tokens.ids, tokens.mask)
            rows, scales = arithmetic.outgoing_rows(call, tokens)
            rows, scales = in_memory(rows), None if scales is None else in_memory(scales)
            capacity = call.capacity(rank)
            expanded = in_memory(rows.new_empty(capacity, call.hidden))
            expanded_scales = torch.ones(capacity, dtype=torch.float32, device=device)
        ends = np.empty(call.roles.experts_on(rank) * ranks, np.int32)
        per_slot = tokens.smoothing is not None
        outbound = Outbound(targets, rows, scales, per_slot, tokens.waits, expanded, expanded_scales, ends)
        self._send(call, outbound)

        counts = ends[ranks - 1 :: ranks].astype(np.int64)
        if not tokens.running_totals:
            counts[1:] -= ends[ranks - 1 : -1 : ranks]
        tables = (torch.from_numpy(table).to(device) for table in (targets.reshape(-1), counts, ends))
        unused = expanded_scales.new_zeros(0 if tokens.weights is None else capacity)
        return Dispatched(expanded, expanded_scales, next(tables), next(tables), next(tables), unused)

    def combine(self, call: Call, results: Results) -> Tensor:
        """[B, H], with zeros for inactive tokens."""
        with self.errors_shared():
            targets = arithmetic.read_targets(call, results.ids.shape[0], results.assist)
            ends, lengths = arithmetic.read_runs(call, self.ep_group.rank, results.counts)
            rows = results.rows[: int(ends[-1])].contiguous()
            rows = arithmetic.pack_blocks(rows) if call.int8 else rows
            addend = arithmetic.local_sum(call, results)
            rows, weights = in_memory(rows), in_memory(results.weights)
            addend = None if addend is None else in_memory(addend)
        return self._bring_back(call, Inbound(targets, rows, ends, lengths, weights, addend, results.waits))

    def _send(self, call: Call, outbound: Outbound) -> None:
        """Move the rows of a dispatch to their experts' ranks."""
        ranks, targets = self.ep_group.size, outbound.targets.reshape(-1)
        slots = _by_target(targets)
        peers, experts = call.roles.targets.rank_of(targets[slots]), call.roles.targets.local_id(targets[slots])
        sent = np.bincount(peers, minlength=ranks).tolist()
        received = self._counts(notice_of(Kind.DISPATCH, call), sent, outbound.waits)

        # Each row travels as bytes, followed by its expert's number and its scale.
        with self.ep_group.committed():
            picked = self._on_device(slots if outbound.per_slot else slots // outbound.targets.shape[1])
            columns = [outbound.rows[picked], self._on_device(experts.astype(np.int32))[:, None]]
            if outbound.scales is not None:
                columns.append(outbound.scales[picked, None])
            transfer = self.ep_group.exchange(torch.cat([as_bytes(part) for part in columns], dim=1), sent, received)
        message = transfer.wait()
        width = call.hidden * outbound.rows.element_size()

        runs = from_bytes(message[:, width : width + 4], torch.int32).cpu().numpy()[:, 0] * ranks
        runs += np.repeat(np.arange(ranks, dtype=np.int32), received)
        outbound.ends[:] = np.bincount(runs, minlength=outbound.ends.size).cumsum()
        order = self._on_device(runs.argsort(kind="stable"))
        torch.index_select(message[:, :width], 0, order, out=as_bytes(outbound.expanded[: len(runs)]))
        if outbound.scales is not None:
            outbound.expanded_scales[: len(runs)] = from_bytes(message[:, width + 4 :], torch.float32)[order, 0]

    def _bring_back(self, call: Call, inbound: Inbound) -> Tensor:
        """Move the rows of a combine to their tokens' ranks, and add them up."""
        ranks, targets, lengths = self.ep_group.size, inbound.targets.reshape(-1), inbound.lengths
        sent = lengths.sum(axis=0).tolist()
        received = self._counts(notice_of(Kind.COMBINE, call), sent, inbound.waits)
        with self.ep_group.committed():
            sources = np.repeat(np.arange(lengths.size) % ranks, lengths.reshape(-1))
            rows = inbound.rows.index_select(0, self._on_device(sources.argsort(kind="stable")))
            transfer = self.ep_group.exchange(rows, sent, received)
        rows = transfer.wait()

        slots = _by_target(targets)
        if np.bincount(call.roles.targets.rank_of(targets[slots]), minlength=ranks).tolist() != received:
            raise self._mismatch()
        row_of_slot = np.full(targets.size, len(slots), np.int32)
        row_of_slot[slots] = np.arange(len(slots))
        permutation = Permutation(len(slots), self._on_device(row_of_slot.reshape(inbound.targets.shape)))
        weights = functional.pad(inbound.weights, (0, call.roles.shared), value=1)
        rows = unpack_blocks(rows, call.hidden) if call.int8 else rows.float()
        # Added in the order of the choices, as over shared memory, so that both give the same bits.
        terms = TorchBackend().unpermute(rows, permutation.slot_by_slot(), weights.reshape(-1, 1))
        total = functools.reduce(Tensor.add, terms.view(*weights.shape, call.hidden).unbind(1))
        return (total if inbound.addend is None else total + inbound.addend).to(call.dtype)

    def _counts(self, mine: Notice, sent: list[int], waits: Tensor | None) -> list[int]:
        """How many rows each rank has for this one, once it is clear that all are making the same call."""
        started = time.perf_counter_ns()
        notices, table = self._gather(mine, [waits is not None, *sent])
        waited = min((time.perf_counter_ns() - started) // 1000, 2**31 - 1)
        check_calls(self.ep_group, notices)
        if table[:, 0].any():
            # Hosts share no clock, but all ranks leave the gather together: a rank that came later has waited less.
            theirs = self.ep_group.gather(torch.tensor([waited], dtype=torch.int32, device=self.device))[:, 0]
            if waits is not None:
                waits += (waited - theirs).clamp(min=0)
        return table[:, 1 + self.ep_group.rank].tolist()

    def _gather(self, mine: Notice, counts: Sequence[int]) -> tuple[list[Notice], np.ndarray]:
        # This is sent as a layer's count message. If a peer is in a layer instead, both raise, and neither aborts.
        message = self._on_device(np.array([*mine, *counts], np.int32))
        layers, table = agreement.gather_counts(self.ep_group, agreement.Header(), message)
        notices = [
            notice(Kind.FAILED if header.failed else Kind.ORDINARY) if header.failed or header.operator else row
            for header, row in zip(
                map(agreement.Header._make, layers.tolist()), table[:, :NOTICE_LENGTH].tolist(), strict=True
            )
        ]
        return notices, table[:, NOTICE_LENGTH:]

    def _on_device(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device)

    def _mismatch(self) -> ValueError:
        return ValueError(
            f"{self.ep_group.label}: the rows that came back are not those that this rank dispatched. On every rank, "
            "assist_info_for_combine and ep_send_counts must come from the same dispatch."
        )


def _by_target(targets: np.ndarray) -> np.ndarray:
    """The slots that travel, sorted stably by rank and expert."""
    return targets.argsort(kind="stable")[np.count_nonzero(targets < 0) :]
