"""The bf16 error of our layer and of stock MoE, against a loop in float64 over the same bf16 weights and tokens."""

import argparse

import torch
from torch import Tensor, nn

import common
from ds_moe_npu.cli.bench import add_shape_argument, baselines
from ds_moe_npu.cli.bench.cases import OURS, STOCK, Case
from ds_moe_npu.cli.bench.measure import step
from ds_moe_npu.cli.bench.workload import Workload
from ds_moe_npu.utils.log import columns

QUANTITIES = ("output", "input gradient", "router gradient", "gate and up gradient", "down gradient")


def reference(workload: Workload) -> list[Tensor]:
    given = (workload.tokens[0], workload.router, workload.gate_up, workload.down)
    tokens, router, gate_up, down = leaves = [tensor.cpu().double().requires_grad_() for tensor in given]
    k = workload.case.shape.k
    weights, choices = (tokens @ router.T).softmax(dim=1).topk(k)
    if k > 1:
        weights = weights / weights.sum(dim=1, keepdim=True)
    output = torch.zeros_like(tokens)
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        rows, slots = torch.where(choices == expert)
        gate, up = (tokens[rows] @ first.T).chunk(2, dim=1)
        output = output.index_add(0, rows, weights[rows, slots, None] * ((nn.functional.silu(gate) * up) @ second.T))
    return [output.detach(), *torch.autograd.grad(output, leaves, workload.output_grad[0].cpu().double())]


def computed(name: str, workload: Workload) -> list[Tensor]:
    output, token_grad, *parameter_grads = step(layer := baselines.build(name, workload), workload)
    named = dict(zip(dict(layer.named_parameters()), parameter_grads, strict=True))
    router, gate, up, down = (
        torch.stack([grad for key, grad in named.items() if key.endswith(f"{part}.weight")])
        for part in ("wg", "gate_proj", "up_proj", "down_proj")
    )
    return [output[0], token_grad[0], router[0], torch.cat([gate, up], dim=1), down]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_shape_argument(parser)
    case = Case("accuracy", parser.parse_args().shape)
    errors = {}
    with common.single_rank() as device:
        workload = Workload.make(case, device)
        expected = reference(workload)
        for name in (OURS, STOCK):
            pairs = zip(computed(name, workload), expected, strict=True)
            errors[name] = [f"{(actual.cpu().double() - exact).norm() / exact.norm():.2e}" for actual, exact in pairs]
    print(f"{case.shape}; the norm of the error over the norm of the exact value")
    print(*columns([("", *errors), *zip(QUANTITIES, *errors.values(), strict=True)]), sep="\n")


if __name__ == "__main__":
    main()
