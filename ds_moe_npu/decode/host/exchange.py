"""The host works out where the slots go, and a transport moves the rows."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ds_moe_npu.checks import in_memory
from ds_moe_npu.decode import arithmetic, slots
from ds_moe_npu.decode.call import Call, Dispatched, Results, Tokens
from ds_moe_npu.decode.exchange import Exchange, Unavailable
from ds_moe_npu.decode.host.collectives import Collectives
from ds_moe_npu.decode.host.transport import Inbound, Outbound, Transport
from ds_moe_npu.decode.notice import Kind, Notice, check_kinds, notice

Result = TypeVar("Result")


class HostExchange(Exchange):
    """Uses `transport` for as long as that is available, and `collectives` from then on."""

    def __init__(self, collectives: Collectives, transport: Transport, reason: str = "") -> None:
        self.ep_group, self.device = collectives.ep_group, collectives.device
        self.group_name = self.ep_group.process_group.group_name
        self._collectives, self._transport = collectives, transport
        self.name, self.reason = transport.name, reason

    def dispatch(self, call: Call, tokens: Tokens) -> Dispatched:
        rank, ranks, device = self.ep_group.rank, self.ep_group.size, tokens.x.device
        with self.errors_shared():
            targets = slots.targets_of(call, rank, tokens.ids, tokens.mask)
            rows, scales = arithmetic.outgoing_rows(call, tokens)
            rows, scales = in_memory(rows), None if scales is None else in_memory(scales)
            capacity = call.capacity(rank)
            expanded = in_memory(rows.new_empty(capacity, call.hidden))
            expanded_scales = torch.ones(capacity, dtype=torch.float32, device=device)
        ends = np.empty(call.roles.experts_on(rank) * ranks, np.int32)
        per_slot = tokens.smoothing is not None
        outbound = Outbound(targets, rows, scales, per_slot, tokens.waits, expanded, expanded_scales, ends)
        self._carry(lambda transport: transport.dispatch(call, outbound))

        counts = ends[ranks - 1 :: ranks].astype(np.int64)
        if not tokens.running_totals:
            counts[1:] -= ends[ranks - 1 : -1 : ranks]
        tables = (torch.from_numpy(table).to(device) for table in (targets.reshape(-1), counts, ends))
        unused = expanded_scales.new_zeros(0 if tokens.weights is None else capacity)
        return Dispatched(expanded, expanded_scales, next(tables), next(tables), next(tables), unused)

    def combine(self, call: Call, results: Results) -> Tensor:
        with self.errors_shared():
            targets = slots.read_targets(call, results.ids.shape[0], results.assist)
            ends, lengths = slots.read_runs(call, self.ep_group.rank, results.counts)
            rows = results.rows[: int(ends[-1])].contiguous()
            rows = arithmetic.pack_blocks(rows) if call.int8 else rows
            addend = arithmetic.local_sum(call, results)
            rows, weights = in_memory(rows), in_memory(results.weights)
            addend = None if addend is None else in_memory(addend)
        inbound = Inbound(targets, rows, ends, lengths, weights, addend, results.waits)
        return self._carry(lambda transport: transport.combine(call, inbound))

    def share(self, notice: Notice) -> list[Notice]:
        return self._carry(lambda transport: transport.share(notice))

    def enter_step(self, notice: Notice) -> list[Notice]:
        return self._carry(lambda transport: transport.enter_step(notice))

    def abandon_step(self) -> None:
        self._transport.abandon_step()

    def refusal(self, call: Call) -> str:
        if self._transport is not self._collectives:
            return ""
        cause = f" ({self.reason.rstrip('.')})" if self.reason else ""
        return f"it would run over {self.name}{cause}, where the ordinary schedule is faster"

    def announce_ordinary(self) -> None:
        # The collectives' notice is itself a count message, so their peers see the ordinary one.
        if self._transport is not self._collectives:
            check_kinds(self.ep_group, self.share(notice(Kind.ORDINARY)))

    def _carry(self, exchange: Callable[[Transport], Result]) -> Result:
        try:
            return exchange(self._transport)
        except Unavailable as error:
            self._transport, self.name, self.reason = self._collectives, self._collectives.name, str(error)
        finally:
            self.window_bytes = self._transport.window_bytes
        return exchange(self._transport)
