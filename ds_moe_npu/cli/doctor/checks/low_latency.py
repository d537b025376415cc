"""The decode buffer: each half against values that every rank can work out, then a layer that uses it."""

import functools
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ds_moe_npu.cli.doctor.checks import Check, Site
from ds_moe_npu.decode import MoeDistributeBuffer, decoding
from ds_moe_npu.decode.call import Call, Dispatched, RankRoles
from ds_moe_npu.decode.exchange import Kind, notice
from ds_moe_npu.dispatch import ExpertPlacement
from ds_moe_npu.engine.attach import join_groups
from ds_moe_npu.layer import NPUMoE
from ds_moe_npu.utils.log import inform_once

TOKENS, HIDDEN, LOCAL_EXPERTS, K = 8, 1024, 2, 3


def checks(site: Site, dtype: torch.dtype) -> Iterator[Check]:
    if site.ranks == 1:
        return
    buffer = _buffer(dist.group.WORLD)
    roles = RankRoles(site.ranks, LOCAL_EXPERTS * site.ranks)
    if reason := buffer.exchange.refusal(Call(roles, TOKENS, HIDDEN, K, dtype)):
        if dtype == torch.bfloat16:
            inform_once(f"The decode buffer is not checked: {reason}.")
        return
    dispatch, combine = (
        f"npu_moe_distribute_{half}_v2" if site.backend.name == "ascend" else buffer.exchange.name
        for half in ("dispatch", "combine")
    )
    trip = _Trip(site, buffer, dtype)
    yield Check(f"decode dispatch ({dispatch})", partial(trip.arrivals, 0), trip.expected_arrivals)
    if dtype == torch.bfloat16:  # whose tolerance covers int8
        yield Check(f"decode dispatch in int8 ({dispatch})", partial(trip.arrivals, 2), trip.expected_arrivals)
    yield Check(f"decode combine ({combine})", trip.output, trip.expected_output)

    section = {"num_experts": roles.experts, "ep_size": site.ranks, "k": K, "drop_tokens": False}
    config = {"moe_npu": {**section, "intermediate_size": 32, "decode": {}, "backend": site.backend.name}}
    layer = NPUMoE.from_config(config, HIDDEN).to(site.device, dtype).eval()
    join_groups(layer)
    tokens = site.random(dtype, site.rank % 2 * TOKENS, HIDDEN)
    yield Check("layer, decoding", partial(_decode, layer, tokens), partial(torch.no_grad()(layer), tokens))


@functools.cache
def _buffer(group: dist.ProcessGroup) -> MoeDistributeBuffer:
    buffer = MoeDistributeBuffer(group)
    buffer.exchange.share(notice(Kind.STEP))  # the first message settles the transport
    return buffer


def _decode(layer: NPUMoE, tokens: Tensor) -> tuple[Tensor, ...]:
    with torch.no_grad(), decoding(layer, len(tokens)):
        return layer(tokens)


class _Trip:
    """All ranks' tokens, with some choices masked, of which this rank sends its own."""

    def __init__(self, site: Site, buffer: MoeDistributeBuffer, dtype: torch.dtype) -> None:
        self.site, self.buffer, self.experts = site, buffer, LOCAL_EXPERTS * site.ranks
        self.here = ExpertPlacement(self.experts, site.ranks).held_by(site.rank)
        generator, shape = torch.Generator().manual_seed(0), (site.ranks, TOKENS)
        self.x = torch.randn(*shape, HIDDEN, generator=generator).to(dtype)
        self.weights, self.ids = torch.rand(*shape, self.experts, generator=generator).topk(K)
        self.mask = torch.rand(*shape, K, generator=generator) < 0.8
        self.answers = torch.randn(self.experts, HIDDEN, generator=generator).to(dtype)
        self.mine = [t[site.rank].to(site.device) for t in (self.x, self.ids, self.weights, self.mask)]

    def _dispatch(self, quant_mode: int) -> Dispatched:
        x, ids, weights, mask = self.mine
        return self.buffer.npu_moe_distribute_dispatch_v2(
            x, ids, self.experts, expert_scales=weights, x_active_mask=mask, quant_mode=quant_mode
        )

    def arrivals(self, quant_mode: int) -> tuple[Tensor, Tensor]:
        """Each expert's count and the sum of its rows, whose order differs between chips."""
        rows, scales, _, counts, _, _ = (tensor.cpu() for tensor in self._dispatch(quant_mode))
        rows = rows * scales[:, None] if quant_mode else rows.float()
        return counts, torch.stack([part.sum(dim=0) for part in rows[: int(counts.sum())].split(counts.tolist())])

    def expected_arrivals(self) -> tuple[Tensor, Tensor]:
        parts = [self.x[((self.ids == expert) & self.mask).any(dim=2)].float() for expert in self.here]
        return torch.tensor([len(part) for part in parts]), torch.stack([part.sum(dim=0) for part in parts])

    def output(self) -> Tensor:
        """Each expert answers every token with the same row, so a wrong row in dispatch does not show here."""
        _, ids, weights, mask = self.mine
        rows, _, assist, counts, runs, expand_scales = self._dispatch(0)
        answers = self.answers[list(self.here)].repeat_interleave(counts.cpu(), dim=0)
        rows[: len(answers)] = answers.to(rows.device)
        return self.buffer.npu_moe_distribute_combine_v2(
            rows, ids, assist, runs, weights, self.experts, expand_scales=expand_scales, x_active_mask=mask
        )

    def expected_output(self) -> Tensor:
        rank = self.site.rank
        terms = (self.weights * self.mask)[rank, :, :, None] * self.answers[self.ids[rank]]
        return terms.sum(dim=1).to(self.x.dtype)
