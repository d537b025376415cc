"""The decode schedule: a layer's dispatch, experts and combine through the buffer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ds_moe_npu import dispatch
from ds_moe_npu.backends import DTYPES
from ds_moe_npu.config.section import DecodeConfig
from ds_moe_npu.decode.arguments import check_tensors
from ds_moe_npu.decode.call import Call, RankRoles, Results
from ds_moe_npu.decode.exchange import Exchange
from ds_moe_npu.dispatch import Batch, Link, Outcome
from ds_moe_npu.log import Fallback

SCHEDULE = "decode buffer"


class DecodingLink(Link):
    """A layer's link while its peers may be waiting in the buffer, where they would not see a count message.

    The layer sends one if its input is bad, and if it takes an ordinary schedule.
    """

    def __init__(self, link: Link, exchange: Exchange) -> None:
        super().__init__(link.group, link.label)
        self._exchange = exchange

    def next_message(self) -> int:
        with _naming(self.label):
            self._exchange.announce_ordinary()
        return super().next_message()


class Decoder(NamedTuple):
    """A core's schedule for one model step."""

    exchange: Exchange  # that all layers of the group share
    announced: int  # tokens on this rank
    most_tokens: int  # on any rank, and at least 1
    settings: DecodeConfig

    def run(self, batch: Batch, link: Link, meanwhile: Callable[[], None]) -> tuple[Tensor, Outcome]:
        exchange, quantize = self.exchange, self.settings.quantize
        x = batch.tokens.to(batch.experts.dtype)  # on every rank, though its experts may run one by one
        roles = RankRoles(link.size, batch.experts.number * link.size)
        call = Call(roles, self.most_tokens, x.shape[1], batch.ids.shape[1], x.dtype, quantize, layer=batch.layer)
        back = call._replace(int8=False)
        if reason := self._refusal(call) or self._refusal(back):
            # The advice is for the largest step that may come, so that following it once is enough.
            reason = self._refusal(call._replace(most_tokens=self.settings.max_tokens_per_rank)) or reason
            return Ordinary(reason, "docs/decoding.md gives its limits").run(batch, link, meanwhile)

        with _naming(link.label):
            with exchange.errors_shared():
                if len(x) > self.announced:
                    raise ValueError(
                        f"{link.label} has {len(x)} tokens, but decoding() was told of {self.announced}. "
                        "num_tokens is all of this rank's tokens in the step: sequences times their length."
                    )
                check_tensors(exchange.device.type, x=x)
                tokens = exchange.prepare(call, x, batch.ids, batch.weights.float().contiguous())
            with batch.clock.phase("dispatch"):
                rows, scales, assist, counts, runs, expand_scales = exchange.dispatch(call, tokens)
            with exchange.errors_shared():
                with batch.clock.phase("experts"):
                    rows = _run_experts(exchange, batch, rows, scales if quantize else None, counts, x.dtype)
                meanwhile()
            with batch.clock.phase("combine"):
                assert tokens.weights is not None
                choices = tokens.ids, tokens.mask, tokens.weights
                output = exchange.combine(back, Results(rows, *choices, assist, runs, expand_scales, prepared=True))
        name = f"{SCHEDULE} over {exchange.name}{', int8' if quantize else ''}"
        return output[: len(x)], Outcome(name, exchange.reason)

    def _refusal(self, call: Call) -> str:
        """From the layer's form alone, so that the ranks agree without a message."""
        return self.exchange.refusal(call) if call.dtype in DTYPES else f"it does not carry {call.dtype}"


class Ordinary(NamedTuple):
    """The schedule that a layer has outside `decoding`, with an outcome that says why."""

    reason: str
    cure: str

    def run(self, batch: Batch, link: Link, meanwhile: Callable[[], None]) -> tuple[Tensor, Outcome]:
        output, outcome = dispatch.run(batch, Link(link.group, link.label), meanwhile)
        return output, self.explain(outcome)

    def explain(self, outcome: Outcome) -> Outcome:
        if SCHEDULE in outcome.schedule + outcome.reason:
            return outcome
        Fallback(f"layers in decoding() do not use the {SCHEDULE}", *self).log()
        return outcome._replace(reason="; ".join(filter(None, [f"no {SCHEDULE}: {self.reason}", outcome.reason])))


def _run_experts(
    exchange: Exchange, batch: Batch, rows: Tensor, scales: Tensor | None, counts: Tensor, dtype: torch.dtype
) -> Tensor:
    """From the rows [A, H] that have arrived to the experts' unweighted results, in the same order."""

    def inputs(count: int) -> Tensor:
        return rows[:count] if scales is None else rows[:count].to(dtype).mul_(scales[:count, None].to(dtype))

    grouped = batch.experts.grouped
    if grouped is not None and (groups := exchange.groups_on_device(grouped.mlp, len(rows), counts)) is not None:
        return batch.backend.mlp_rows(inputs(len(rows)), groups, grouped.cast(dtype))
    sizes = counts.tolist()
    total = sum(sizes)
    results = rows if rows.dtype == batch.experts.dtype else torch.empty_like(rows, dtype=batch.experts.dtype)
    if total:
        # Experts that run one by one get the tokens' own dtype, and autocast does the rest.
        results[:total] = batch.outputs(inputs(total).to(batch.tokens.dtype if grouped is None else dtype), sizes)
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
