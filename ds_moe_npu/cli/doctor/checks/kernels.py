"""Each kernel of the back end against the `torch` back end, with skewed routes, dropped slots and an idle expert."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ds_moe_npu.cli.doctor.check import Check, Site
from ds_moe_npu.kernels.values import Activation, Groups, Layout

EXPERTS, CHOICES = 8, 2


def checks(site: Site, dtype: torch.dtype) -> Iterator[Check]:
    count, hidden, width = site.sizes()
    # The routes are worked out on the host, so that one wrong kernel fails one check.
    ids = (torch.rand(count, CHOICES).square() * EXPERTS).long().remainder(EXPERTS)
    ids[ids == 2] = EXPERTS
    sizes = [int((ids == expert).sum()) for expert in range(EXPERTS)]
    _, host = site.plain.permute(ids, ids, sizes)
    rows, groups = host.rows, Groups.from_host(sizes, site.device)
    layout = Layout(rows, host.row_of_slot.to(site.device), host.slot_of_row.to(site.device))

    random = partial(site.random, dtype)
    tokens, inputs, pre, grad = (
        random(count, hidden),
        random(rows, hidden),
        random(rows, 2 * width),
        random(rows, width),
    )
    weight, bias = random(EXPERTS, 2 * width, hidden), random(EXPERTS, 2 * width)
    slot_weights = site.random(torch.float32, count, CHOICES)
    swiglu, ids = Activation("silu", gated=True), ids.to(site.device, torch.int32)

    def check(what: str, operator: str, kernel: str, *args: Any, **kwargs: Any) -> Check:
        ours, plain = (partial(getattr(backend, kernel), *args, **kwargs) for backend in (site.backend, site.plain))
        return Check(f"{what} ({operator})" if site.backend.name == "ascend" else what, ours, plain)

    if dtype == torch.float32:
        sort = check("sort", "aclnnMoeTokenPermute", "permute", tokens, ids, sizes)
        yield Check(sort.name, lambda: sort.run()[1].row_of_slot, lambda: sort.reference()[1].row_of_slot)
    yield check("permute", "aclnnMoeTokenPermute", "gather_rows", tokens, layout)
    yield check("permute gradient", "aclnnMoeTokenPermuteGrad", "sum_rows", inputs, layout)
    yield check("unpermute", "aclnnMoeTokenUnpermute", "sum_rows", inputs, layout, slot_weights)
    yield check(
        "unpermute gradient", "aclnnMoeTokenUnpermuteGrad", "sum_rows_backward", tokens, inputs, layout, slot_weights
    )
    gmm = "npu_grouped_matmul"
    yield check("matmul, stacked weights", gmm, "grouped_matmul", inputs, groups, weight, bias)
    yield check("matmul, listed weights", gmm, "grouped_matmul", random(rows, hidden), groups, list(weight), list(bias))
    yield check("matmul input gradient", gmm, "grouped_matmul", pre, groups, list(weight), backward=True)
    yield check("matmul weight gradient", gmm, "grouped_weight_grad", pre, inputs, groups)
    yield check("matmul bias gradient", gmm, "grouped_bias_grad", pre, groups)
    yield check("swiglu", "npu_swiglu", "activate", pre, swiglu)
    yield check("swiglu gradient", "npu_swiglu_backward", "activate_backward", grad, pre, swiglu)
