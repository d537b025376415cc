"""Each kernel of the back end against a loop in fp32 on the CPU, with skewed routes, dropped slots and an idle expert.

The loop is the `torch` back end's. On a CPU, the back end under test is the same one only if the extension has failed
to build, which the doctor reports by itself.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.cli.doctor.checks import Check, Site
from ds_moe_npu.kernels.indices import Groups, Permutation
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.kernels.mlp import MLP, Activation, Chunk, ClampedSwiGLU, Projection, stacked
from ds_moe_npu.kernels.packed import Packed
from ds_moe_npu.utils.private import TORCH

EXPERTS, CHOICES = 8, 2
_ONE_ROW_EACH = [1] * EXPERTS
_SWIGLU = Activation("silu", gated=True)
_CLAMPED = Activation(ClampedSwiGLU(1.5, 1.702, 1.0, interleaved=True))


def checks(site: Site, dtype: torch.dtype) -> Iterator[Check]:
    count, hidden, width = site.sizes()
    # The routes are worked out on the host, so that one wrong kernel fails one check.
    ids = (torch.rand(count, CHOICES).square() * EXPERTS).long().remainder(EXPERTS)
    ids[ids == 2] = EXPERTS
    counts = [int((ids == expert).sum()) for expert in range(EXPERTS)]
    _, host = site.plain.sort_and_permute(ids, ids, counts)
    rows, groups, ids = host.rows, site.backend.groups(counts, site.device), ids.to(site.device, torch.int32)
    permutation = Permutation(rows, host.row_of_slot.to(site.device), host.find_slot_of_row().to(site.device))

    random = partial(site.random, dtype)
    tokens, inputs = random(count, hidden), random(rows, hidden)
    pre, grad = random(rows, 2 * width), random(rows, width)
    weight, bias = random(EXPERTS, 2 * width, hidden), random(EXPERTS, 2 * width)
    weights = site.random(torch.float32, count, CHOICES)

    def check(what: str, operator: str, kernel: str | Callable, *args: Any, **kwargs: Any) -> Check:
        """`kernel` names a method of the back end, or is a function that takes the back end first."""
        ours, plain = (
            partial(getattr(backend, kernel) if isinstance(kernel, str) else partial(kernel, backend), **kwargs)
            for backend in (site.backend, site.plain)
        )
        name = f"{what} ({operator})" if operator and site.backend.name == "ascend" else what
        return Check(name, partial(ours, *args), partial(_rounded, partial(plain, *_on_cpu(args)), dtype))

    if dtype == torch.float32:
        yield check("sort", "aclnnMoeTokenPermute", _row_of_slot, tokens, ids, counts)
    yield check("permute", "aclnnMoeTokenPermute", "permute", tokens, permutation)
    yield check("permute gradient", "aclnnMoeTokenPermuteGrad", "unpermute", inputs, permutation)
    yield check("unpermute", "aclnnMoeTokenUnpermute", "unpermute", inputs, permutation, weights)
    yield check(
        "unpermute gradient", "aclnnMoeTokenUnpermuteGrad", "unpermute_backward", tokens, inputs, permutation, weights
    )
    gmm = "npu_grouped_matmul"
    yield check("matmul, stacked weights", gmm, "grouped_matmul", inputs, groups, weight, bias)
    yield check("matmul, listed weights", gmm, "grouped_matmul", random(rows, hidden), groups, list(weight), list(bias))
    yield check("matmul input gradient", gmm, "grouped_matmul", pre, groups, list(weight), backward=True)
    yield check("matmul weight gradient", gmm, "grouped_weight_grad", pre, inputs, groups)
    yield check("matmul bias gradient", gmm, "grouped_weight_grad", pre, pre.new_ones(rows, 1), groups)
    for bits in (8, 4):
        packed = Packed.empty(weight, bits, torch.device("cpu"))
        for expert, matrix in enumerate(weight):
            packed.store(expert, matrix)
        packed = Packed._make(each.to(site.device) for each in packed)
        yield check(f"unpack {bits} bits", "npu_anti_quant" * (bits == 4), _unpacked, packed)
        if site.backend.multiplies_packed(packed, dtype, _ONE_ROW_EACH):
            yield check(f"matmul, {bits}-bit weights", gmm, _packed_matmul, inputs, groups, packed, bias)
    yield check("swiglu", "npu_swiglu", "activate", pre, _SWIGLU)
    yield check("swiglu gradient", "npu_swiglu_backward", _activation_grad, grad, pre, _SWIGLU)
    weighted = "weighted_activate_backward"
    yield check("weighted swiglu gradient", "", weighted, grad, pre, _SWIGLU, permutation, weights, True)
    if site.backend.has_kernel(_CLAMPED):
        yield check("clamped swiglu", "", "activate", pre, _CLAMPED)
        yield check("weighted clamped swiglu gradient", "", weighted, grad, pre, _CLAMPED, permutation, weights, True)

    up, down = weight / hidden**0.5, random(EXPERTS, hidden, width) / width**0.5
    mlp = MLP((Projection(up),), Projection(down), _SWIGLU)
    if site.backend.counts_on_device(mlp, (count, CHOICES)):
        chunk = Chunk(tokens, ids, weights, torch.tensor(counts, dtype=torch.int32, device=site.device))
        yield check("experts, counts on the device", "", _step, chunk, mlp, random(count, hidden))


def _row_of_slot(backend: Backend, tokens: Tensor, ids: Tensor, counts: Sequence[int]) -> Tensor:
    return backend.sort_and_permute(tokens, ids, counts)[1].row_of_slot


def _unpacked(backend: Backend, packed: Packed) -> Tensor:
    return backend.unpack(packed, packed.scales.dtype)


def _packed_matmul(backend: Backend, rows: Tensor, groups: Groups, packed: Packed, bias: Tensor) -> Tensor:
    weight = packed if backend.multiplies_packed(packed, rows.dtype, _ONE_ROW_EACH) else _unpacked(backend, packed)
    return backend.grouped_matmul(rows, groups, weight, bias)


def _activation_grad(backend: Backend, grad: Tensor, pre: Tensor, activation: Activation) -> Tensor:
    return backend.differentiate(pre, activation)[1](grad)


def _step(backend: Backend, chunk: Chunk, mlp: MLP, grad: Tensor) -> list[Tensor]:
    """The output, then the gradients of the tokens, of the routing weights and of the experts' weights."""
    hidden, saved = backend.mlp_up(chunk, mlp, keep=True)
    output, backward = backend.mlp_down(hidden, saved, mlp), backend.mlp_backward([saved], mlp, [True, True])
    return [
        output,
        *backward.input_grads(grad),
        *(stacked(each) for each in backward.weight_grads() if each is not None),
    ]


def _on_cpu(value: Any) -> Any:
    """A kernel's argument as the reference takes it: on the CPU, in fp32, and with the counts as a list."""
    if isinstance(value, Tensor):
        return value.cpu().float() if value.is_floating_point() else value.cpu()
    if isinstance(value, Groups):
        return Groups(value.tokens_per_expert, None)
    if isinstance(value, Chunk):
        return Chunk._make([*_on_cpu(value[:3]), torch.as_tensor(value.tokens_per_expert).tolist()])
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(_on_cpu, value))
    return value


def _rounded(reference: Callable[[], Any], dtype: torch.dtype) -> list[Tensor]:
    """The results in the kernel's dtypes. Indices and the routing weights' gradient, both [T, K], keep their own."""
    results = TORCH.get("tree_leaves")(reference())
    return [result if result.shape[1:] == (CHOICES,) else result.to(dtype) for result in results]
