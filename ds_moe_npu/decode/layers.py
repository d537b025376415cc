"""`decoding`, and the schedule that it gives the layers: dispatch, experts and combine through the decode buffer."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_moe_npu.config import DecodeConfig
from ds_moe_npu.decode.buffer import open_exchange
from ds_moe_npu.decode.call import Call, RankRoles, Results, check_tensors, read_size
from ds_moe_npu.decode.exchange import Exchange, Kind, check_kinds, digest, failure_shared, notice
from ds_moe_npu.dispatch import Batch, Dispatcher, DispatchInfo, ExpertGroup, Plan, choose_plan, dispatchers
from ds_moe_npu.dispatch.plan import OverlapFn
from ds_moe_npu.kernels import DTYPES
from ds_moe_npu.kernels.indices import TokensPerExpert
from ds_moe_npu.utils.log import Fallback

SCHEDULE = "decode buffer"
_exchanges: dict[dist.ProcessGroup, tuple[Exchange, bool]] = {}  # and whether moe_npu.backend was 'torch' for it


class DecodingGroup(ExpertGroup):
    """A layer's group inside `decoding`: it sends a notice through the buffer before each count message.

    A layer sends a count message if its input is bad, or if it takes an ordinary schedule. Peers that are waiting in
    the buffer would not see that message.
    """

    def __init__(self, ep_group: ExpertGroup, exchange: Exchange) -> None:
        super().__init__(ep_group.process_group, ep_group.label)
        self._exchange = exchange

    def next_message(self) -> int:
        with _naming(self.label):
            self._exchange.announce_ordinary()
        return super().next_message()


class Decoder(NamedTuple):
    """A dispatcher's schedule for one model step."""

    exchange: Exchange  # that all layers of the group share
    announced: int  # tokens on this rank
    max_tokens: int  # on any rank, and at least 1
    settings: DecodeConfig

    def plan(self, batch: Batch, ep_group: ExpertGroup) -> Plan:
        quantize, roles = self.settings.quantize, RankRoles(ep_group.size, batch.experts.number * ep_group.size)
        hidden, k = batch.tokens.shape[1], batch.ids.shape[1]
        call = Call(roles, self.max_tokens, hidden, k, batch.dtype, quantize, layer=batch.layer)
        if reason := self._refusal(call) or self._refusal(call._replace(int8=False)):
            # The advice is for the largest step that may come, so that following it once is enough.
            reason = self._refusal(call._replace(max_tokens=self.settings.max_tokens_per_rank)) or reason
            return Ordinary(reason, "docs/decoding.md gives its limits").plan(batch, ep_group)
        return Plan(functools.partial(self._run, call, ep_group.label), DispatchInfo(SCHEDULE), batch.ids)

    def explain(self, info: DispatchInfo) -> DispatchInfo:
        """Name the transport in a layer's dispatch info. It is known only after the step."""
        if info.schedule != SCHEDULE:  # in training mode or with gradients on, the dispatcher did not ask for our plan
            return Ordinary("it needs eval() and torch.no_grad()", "Use both").explain(info)
        name = f"{SCHEDULE} over {self.exchange.name}{', int8' if self.settings.quantize else ''}"
        return DispatchInfo(name, self.exchange.reason)

    def _run(self, call: Call, label: str, batch: Batch, _plan: Plan, overlap_fn: OverlapFn) -> Tensor:
        exchange, quantize, back = self.exchange, call.int8, call._replace(int8=False)
        x = batch.tokens.to(batch.dtype)  # on every rank, though its experts may run one by one
        with _naming(label):
            with exchange.errors_shared():
                if len(x) > self.announced:
                    raise ValueError(
                        f"{label} has {len(x)} tokens, but decoding() was told of {self.announced}. "
                        "num_tokens is all of this rank's tokens in the step: sequences times their length."
                    )
                check_tensors(exchange.device.type, x=x)
                tokens = exchange.prepare(call, x, batch.ids, batch.weights.float().contiguous())
            with batch.phase("dispatch"):
                rows, scales, assist, counts, runs, expand_scales = exchange.dispatch(call, tokens)
            with exchange.errors_shared():
                with batch.phase("experts"):
                    rows = _run_experts(exchange, batch, rows, scales if quantize else None, counts)
                overlap_fn()
            with batch.phase("combine"):
                assert tokens.weights is not None
                choices = tokens.ids, tokens.mask, tokens.weights
                output = exchange.combine(back, Results(rows, *choices, assist, runs, expand_scales, prepared=True))
        return output[: len(x)]

    def _refusal(self, call: Call) -> str:
        """Why the buffer cannot serve this call, or "". All ranks give the same answer, without a message."""
        return self.exchange.refusal(call) if call.dtype in DTYPES else f"it does not carry {call.dtype}"


