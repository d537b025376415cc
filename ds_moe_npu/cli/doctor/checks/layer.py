"""The whole layer, forward and backward, under each schedule, against one that has all the experts on the CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.cli.doctor.checks import Check, Site
from ds_moe_npu.dispatch import ExpertPlacement
from ds_moe_npu.engine.attach import join_groups
from ds_moe_npu.experts import SwiGLU
from ds_moe_npu.layer import NPUMoE

LOCAL_EXPERTS = 4
_MIN_MARGIN = 1e-2  # between a token's three best logits


def checks(site: Site, dtype: torch.dtype) -> Iterator[Check]:
    whole, tokens = _reference(site, dtype, LOCAL_EXPERTS)
    ours = _layer(site, dtype, LOCAL_EXPERTS, backend=site.backend.name)
    yield Check("layer on one rank", partial(_step, ours, tokens), partial(_step_on_cpu, whole, tokens))
    if site.ranks == 1:
        return

    whole, tokens = _reference(site, dtype, 2 * site.ranks)
    lopsided = tokens if site.rank == 0 else tokens[:0]
    for name, overlap, inputs in [
        ("layer, blocking exchange", False, tokens),
        ("layer, pipelined exchange", True, tokens),
        ("layer, ranks without tokens", True, lopsided),
    ]:
        ours = _layer(site, dtype, 2 * site.ranks, backend=site.backend.name, ep_size=site.ranks, overlap=overlap)
        join_groups(ours)
        yield Check(name, partial(_step, ours, inputs), partial(_share_of_step, site, whole, inputs))


def _layer(site: Site, dtype: torch.dtype, experts: int, **section: Any) -> NPUMoE:
    """Expert g has the same weights on whichever rank it is."""
    _, hidden, width = site.sizes()
    config = {"moe_npu": {"num_experts": experts, "k": 2, "drop_tokens": False, **section}}
    layer = NPUMoE(hidden, SwiGLU(hidden, width), top2_2nd_expert_sampling=False, config=config)
    held = ExpertPlacement(experts, layer.ep_size).held_by(site.rank % layer.ep_size)
    for seed, expert in zip(held, layer.deepspeed_moe.experts.deepspeed_experts, strict=True):
        expert.initialise(seed)
    router = layer.deepspeed_moe.gate.wg.weight
    torch.nn.init.normal_(router, std=hidden**-0.5, generator=torch.Generator().manual_seed(0))
    return layer.to(site.device, dtype)


def _reference(site: Site, dtype: torch.dtype, experts: int) -> tuple[NPUMoE, Tensor]:
    """A layer in fp32 on the CPU, and tokens on the device whose routes no rounding error can change."""
    count, hidden, _ = site.sizes()
    whole = _layer(site._replace(device=torch.device("cpu")), dtype, experts, backend="torch").float()
    tokens = torch.randn(2 * count + site.rank, hidden).to(dtype)
    best = (tokens.float() @ whole.deepspeed_moe.gate.wg.weight.T).topk(3).values
    is_clear = (best[:, :-1] - best[:, 1:]).amin(dim=1) > _MIN_MARGIN
    return whole, tokens[is_clear][: count + site.rank].to(site.device)


def _step(layer: NPUMoE, tokens: Tensor) -> list[Tensor]:
    """The output, then the gradients of the tokens, of the router and, [e, size], of the experts."""
    tokens = tokens.detach().requires_grad_()
    output, _, _ = layer(tokens)
    leaves = [tokens, layer.deepspeed_moe.gate.wg.weight, *layer.deepspeed_moe.experts.parameters()]
    grad_tokens, grad_router, *grads = torch.autograd.grad(output, leaves, tokens.detach())
    grad_experts = torch.cat([grad.reshape(-1) for grad in grads]).view(layer.num_local_experts, -1)
    return [output, grad_tokens, grad_router, grad_experts.float()]


def _step_on_cpu(whole: NPUMoE, tokens: Tensor) -> list[Tensor]:
    *own, grad_experts = _step(whole, tokens.cpu().float())
    return [*(result.to(tokens.dtype) for result in own), grad_experts]


def _share_of_step(site: Site, whole: NPUMoE, tokens: Tensor) -> list[Tensor]:
    *own, grad_experts = _step_on_cpu(whole, tokens)
    grad_experts = grad_experts.to(site.device)  # the job's collectives may take no CPU tensors
    torch.distributed.all_reduce(grad_experts)
    return [*own, grad_experts.chunk(site.ranks)[site.rank]]
