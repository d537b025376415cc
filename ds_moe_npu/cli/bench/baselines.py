"""Our layer and the baselines, each holding its own copy of a workload's weights."""

import functools
import importlib.util
from collections.abc import Callable, Iterable
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_moe_npu import NPUMoE
from ds_moe_npu.cli.bench.cases import AUTOEP, STOCK, TRANSFORMERS, VENDOR, ZENTORCH, Case, Shape
from ds_moe_npu.cli.bench.workload import Weights, Workload, route
from ds_moe_npu.dispatch import ExpertGroup, ExpertPlacement
from ds_moe_npu.engine.attach import join_groups
from ds_moe_npu.kernels import backend_for
from ds_moe_npu.kernels.autograd import Activate, GroupedMatmul, Permute, Unpermute
from ds_moe_npu.kernels.indices import TokensPerExpert, count_bins, expert_of_row
from ds_moe_npu.kernels.mlp import MLP, Activation, Projection

_SWIGLU = Activation("silu", gated=True)
# How the implementations' parameters end, for each field of `Weights`. AutoEP has w1, w3 and w2.
_ENDINGS = (("wg", "gate", "router"), ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"))


def vendor_sequence(
    tokens: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, group: ProcessGroup | None = None
) -> Tensor:
    """Compute each token's weighted sum of its experts' outputs, [T, H], by MindSpeed's and Megatron-Core's steps.

    It calls the back end's kernels directly, so on Ascend each step is one CANN operator. Nothing is checked or
    overlapped. Several ranks exchange their counts, and wait once.

    Args:
        tokens: [T, H].
        ids: [T, K] global expert ids. None may be dropped.
        weights: [T, K].
        gate_up: this rank's e experts, [e, 2F, H], gate first.
        down: [e, H, F].
        group: the expert-parallel group, or None if all experts are here.
    """
    backend = backend_for(tokens)
    ep_group = ExpertGroup(group, "the vendor's sequence") if group is not None and group.size() > 1 else None
    ranks, rank = (ep_group.size, ep_group.rank) if ep_group else (1, 0)
    placement = ExpertPlacement(ranks * len(down), ranks)
    counts = count_bins(ids.long(), placement.experts)
    if ep_group is None and backend.counts_on_device(MLP((Projection(gate_up),), Projection(down), _SWIGLU), ids.shape):
        by_source: TokensPerExpert = counts
        groups = backend.groups(counts, tokens.device)
    else:
        # [source rank, destination rank, expert there]
        table = (ep_group.gather(counts) if ep_group else counts).view(ranks, ranks, placement.per_rank).cpu().numpy()
        by_source, groups = (
            table[rank].ravel().tolist(),
            backend.groups(table[:, rank].sum(axis=0).tolist(), tokens.device),
        )

    def experts(rows: Tensor) -> Tensor:
        pre = GroupedMatmul.apply(backend, groups, rows, None, gate_up)
        return GroupedMatmul.apply(backend, groups, Activate.apply(backend, _SWIGLU, pre), None, down)

    def experts_on_arrivals(rows: Tensor) -> Tensor:
        """The rows arrive sorted by source rank first, and have to leave so."""
        if placement.per_rank == 1:
            return experts(rows)
        local_ids = placement.local_id(expert_of_row(table[:, rank].ravel().tolist(), rows.device).int())
        rows, by_expert = Permute.apply(backend, rows, local_ids[:, None], groups.tokens_per_expert)
        return Unpermute.apply(backend, by_expert, experts(rows), None)

    rows, permutation = Permute.apply(backend, tokens, ids, by_source)
    if ep_group is None:
        rows = experts(rows)
    else:
        sent, received = table[rank].sum(axis=1).tolist(), table[:, rank].sum(axis=1).tolist()
        rows = experts_on_arrivals(_AllToAll.apply(ep_group, rows, sent, received))
        rows = _AllToAll.apply(ep_group, rows, received, sent)
    return Unpermute.apply(backend, permutation, rows, weights.float())


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ep_group: ExpertGroup, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.ep_group, ctx.way_back = ep_group, (received, sent)
        return ep_group.exchange(rows, sent, received).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.ep_group.exchange(grad, *ctx.way_back).wait(), None, None


class Expert(nn.Module):
    """SwiGLU, as Llama and its descendants write it."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, width, bias=False)
        self.up_proj = nn.Linear(hidden, width, bias=False)
        self.down_proj = nn.Linear(width, hidden, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(tokens)) * self.up_proj(tokens))


class VendorLayer(nn.Module):
    """The vendor's sequence behind the plainest router."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.k = workload.case.shape.k
        self.router, self.gate_up_proj, self.down_proj = (
            nn.Parameter(torch.empty_like(weight)) for weight in (workload.router, workload.gate_up, workload.down)
        )

    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens, group = hidden_states.flatten(0, -2), dist.group.WORLD
        ids, weights = route(tokens, self.router, self.k)
        return vendor_sequence(tokens, ids, weights, self.gate_up_proj, self.down_proj, group).view_as(hidden_states)


class ZentorchLayer(VendorLayer):
    """AMD's fused operator behind the same router. It has no backward, and it repacks its weights in place."""

    def __init__(self, workload: Workload) -> None:
        if workload.tokens.device.type != "cpu":
            raise RuntimeError("it runs on CPUs only")
        importlib.import_module("zentorch")
        # It knows packed weights by their address, which an earlier case's may have had.
        torch.ops.zentorch.zentorch_flush_moe_weight_cache()
        super().__init__(workload)

    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens = hidden_states.flatten(0, -2)
        ids, weights = route(tokens, self.router, self.k)
        output, unbiased = torch.empty_like(tokens), (self.gate_up_proj, self.down_proj, None, None)
        torch.ops.zentorch.zentorch_fused_moe(output, tokens, *unbiased, weights, ids.int(), False, "silu")
        return output.view_as(hidden_states)


def names(case: Case) -> list[str]:
    return [*case.settings, *case.baselines]


def build(name: str, workload: Workload) -> nn.Module:
    case = workload.case
    if name in case.settings:
        layer = _deepspeed_layer(NPUMoE, workload, config={"moe_npu": case.settings[name]})
    else:
        layer = _BASELINES[name](workload)
    given = arranged([("router", workload.router), ("gate_up_proj", workload.gate_up), ("down_proj", workload.down)])
    for targets, sources in zip(arranged(layer.named_parameters()), given, strict=True):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    return layer.train(case.training)


def arranged(named: Iterable[tuple[str, Tensor]]) -> Weights:
    """Views of any implementation's parameters, or of their gradients, in one arrangement."""
    found = Weights([], [], [], [])
    for name, tensor in named:
        ending = name.removesuffix(".weight").rpartition(".")[2]
        matrices = tensor.detach().unbind() if tensor.dim() == 3 else [tensor.detach()]
        if ending == "gate_up_proj":
            found.gate.extend(matrix.chunk(2)[0] for matrix in matrices)
            found.up.extend(matrix.chunk(2)[1] for matrix in matrices)
        for field, endings in zip(found, _ENDINGS, strict=True):
            if ending in endings:
                field.extend(matrices)
    return found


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
    if isinstance(layer, NPUMoE):
        join_groups(layer)  # its own method would report that there is no engine
    else:
        layer.set_deepspeed_parallelism()
    return layer


def qwen3_config(shape: Shape, **others: Any) -> Any:
    from transformers import Qwen3MoeConfig

    return Qwen3MoeConfig(
        hidden_size=shape.hidden,
        moe_intermediate_size=shape.width,
        num_experts=shape.experts,
        num_experts_per_tok=shape.k,
        **others,
    )


def _qwen3_block(workload: Workload) -> nn.Module:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    shape = workload.case.shape
    config = qwen3_config(shape, norm_topk_prob=shape.k > 1)  # as DeepSpeed's gate does
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config)
    block.gate.weight = nn.Parameter(torch.empty_like(workload.router))
    for name, local in (("gate_up_proj", workload.gate_up), ("down_proj", workload.down)):
        # A rank may have no room for all the experts. Each copies only its share, so one matrix stands for all.
        every = torch.empty_like(local) if workload.case.ranks == 1 else local[0].expand(shape.experts, -1, -1)
        setattr(block.experts, name, nn.Parameter(every))
    return block