class Ordinary(NamedTuple):
    """The schedule that a layer has outside `decoding`, with the reason for it."""

    reason: str
    cure: str

    def plan(self, batch: Batch, ep_group: ExpertGroup) -> Plan:
        plan = choose_plan(batch, ExpertGroup(ep_group.process_group, ep_group.label))
        return plan._replace(info=self.explain(plan.info))

    def explain(self, info: DispatchInfo) -> DispatchInfo:
        if SCHEDULE in info.schedule + info.reason:
            return info
        Fallback(f"layers in decoding() do not use the {SCHEDULE}", *self).log()
        return info._replace(reason="; ".join(filter(None, [f"no {SCHEDULE}: {self.reason}", info.reason])))


def _run_experts(exchange: Exchange, batch: Batch, rows: Tensor, scales: Tensor | None, counts: Tensor) -> Tensor:
    """Run the experts on the received rows [A, H], and return their unweighted results in the same order."""
    grouped, backend, dtype = batch.experts.grouped, batch.backend, batch.dtype

    def run(count: int, tokens_per_expert: TokensPerExpert) -> Tensor:
        inputs = rows[:count] if scales is None else rows[:count].to(dtype).mul_(scales[:count, None].to(dtype))
        on_host = None if isinstance(tokens_per_expert, Tensor) else tokens_per_expert
        if grouped is None:  # Such experts get the tokens' own dtype, and autocast does the rest.
            return batch.run_experts(inputs.to(batch.tokens.dtype), on_host or ())
        mlp = backend.arrange(backend.unpacked(grouped.mlp, dtype, on_host, forward=True), dtype)
        return backend.mlp_rows(inputs, backend.groups(tokens_per_expert, rows.device), mlp)

    if grouped is not None and exchange.counts_on_device:
        if len(counts) == 1:  # all rows are this expert's, or are never read
            return run(len(rows), [len(rows)])
        if backend.counts_on_device(grouped.mlp, (len(rows), 1)):
            return run(len(rows), counts)
    sizes = counts.tolist()
    results = rows if rows.dtype == dtype else torch.empty_like(rows, dtype=dtype)
    if total := sum(sizes):
        results[:total] = run(total, sizes)
    return results


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    """Put the layer's label before an error's message. The buffer serves all layers, and cannot know which called."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if type(error) in (RuntimeError, ValueError) and not str(error).startswith(label):
            raise type(error)(f"{label}: {error}") from error
        raise


class _Layer(NamedTuple):
    dispatcher: Dispatcher
    ep_group: ExpertGroup
    training: bool


@contextlib.contextmanager
def decoding(model: nn.Module, num_tokens: int) -> Iterator[None]:
    """Around one forward pass of `model`, on all ranks: let its MoE layers use the decode buffer.

    A layer does so if its section has `decode`, if it is in `eval()` with gradients off, and if no rank has more
    tokens than `decode.max_tokens_per_rank`. Otherwise it exchanges its tokens as usual, on all ranks alike. Its
    `explain()` says which happened, and why.

    Args:
        model: any module that contains the layers, or a DeepSpeed engine.
        num_tokens: how many tokens this rank gives the layers in this step, padding included. A rank that has none
            passes 0, and still runs the model on an empty batch.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model should be an nn.Module, not {type(model).__name__}.")
    groups = defaultdict(list)
    for _, module, dispatcher in dispatchers(model):
        if dispatcher.decoder is not None:
            raise RuntimeError("decoding() is already active for this model. Enter it once for each step.")
        if (ep_group := dispatcher.expert_group()) is not None:
            groups[ep_group.process_group].append(_Layer(dispatcher, ep_group, module.training))
    if not groups:
        _read_count(num_tokens)
    with contextlib.ExitStack() as stack:
        for layers in groups.values():
            stack.enter_context(_abandoning(layers[0].ep_group.process_group))
            for layer, schedule in zip(layers, _agree(layers, num_tokens), strict=True):
                stack.enter_context(_scheduled(layer, schedule))
        yield


