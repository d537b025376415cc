"""`decoding`: the ranks agree once, for a whole model step, whether their layers use the decode buffer."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ds_moe_npu.decode.call import read_size
from ds_moe_npu.decode.choice import open_exchange
from ds_moe_npu.decode.exchange import Exchange
from ds_moe_npu.decode.notice import Kind, check_kinds, digest, failure_shared, notice
from ds_moe_npu.decode.schedule import Decoder, DecodingGroup, Ordinary
from ds_moe_npu.dispatch import Dispatcher, ExpertGroup, dispatchers

_exchanges: dict[dist.ProcessGroup, tuple[Exchange, bool]] = {}  # and whether it is the plain one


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
    """The schedule of each layer of one group, from values that all its ranks have seen."""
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
