"""Our layer and its peers, each holding its own copy of a workload's weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from ds_moe_npu import NPUMoE
from ds_moe_npu.bench.cases import AUTOEP, BLOCKING, OURS, STOCK, TRANSFORMERS, Case
from ds_moe_npu.bench.workload import Workload


class Expert(nn.Module):
    """SwiGLU, as Llama and its descendants write it."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, width, bias=False)
        self.up_proj = nn.Linear(hidden, width, bias=False)
        self.down_proj = nn.Linear(width, hidden, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(tokens)) * self.up_proj(tokens))


def names(case: Case) -> list[str]:
    return [name for name in _BUILDERS if name != BLOCKING or case.ranks > 1]


def build(name: str, workload: Workload) -> nn.Module:
    return _BUILDERS[name](workload).train(not workload.case.decode)


def _ours(workload: Workload, overlap: bool = True) -> nn.Module:
    return _deepspeed_layer(NPUMoE, workload, config={"moe_npu": {"overlap": overlap}})


def _deepspeed_layer(layer_class: Callable[..., Any], workload: Workload, **options: Any) -> nn.Module:
    shape = workload.case.shape
    layer = layer_class(
        shape.hidden,
        Expert(shape.hidden, shape.width).to(workload.tokens),
        num_experts=shape.experts,
        ep_size=workload.case.ranks,
        k=shape.k,
        drop_tokens=False,
        use_rts=False,
        top2_2nd_expert_sampling=False,
        **options,
    ).to(workload.tokens)
    layer.set_deepspeed_parallelism()
    first = workload.rank * layer.num_local_experts
    with torch.no_grad():
        layer.deepspeed_moe.gate.wg.weight.copy_(workload.router)
        for number, expert in enumerate(layer.deepspeed_moe.experts.deepspeed_experts, first):
            expert.gate_proj.weight.copy_(workload.gate_up[number, : shape.width])
            expert.up_proj.weight.copy_(workload.gate_up[number, shape.width :])
            expert.down_proj.weight.copy_(workload.down[number])
    return layer


def _qwen3_block(workload: Workload) -> nn.Module:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

    shape = workload.case.shape
    config = Qwen3MoeConfig(
        hidden_size=shape.hidden,
        moe_intermediate_size=shape.width,
        num_experts=shape.experts,
        num_experts_per_tok=shape.k,
        norm_topk_prob=shape.k > 1,  # as DeepSpeed's gate does
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config)
    block.gate.weight = nn.Parameter(workload.router.clone())
    block.experts.gate_up_proj = nn.Parameter(workload.gate_up.clone())
    block.experts.down_proj = nn.Parameter(workload.down.clone())
    return block


def _transformers(workload: Workload) -> nn.Module:
    if workload.case.ranks > 1:
        raise RuntimeError("this block keeps all its experts on one rank")
    return _qwen3_block(workload)


def _autoep(workload: Workload) -> nn.Module:
    """What `deepspeed.initialize` makes of a Qwen3-MoE block when `expert_parallel` is enabled."""
    from deepspeed.module_inject.auto_ep import AutoEP
    from deepspeed.module_inject.auto_ep_config import parse_autoep_config

    ranks = workload.case.ranks
    decoder_layer: Any = nn.ModuleDict({"mlp": _qwen3_block(workload)})
    model: Any = nn.ModuleDict({"model": nn.ModuleDict({"layers": nn.ModuleList([decoder_layer])})})
    model.config = decoder_layer.mlp.experts.config
    autoep = AutoEP(model, parse_autoep_config({"enabled": True, "autoep_size": ranks, "preset_model": "qwen3_moe"}))
    (spec,) = autoep.ep_parser()
    autoep.replace_moe_layer(spec, ep_size=ranks, ep_rank=workload.rank)
    layer = decoder_layer.mlp.to(workload.tokens)
    layer.set_deepspeed_parallelism()
    return layer


_BUILDERS: dict[str, Callable[[Workload], nn.Module]] = {
    OURS: _ours,
    BLOCKING: functools.partial(_ours, overlap=False),
    STOCK: functools.partial(_deepspeed_layer, MoE),
    AUTOEP: _autoep,
    TRANSFORMERS: _transformers,
}
