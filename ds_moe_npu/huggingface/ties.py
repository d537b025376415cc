"""Refusing experts that several layers share. We shard, load and save each layer by itself, which would untie them."""

import itertools
from collections import defaultdict

from torch import nn

from ds_moe_npu.experts.hf_interface import is_from_transformers


def refuse_ties(model: nn.Module) -> None:
    """Raise if the model has experts, or any of their Parameters, under two names."""
    names: defaultdict[int, list[str]] = defaultdict(list)
    for name, part in (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)):
        names[id(part)].append(name)
    for experts in filter(is_from_transformers, model.modules()):
        for part in (experts, *experts.parameters()):
            if len(names[id(part)]) > 1:
                raise _refusal("{!r} and {!r} are the same".format(*names[id(part)]))


def refuse_declared_ties(model: nn.Module) -> None:
    """The same for a model on the meta device, whose weights transformers will tie once it has read them."""
    for part in reversed(list(model.modules())):  # so that the error names the model that declares the tie
        if tied := getattr(part, "all_tied_weights_keys", None):
            experts = {path for path, module in part.named_modules() if is_from_transformers(module)}
            for name in itertools.chain(*tied.items()):
                if name.rpartition(".")[0] in experts:
                    raise _refusal(f"{type(part).__name__} ties {name!r} to another weight")


def _refusal(tie: str) -> ValueError:
    return ValueError(
        f"{tie}, but experts that are shared or tied cannot be spread over the ranks. Give each layer its own, or keep "
        'them whole and run our kernels on them: experts_implementation="ds_moe_npu", or ZeRO-3 with ep_size 1.'
    )
