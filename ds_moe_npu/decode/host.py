"""The decode exchange on CPUs and GPUs. The host works out where the slots go, and a transport moves the rows."""

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.decode import arithmetic
from ds_moe_npu.decode.arithmetic import as_bytes, from_bytes, unpack_blocks
from ds_moe_npu.decode.call import Call, Dispatched, Inbound, Outbound, Results, Tokens
from ds_moe_npu.decode.exchange import (
    NOTICE_LENGTH,
    Exchange,
    Kind,
    Notice,
    Result,
    Transport,
    Unavailable,
    check_calls,
    check_kinds,
    notice,
    notice_of,
)
from ds_moe_npu.dispatch import ExpertGroup, agreement
from ds_moe_npu.kernels.indices import Permutation, to_device
from ds_moe_npu.kernels.portable import TorchBackend
from ds_moe_npu.utils.validation import in_memory


class Collectives(Transport):
    """Notices travel in an all-gather, and rows in an all-to-all."""

    name = "torch.distributed"

    def __init__(self, ep_group: ExpertGroup, device: torch.device) -> None:
        self.ep_group, self.device = ep_group, device
        self._abandoned = False

    def share(self, notice: Notice) -> list[Notice]:
        return self._gather(notice, [0] * (1 + self.ep_group.size))[0]

    def enter_step(self, notice: Notice) -> list[Notice]:
        abandoned, self._abandoned = self._abandoned, False
        notices = self.share(notice)
        # Ranks that were still in the abandoned step raise on seeing this notice, and come to the next one.
        late = abandoned and any(each[0] in (Kind.DISPATCH, Kind.COMBINE) for each in notices)
        return self.share(notice) if late else notices

    def abandon_step(self) -> None:
        self._abandoned = True

    def dispatch(self, call: Call, outbound: Outbound) -> None:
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

    def combine(self, call: Call, inbound: Inbound) -> Tensor:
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
            raise self.mismatch()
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


def _by_target(targets: np.ndarray) -> np.ndarray:
    """The slots that travel, sorted stably by rank and expert."""
    return targets.argsort(kind="stable")[np.count_nonzero(targets < 0) :]


class HostExchange(Exchange):
    """Uses `transport` for as long as that is available, and `collectives` from then on."""

    def __init__(self, collectives: Collectives, transport: Transport, reason: str = "") -> None:
        super().__init__(transport, collectives.device)
        self.group_name = self.ep_group.process_group.group_name
        self._collectives, self.name, self.reason = collectives, transport.name, reason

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
        self._communicate(lambda transport: transport.dispatch(call, outbound))

        counts = ends[ranks - 1 :: ranks].astype(np.int64)
        if not tokens.running_totals:
            counts[1:] -= ends[ranks - 1 : -1 : ranks]
        tables = (torch.from_numpy(table).to(device) for table in (targets.reshape(-1), counts, ends))
        unused = expanded_scales.new_zeros(0 if tokens.weights is None else capacity)
        return Dispatched(expanded, expanded_scales, next(tables), next(tables), next(tables), unused)

    def combine(self, call: Call, results: Results) -> Tensor:
        with self.errors_shared():
            targets = arithmetic.read_targets(call, results.ids.shape[0], results.assist)
            ends, lengths = arithmetic.read_runs(call, self.ep_group.rank, results.counts)
            rows = results.rows[: int(ends[-1])].contiguous()
            rows = arithmetic.pack_blocks(rows) if call.int8 else rows
            addend = arithmetic.local_sum(call, results)
            rows, weights = in_memory(rows), in_memory(results.weights)
            addend = None if addend is None else in_memory(addend)
        inbound = Inbound(targets, rows, ends, lengths, weights, addend, results.waits)
        return self._communicate(lambda transport: transport.combine(call, inbound))

    def refusal(self, call: Call) -> str:
        if self._transport is not self._collectives:
            return ""
        cause = f" ({self.reason.rstrip('.')})" if self.reason else ""
        return f"it would run over {self.name}{cause}, where the ordinary schedule is faster"

    def announce_ordinary(self) -> None:
        # Peers that wait in torch.distributed see the layer's count message, so they need no notice.
        if self._transport is not self._collectives:
            check_kinds(self.ep_group, self.share(notice(Kind.ORDINARY)))

    def _communicate(self, collective: Callable[[Transport], Result]) -> Result:
        try:
            return collective(self._transport)
        except Unavailable as error:
            self._transport, self.name, self.reason = self._collectives, self._collectives.name, str(error)
        finally:
            self.window_bytes = self._transport.window_bytes
        return collective(self._transport)
