"""Refusing experts that several layers share. We shard, load and save each layer by itself, which would untie them."""

import re
from collections import defaultdict
from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel

from ds_moe_npu.experts.hf_interface import is_from_transformers
from ds_moe_npu.private import TRANSFORMERS


def refuse_ties(model: nn.Module) -> None:
    """Raise if the model has experts, or any of their Parameters, under two names."""
    names: defaultdict[int, list[str]] = defaultdict(list)
    for name, part in (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)):
        names[id(part)].append(name)
    for experts in filter(is_from_transformers, model.modules()):
        for part in (experts, *experts.parameters()):
            if len(names[id(part)]) > 1:
                raise _refusal("{!r} and {!r} are the same".format(*names[id(part)]))


def refuse_declared_ties(model: PreTrainedModel, stacks: Iterable[str]) -> None:
    """The same for a model that is being built, and would tie some of the weights with these names afterwards."""
    if getattr(model.config, "tie_word_embeddings", False):
        tied = TRANSFORMERS.get("_tied_weights_keys", model) or {}
        for name in stacks:
            if any(re.match(pattern, name) for pair in tied.items() for pattern in pair):
                raise _refusal(f"{type(model).__name__} ties {name!r} to another weight")


def _refusal(tie: str) -> ValueError:
    return ValueError(
        f"{tie}, but experts that are shared or tied cannot be spread over the ranks. Give each layer its own, or keep "
        'them whole and run our kernels on them: experts_implementation="ds_moe_npu", or ZeRO-3 with ep_size 1.'
    )