def _transformers(workload: Workload) -> nn.Module:
    """On several ranks, what `DistributedConfig(ep_size=ranks)` makes of the block, short of wrapping it in FSDP."""
    block: Any = _qwen3_block(workload)
    if workload.case.ranks == 1:
        return block
    require_transformers_ep()
    from torch.distributed.device_mesh import init_device_mesh
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    mesh = init_device_mesh(workload.tokens.device.type, (workload.case.ranks, 1), mesh_dim_names=("ep", "tp"))
    plan = {name.partition(".mlp.")[2]: style for name, style in block.experts.config.base_model_ep_plan.items()}
    apply_expert_parallelism(block, mesh["ep"], mesh["tp"], plan, "all_to_all")
    # Each call would unwrap these DTensors anyway. As plain tensors they are filled and checked like everyone's.
    for name, shard in list(block.experts.named_parameters()):
        setattr(block.experts, name, nn.Parameter(torch.empty_like(shard.to_local())))
    return block


def require_transformers_ep() -> None:
    import transformers

    if importlib.util.find_spec("transformers.distributed.expert_parallel") is None:
        raise ImportError(f"transformers {transformers.__version__} has no distributed.expert_parallel")


def require_autoep() -> None:
    if importlib.util.find_spec("deepspeed.module_inject.auto_ep") is None:
        raise ImportError(f"DeepSpeed {deepspeed.__version__} has no AutoEP")


def _autoep(workload: Workload) -> nn.Module:
    """What `deepspeed.initialize` makes of a Qwen3-MoE block when `expert_parallel` is enabled."""
    require_autoep()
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


_BASELINES: dict[str, Callable[[Workload], nn.Module]] = {
    STOCK: functools.partial(_deepspeed_layer, MoE),
    AUTOEP: _autoep,
    TRANSFORMERS: _transformers,
    VENDOR: VendorLayer,
    ZENTORCH: ZentorchLayer,
}
