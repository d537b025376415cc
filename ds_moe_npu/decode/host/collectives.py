"""The transport over torch.distributed: for each call, one gather of notices and counts, and one all-to-all."""

import functools
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.decode.arithmetic import as_bytes, from_bytes, unpack_blocks
from ds_moe_npu.decode.call import Call
from ds_moe_npu.decode.host.transport import Inbound, Outbound, Transport
from ds_moe_npu.decode.notice import LENGTH, Kind, Notice, check_calls, notice, notice_of
from ds_moe_npu.dispatch import ExpertGroup, agreement
from ds_moe_npu.kernels.indices import Permutation, to_device
from ds_moe_npu.kernels.portable import TorchBackend


class Collectives(Transport):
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
            picked = self._here(slots if outbound.per_slot else slots // outbound.targets.shape[1])
            columns = [outbound.rows[picked], self._here(experts.astype(np.int32))[:, None]]
            if outbound.scales is not None:
                columns.append(outbound.scales[picked, None])
            transfer = self.ep_group.exchange(torch.cat([as_bytes(part) for part in columns], dim=1), sent, received)
        message = transfer.wait()
        width = call.hidden * outbound.rows.element_size()

        runs = from_bytes(message[:, width : width + 4], torch.int32).cpu().numpy()[:, 0] * ranks
        runs += np.repeat(np.arange(ranks, dtype=np.int32), received)
        outbound.ends[:] = np.bincount(runs, minlength=outbound.ends.size).cumsum()
        order = self._here(runs.argsort(kind="stable"))
        torch.index_select(message[:, :width], 0, order, out=as_bytes(outbound.expanded[: len(runs)]))
        if outbound.scales is not None:
            outbound.expanded_scales[: len(runs)] = from_bytes(message[:, width + 4 :], torch.float32)[order, 0]

    def combine(self, call: Call, inbound: Inbound) -> Tensor:
        ranks, targets, lengths = self.ep_group.size, inbound.targets.reshape(-1), inbound.lengths
        sent = lengths.sum(axis=0).tolist()
        received = self._counts(notice_of(Kind.COMBINE, call), sent, inbound.waits)
        with self.ep_group.committed():
            sources = np.repeat(np.arange(lengths.size) % ranks, lengths.reshape(-1))
            rows = inbound.rows.index_select(0, self._here(sources.argsort(kind="stable")))
            transfer = self.ep_group.exchange(rows, sent, received)
        rows = transfer.wait()

        slots = _by_target(targets)
        if np.bincount(call.roles.targets.rank_of(targets[slots]), minlength=ranks).tolist() != received:
            raise self.mismatch()
        row_of_slot = np.full(targets.size, len(slots), np.int32)
        row_of_slot[slots] = np.arange(len(slots))
        permutation = Permutation(len(slots), self._here(row_of_slot.reshape(inbound.targets.shape)))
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
            # Hosts share no clock, but all ranks leave the gather together: who came later has waited less.
            theirs = self.ep_group.gather(torch.tensor([waited], dtype=torch.int32, device=self.device))[:, 0]
            if waits is not None:
                waits += (waited - theirs).clamp(min=0)
        return table[:, 1 + self.ep_group.rank].tolist()

    def _gather(self, mine: Notice, counts: Sequence[int]) -> tuple[list[Notice], np.ndarray]:
        # In the form of a layer's count message, so that meeting one is an error, and does not abort the process.
        message = self._here(np.array([*mine, *counts], np.int32))
        layers, table = agreement.gather_counts(self.ep_group, agreement.Header(), message)
        notices = [
            notice(Kind.FAILED if header.failed else Kind.ORDINARY) if header.failed or header.operator else row
            for header, row in zip(
                map(agreement.Header._make, layers.tolist()), table[:, :LENGTH].tolist(), strict=True
            )
        ]
        return notices, table[:, LENGTH:]

    def _here(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device)


def _by_target(targets: np.ndarray) -> np.ndarray:
    """The slots that travel, sorted stably by rank and expert."""
    return targets.argsort(kind="stable")[np.count_nonzero(targets < 0) :]
