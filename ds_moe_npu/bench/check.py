"""Whether a contender's values are right: its output and all its gradients, against a plain loop in fp32."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.bench.contenders import arranged
from ds_moe_npu.bench.workload import Workload, route

# For the relative difference of the worst token or matrix. One token sent to one wrong expert is far beyond either.
TOLERANCE = {"bfloat16": 0.05, "float32": 1e-3}
PROBES = 16


def reference(workload: Workload) -> list[Tensor]:
    """The `digest` of the right values. Each rank's tokens in turn visit all ranks, and what they get is summed."""
    case, training = workload.case, workload.case.training
    given = {"router": workload.router, "gate_up_proj": workload.gate_up, "down_proj": workload.down}
    router, gate_up, down = (weight.detach().float().requires_grad_(training) for weight in given.values())
    for source in range(case.ranks):
        both = torch.cat([workload.tokens, workload.output_grad]).float()
        dist.broadcast(both, source)
        tokens = both[0].detach().requires_grad_(training)
        ids, weights = route(tokens, router, case.shape.k)
        output, ids = torch.zeros_like(tokens), ids.cpu()  # one wait for the device, and not one for each expert
        for expert, first, second in zip(workload.experts, gate_up.unbind(), down.unbind(), strict=True):
            rows, slots = (index.to(tokens.device) for index in torch.where(ids == expert))
            gate, up = (tokens[rows] @ first.T).chunk(2, dim=1)
            output.index_add_(0, rows, weights[rows, slots, None] * ((functional.silu(gate) * up) @ second.T))
        sums = [output.detach()]
        if training:
            router.grad = None
            output.backward(both[1])
            sums += _grads(tokens, router)
        for part in sums:
            dist.all_reduce(part)
        if source == workload.rank:
            own = sums
    return digest([*own, *_grads(gate_up, down)] if training else own, given)


def digest(results: list[Tensor], parameter_names: Iterable[str]) -> list[Tensor]:
    """A step's results as rows to compare: one for each token, and one for each matrix of weights.

    A matrix's gradient is multiplied by a few fixed random vectors, so that no copy of it has to be kept.
    """
    rows = [result.float().flatten(0, -2) for result in results[:2]]
    if weight_grads := results[2:]:
        for grads in arranged(zip(parameter_names, weight_grads, strict=True)):
            probes = torch.randn(grads[0].shape[1], PROBES, generator=torch.Generator().manual_seed(0))
            probes = probes.to(grads[0].device)
            rows.append(torch.stack([(grad.float() @ probes).flatten() for grad in grads]))
    return rows


def largest_difference(actual: list[Tensor], expected: list[Tensor]) -> Tensor:
    """The relative difference of this rank's worst row, [1].

    A row that is small by chance has large relative rounding errors, so it counts as one of the average size.
    """
    differences = []
    for rows, wanted in zip(actual, expected, strict=True):
        sizes = wanted.norm(dim=1)
        differences.append((rows - wanted).norm(dim=1) / sizes.maximum(sizes.mean()).clamp(min=1e-6))
    # JSON has no NaN, and no collective promises to pass one on.
    return torch.cat(differences).nan_to_num(torch.finfo(torch.float32).max).amax(0, keepdim=True)


def _grads(*leaves: Tensor) -> list[Tensor]:
    return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
