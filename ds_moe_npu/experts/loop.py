"""Running experts one by one, which is right for any module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ds_moe_npu.kernels.autograd.order import hold_gradients


def run_one_by_one(experts: nn.ModuleList, rows: Tensor, sizes: Sequence[int]) -> Tensor:
    """Call each expert with its rows as [1, 1, n, H]. An idle expert is not called: not every module takes no rows."""
    rows = hold_gradients(rows, experts.parameters(), zeros=True)
    outputs = []
    for index, (expert, part) in enumerate(zip(experts, rows.split(list(sizes)), strict=True)):
        if part.shape[0] == 0:
            continue
        # A copy, because an expert may work in place.
        output = expert(part[None, None].clone())
        output = output[0] if isinstance(output, tuple) else output
        if output.numel() != part.numel():
            raise ValueError(f"Expert {index} turned rows {list(part.shape)} into {list(output.shape)}, another size.")
        outputs.append(output.reshape(part.shape))
    return torch.cat(outputs) if outputs else rows
