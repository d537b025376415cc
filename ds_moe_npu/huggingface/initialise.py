"""Initialising a converted model. Ranks with the same seed would otherwise all draw the same experts."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ds_moe_npu.engine import equal_experts
from ds_moe_npu.huggingface.block import LOADED, ParallelExperts, blocks
from ds_moe_npu.intercept import replaced


def initialise_whole_stacks(model: Any) -> None:
    """Make the model's `_init_weights` give each expert the values that it would get unconverted.

    Other code fills the shards as they are, and the engine checks the result.
    """
    model._init_weights = functools.partial(_init_weights, model)
    for block in blocks(model).values():
        equal_experts.note_sharded(block)


def _init_weights(model: Any, module: nn.Module) -> None:
    with contextlib.ExitStack() as stack:
        for block in (module, *module.children()):  # Some models initialise the experts from the module around them.
            if isinstance(block, ParallelExperts) and block.ep_size > 1:
                for name in block.stacks():
                    stack.enter_context(_shown_whole(block, name))
        type(model)._init_weights(model, module)


@contextlib.contextmanager
def _shown_whole(block: ParallelExperts, name: str) -> Iterator[None]:
    """Inside, the block has a whole stack under this name. What is written to this rank's part of it is kept."""
    own, rows = block.get_parameter(name), slice(block.held.start, block.held.stop)
    # transformers does not initialise a loaded weight, and one that ZeRO-3 has partitioned has no values here.
    if getattr(own, LOADED, False) or not own.numel():
        yield
        return
    whole = nn.Parameter(own.new_zeros(block.num_experts, *own.shape[1:]), own.requires_grad)
    whole.data[rows] = own.data
    with replaced(block._parameters, name, whole):
        yield
    with torch.no_grad():
        own.copy_(whole[rows])
