"""The route on Ascend: torch_npu's operators, after every check that the host can make."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.backends.ascend import decode
from ds_moe_npu.decode import arithmetic, slots
from ds_moe_npu.decode.call import Answers, Call, Dispatched, Tokens
from ds_moe_npu.decode.header import Header, Kind, header
from ds_moe_npu.decode.limits import Limits, checked_limits
from ds_moe_npu.decode.routes.collectives import Collectives
from ds_moe_npu.decode.routes.interface import Route
from ds_moe_npu.decode.sizes import MIB
from ds_moe_npu.dispatch import Batch


class AscendRoute(Route):
    """The operators exchange no headers. A rank whose input is bad raises, and its peers time out."""

    name = "Ascend's dispatch and combine v2"

    def __init__(self, collectives: Collectives, family: str) -> None:
        self.link, self.device, self._collectives, self._chip = (
            collectives.link,
            collectives.device,
            collectives,
            family,
        )
        mine = header(Kind.STEP, decode.buffer_mib(), decode.groups_joined())
        _, buffers, joined, *_ = zip(*collectives.share(mine), strict=True)
        self._buffer_mib = min(buffers)
        self._communicator = decode.Communicator(self.link.group, max(joined))
        self.group_name, self.window_bytes = self._communicator.name, 2 * self._buffer_mib * MIB

    def share(self, header: Header) -> list[Header]:
        return self._collectives.share(header)

    def refusal(self, call: Call) -> str:
        try:
            checked_limits(self._chip, call, 2, self._buffer_mib)
        except ValueError as error:
            return str(error).rstrip(".")
        return ""

    def experts_on_device(self, batch: Batch) -> Callable[[Tensor, Tensor], Tensor] | None:
        experts = batch.experts.grouped
        if experts is None or not decode.fits_one_call(experts.mlp):
            return None
        return functools.partial(decode.run_experts, batch.backend, experts.cast(batch.experts.dtype))

    def dispatch(self, call: Call, tokens: Tokens, trusted: bool) -> Dispatched:
        limits = self._limits(call, tokens.ids, tokens.mask, tokens.waits)
        weighted = _weighs_in_dispatch(limits)
        if weighted and tokens.weights is None:
            raise ValueError(f"expert_scales is missing, and {limits} needs it in dispatch.")
        if not trusted:
            slots.places_of(call, self.link.rank, tokens.ids, tokens.mask)
            if tokens.mask is not None and tokens.mask.dim() == 1 and (tokens.mask[1:] & ~tokens.mask[:-1]).any():
                raise ValueError("On Ascend a 1-D x_active_mask has every True before any False. Pass it as [B, K].")
        ids, keywords = _common(call, limits, tokens.ids, tokens.mask, tokens.waits)
        outputs = self._communicator.dispatch(
            _padded(tokens.x, len(ids), 1),  # quantising a row of zeros divides by zero
            ids,
            call.placement.experts,
            scales=tokens.smoothing,
            expert_scales=_padded(tokens.weights, len(ids)) if weighted and tokens.weights is not None else None,
            quant_mode=2 if call.int8 else 0,
            expert_token_nums_type=0 if tokens.running_totals else 1,
            comm_alg="" if limits.algorithm == "fullmesh_v1" else limits.algorithm,
            **keywords,
        )
        return Dispatched(*outputs)

    def combine(self, call: Call, answers: Answers) -> Tensor:
        limits, local = self._limits(call, answers.ids, answers.mask, answers.waits), answers.local
        weighted = _weighs_in_dispatch(limits)
        if weighted and answers.expand_scales is None:
            raise ValueError(f"expand_scales is missing, and {limits} needs it. It is dispatch's last result.")
        if call.int8 and limits.algorithm == "fullmesh":
            raise ValueError(f"There is no support for comm_quant_mode=2 in {limits}. It needs 'hierarchy'.")
        ids, keywords = _common(call, limits, answers.ids, answers.mask, answers.waits)

        # The operator adds the terms that never travel, as far as it can. See `_common` for constant experts.
        inside = {} if call.const else {"ori_x": local.x if call.copy else None}
        if limits.shared and not call.const:
            inside["shared_expert_x"], local = local.shared_x, local._replace(shared_x=None)
        addend = arithmetic.local_sum(call if call.const else call._replace(copy=0), answers._replace(local=local))
        output = self._communicator.combine(
            answers.rows.contiguous(),
            ids,
            answers.assist,
            answers.counts,
            _padded(answers.weights, len(ids)),
            experts=call.placement.experts,
            expand_scales=answers.expand_scales if weighted else None,
            comm_quant_mode=2 if call.int8 else 0,
            comm_alg="" if limits.algorithm in ("fullmesh_v1", "fullmesh_v2") else limits.algorithm,
            **{name: _padded(term.to(call.dtype), len(ids)) for name, term in inside.items() if term is not None},
            **keywords,
        )[: len(answers.ids)]
        if answers.mask is not None:  # the operator leaves inactive tokens' rows unwritten
            output = output.masked_fill_(~arithmetic.active_tokens(answers.mask), 0)
        return output if addend is None else (output + addend).to(call.dtype)

    def _limits(self, call: Call, ids: Tensor, mask: Tensor | None, waits: Tensor | None) -> Limits:
        limits = checked_limits(self._chip, call, 0 if mask is None else mask.dim(), self._buffer_mib)
        if limits.algorithm == "fullmesh_v2" and len(ids) != call.most_tokens:
            raise ValueError(f"All ranks need the same number of tokens for {limits}.")
        if waits is not None and self._chip != "A2":
            raise ValueError(f"There is no support for performance_info on an Ascend {self._chip}, only on an A2.")
        if waits is not None and not waits.is_contiguous():
            raise ValueError("performance_info should be contiguous, as the operator adds to it in place.")
        return limits


def _weighs_in_dispatch(limits: Limits) -> bool:
    return limits.chip == "A2" or limits.algorithm == "hierarchy"


def _common(
    call: Call, limits: Limits, ids: Tensor, mask: Tensor | None, waits: Tensor | None
) -> tuple[Tensor, dict[str, Any]]:
    """The ids and the keywords that both operators take.

    With a mask the operators need equal batches, so a rank's is padded with inactive tokens. Without one they need at
    least one token, so an empty batch gets a dummy, which the first K experts then count among their rows.
    """
    ids = ids.int()
    if mask is not None:
        mask = _padded(mask, call.most_tokens)
        filler = torch.arange(call.k, dtype=torch.int32, device=ids.device)
        ids = torch.where(mask.view(len(mask), -1), _padded(ids, len(mask)), filler)
    elif len(ids) == 0:
        ids = torch.arange(call.k, dtype=torch.int32, device=ids.device)[None]
    equal = mask is not None or limits.algorithm == "fullmesh_v2"
    # CANN's releases disagree on the shape of the constant experts' alphas. So with such experts the operators take
    # all that never travel for zero experts, and their terms are added afterwards.
    zero, copy = (call.zero + call.copy + call.const, 0) if call.const else (call.zero, call.copy)
    return ids.contiguous(), {
        "x_active_mask": mask,
        "shared_expert_num": call.placement.shared,
        "shared_expert_rank_num": call.placement.shared_ranks,
        "global_bs": 0 if equal else call.most_tokens * call.placement.ranks,
        # These need newer entry points of CANN, so they are passed only when they are used.
        **({"zero_expert_num": zero, "copy_expert_num": copy} if zero or copy else {}),
        **({} if waits is None else {"performance_info": waits}),
    }


def _padded(tensor: Tensor, rows: int, value: int = 0) -> Tensor:
    missing = rows - tensor.shape[0]
    return torch.cat([tensor, tensor.new_full((missing, *tensor.shape[1:]), value)]) if missing else tensor.contiguous()
