"""The decode schedule: a layer's dispatch, experts and combine through the buffer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ds_moe_npu import dispatch
from ds_moe_npu.backends import DTYPES
from ds_moe_npu.config.section import DecodeConfig
from ds_moe_npu.decode.buffer import MoeDistributeBuffer
from ds_moe_npu.decode.call import Call, Placement
from ds_moe_npu.decode.routes import Route, open_route
from ds_moe_npu.dispatch import Batch, Link, Outcome
from ds_moe_npu.log import warn_once

SCHEDULE = "decode buffer"


class LayerBuffer(MoeDistributeBuffer):
    """The buffer that all layers of one group share."""

    _trusted = True

    def __init__(self, group: dist.ProcessGroup, plain: bool) -> None:
        self.plain = plain
        super().__init__(group)

    def _open(self, link: Link) -> Route:
        return open_route(link, self.plain)

    @property
    def route(self) -> Route:
        return self._route


class DecodingLink(Link):
    """A layer's link while its peers may be waiting in the buffer, where they would not see a count message.

    The layer sends one if its input is bad, and if it takes an ordinary schedule.
    """

    def __init__(self, link: Link, route: Route) -> None:
        super().__init__(link.group, link.label)
        self._route = route

    def gather(self, message: Tensor) -> Tensor:
        with _naming(self.label):
            self._route.announce_ordinary()
        return super().gather(message)


class Decoder(NamedTuple):
    """A `ExpertParallel`'s schedule for one model step."""

    buffer: LayerBuffer
    announced: int  # tokens on this rank
    most_tokens: int  # on any rank, and at least 1
    settings: DecodeConfig

    def run(self, batch: Batch, link: Link, meanwhile: Callable[[], None]) -> tuple[Tensor, Outcome]:
        route, quantize = self.buffer.route, self.settings.quantize
        # Experts that run one by one see the tokens as they are, and autocast does the rest.
        tokens = batch.tokens if batch.experts.grouped is None else batch.tokens.to(batch.experts.dtype)
        if reason := self._refusal(batch, tokens.dtype, self.most_tokens):
            # The advice is for the largest step that may come, so that following it once is enough.
            reason = self._refusal(batch, tokens.dtype, self.settings.max_tokens_per_rank) or reason
            warn_once(f"layers cannot use the decode buffer: {reason}. They use the ordinary exchange instead.")
            return Ordinary(reason).run(batch, link, meanwhile)

        experts, global_bs = batch.experts.number * link.size, self.most_tokens * link.size
        with _naming(link.label):
            with route.errors_shared():
                if tokens.shape[0] > self.announced:
                    raise ValueError(
                        f"{link.label} has {tokens.shape[0]} tokens, but decoding() was told of {self.announced}. "
                        "num_tokens is all of this rank's tokens in the step: sequences times their length."
                    )
            active = batch.ids != -1
            with batch.clock.phase("dispatch"):
                rows, scales, assist, counts, runs, expand_scales = self.buffer.npu_moe_distribute_dispatch_v2(
                    tokens,
                    batch.ids,
                    experts,
                    x_active_mask=active,
                    expert_scales=batch.weights,
                    quant_mode=2 if quantize else 0,
                    global_bs=global_bs,
                )
            with route.errors_shared():
                rows = _run_experts(route, batch, rows, scales if quantize else None, counts, tokens.dtype)
                meanwhile()
            with batch.clock.phase("combine"):
                output = self.buffer.npu_moe_distribute_combine_v2(
                    *(rows, batch.ids, assist, runs, batch.weights, experts),
                    expand_scales=expand_scales,
                    x_active_mask=active,
                    global_bs=global_bs,
                )
        return output, Outcome(f"{SCHEDULE} over {route.name}{', int8' if quantize else ''}", route.reason)

    def _refusal(self, batch: Batch, dtype: torch.dtype, tokens: int) -> str:
        """From the layer's form alone, so that the ranks agree without a message."""
        if dtype not in DTYPES:
            return f"it does not carry {dtype}"
        ranks, hidden, k = self.buffer.world_size, batch.tokens.shape[1], batch.ids.shape[1]
        placement = Placement(ranks, batch.experts.number * ranks, 0, 0)
        return self.buffer.route.refusal(Call(placement, tokens, hidden, k, 0, 0, 0, dtype, False, ""))


class Ordinary(NamedTuple):
    """The schedule that a layer has outside `decoding`, with a report that says why."""

    reason: str

    def run(self, batch: Batch, link: Link, meanwhile: Callable[[], None]) -> tuple[Tensor, Outcome]:
        output, report = dispatch.run(batch, Link(link.group, link.label), meanwhile)
        return output, self.explain(report)

    def explain(self, report: Outcome) -> Outcome:
        if SCHEDULE in report.schedule + report.reason:
            return report
        return report._replace(reason="; ".join(filter(None, [f"no {SCHEDULE}: {self.reason}", report.reason])))


def _run_experts(
    route: Route, batch: Batch, rows: Tensor, scales: Tensor | None, counts: Tensor, dtype: torch.dtype
) -> Tensor:
    """From the rows [A, H] that have arrived to the experts' unweighted results, in the same places."""

    def inputs(count: int) -> Tensor:
        return rows[:count] if scales is None else (rows[:count] * scales[:count, None]).to(dtype)

    if (on_device := route.experts_on_device(batch)) is not None:
        with batch.clock.phase("experts"):
            return on_device(inputs(len(rows)), counts)
    sizes = counts.tolist()
    total = sum(sizes)
    results = rows if rows.dtype == batch.experts.dtype else torch.empty_like(rows, dtype=batch.experts.dtype)
    if total:
        with batch.clock.phase("experts"):
            results[:total] = batch.outputs(inputs(total), sizes)
    return results


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    """The buffer serves all layers, so its errors do not know which one called."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if type(error) in (RuntimeError, ValueError) and not str(error).startswith(label):
            raise type(error)(f"{label}: {error}") from error
        raise