def _agree(layers: list[_Layer], num_tokens: int) -> list[Decoder | Ordinary]:
    """Exchange the group's token counts and modes, and choose each layer's schedule, alike on all ranks."""
    ep_group = ExpertGroup(layers[0].ep_group.process_group, "decoding")
    exchange, was_plain = _exchanges.get(ep_group.process_group) or (open_exchange(ep_group, plain=True), None)
    with failure_shared(exchange.enter_step):
        num_tokens = _read_count(num_tokens)
    settings = [layer.dispatcher.settings for layer in layers]
    plain = any(each.backend == "torch" for each in settings)
    device = exchange.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    modes = digest([layer.training for layer in layers], torch.is_grad_enabled(), autocast)
    limits = digest(
        [each.decode and (each.decode.max_tokens_per_rank, each.decode.quantize) for each in settings], plain
    )
    notices = exchange.enter_step(notice(Kind.STEP, num_tokens, modes, limits))
    check_kinds(ep_group, notices)
    _, tokens, all_modes, all_limits, *_ = zip(*notices, strict=True)

    schedules: list[Decoder | Ordinary] = []
    for layer, decode in zip(layers, (each.decode for each in settings), strict=True):
        if len(set(all_limits)) > 1:
            schedules.append(Ordinary("the ranks differ in moe_npu.decode or moe_npu.backend", "Set them alike"))
        elif decode is None:
            schedules.append(Ordinary("the moe_npu section has no 'decode'", 'Add "decode": {} to it'))
        elif len(set(all_modes)) > 1:
            schedules.append(Ordinary("the ranks differ in training mode, gradient mode or autocast", "Set them alike"))
        elif layer.training:
            schedules.append(Ordinary("the layer is in training mode", "Call eval()"))
        elif max(tokens) > decode.max_tokens_per_rank:
            busiest, limit = ep_group.global_rank(tokens.index(max(tokens))), decode.max_tokens_per_rank
            reason = f"rank {busiest} has {max(tokens)} tokens, and moe_npu.decode.max_tokens_per_rank is {limit}"
            schedules.append(Ordinary(reason, "That is as it should be for a prefill; otherwise raise the limit"))
        else:
            if was_plain != plain:
                exchange, was_plain = _exchanges[ep_group.process_group] = open_exchange(ep_group, plain), plain
            schedules.append(Decoder(exchange, num_tokens, max(*tokens, 1), decode))
    return schedules


@contextlib.contextmanager
def _abandoning(group: dist.ProcessGroup) -> Iterator[None]:
    """If the block raises, give up the step, so that the peers do not wait for this rank."""
    try:
        yield
    except BaseException:
        if group in _exchanges:
            _exchanges[group][0].abandon_step()
        raise


@contextlib.contextmanager
def _scheduled(layer: _Layer, schedule: Decoder | Ordinary) -> Iterator[None]:
    dispatcher, earlier = layer.dispatcher, layer.dispatcher.info
    dispatcher.decoder = schedule
    if isinstance(schedule, Decoder):
        dispatcher.decoder_group = DecodingGroup(layer.ep_group, schedule.exchange)
    try:
        yield
    finally:
        dispatcher.decoder = dispatcher.decoder_group = None
        if dispatcher.info is not None and dispatcher.info is not earlier:
            dispatcher.info = schedule.explain(dispatcher.info)


def _read_count(num_tokens: int) -> int:
    return read_size("num_tokens", num_tokens, 0, 2**31 - 1)
