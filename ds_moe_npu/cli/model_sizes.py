"""What the planner needs to know of a model, from its config alone."""

import os
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from ds_moe_npu.cli.planner import Layer, Sizes
from ds_moe_npu.config import MOST_EXPERTS
from ds_moe_npu.config.source import entries
from ds_moe_npu.experts.hf_interface import is_from_transformers
from ds_moe_npu.hf.compute import matrix_names

_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_MAX_LAYERS, _MAX_SIZE = 512, 2**24
# Patterns for a config's keys, with the least and the greatest value. The first that matches counts.
_RANGES = {
    r"(text_config\.)?num_hidden_layers": (1, _MAX_LAYERS),
    r".*(layers|depth)": (-_MAX_LAYERS, _MAX_LAYERS),  # of other parts, which may be absent or count from the end
    r".*experts": (0, MOST_EXPERTS),
    r"(text_config\.)?(vocab_size|hidden_size|moe_intermediate_size|num_(attention|key_value)_heads)": (1, _MAX_SIZE),
    r".*(intermediate_size|head_dim)": (0, _MAX_SIZE),
}


def read_sizes(path: str | os.PathLike[str]) -> Sizes:
    """`path` is a config file, a folder with one, or a model's name on the Hugging Face Hub. No weight is read."""
    # Before transformers acts on them: it would build a million layers, or divide by zero.
    for keys, value in entries(PreTrainedConfig.get_config_dict(path)[0]):
        name = ".".join(keys)
        limits = next((limits for pattern, limits in _RANGES.items() if re.fullmatch(pattern, name)), None)
        if limits and isinstance(value, int):
            _check(name, value, *limits)
    config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    own = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config) if own is None else own(config)
    text = config.get_text_config()
    if not (stacks := [module for module in model.modules() if is_from_transformers(module)]):
        raise ValueError(f"{type(model).__name__} has no experts that use transformers' experts interface.")
    layers = [_layer(module, text) for module in stacks]
    linears = [
        each for each in model.modules() if isinstance(each, nn.Linear) and each is not model.get_output_embeddings()
    ]
    return Sizes(
        name=type(model).__name__,
        dense=model.num_parameters() - sum(layer.weights for layer in layers),
        dense_sides=sum(each.in_features + each.out_features for each in linears),
        depth=text.num_hidden_layers,
        hidden=text.hidden_size,
        vocabulary=text.vocab_size,
        layers=layers,
    )


def _layer(experts: Any, config: Any) -> Layer:
    key = next((name for name in _TOP_K if isinstance(getattr(config, name, None), int)), None)
    if key is None:
        raise ValueError(f"The config does not say to how many experts a token goes, under any of {', '.join(_TOP_K)}.")
    shapes = [getattr(experts, name).shape for name in matrix_names(experts)]
    count, *sides = shapes[1]
    hidden, width = reversed(sides) if experts.is_transposed else sides
    _check("expert width", width, 1, _MAX_SIZE)
    _check(key, k := getattr(config, key), 1, count)
    weights = sum(stack.numel() for stack in experts.parameters())
    return Layer(count, k, hidden, width, weights, sum(count * (rows + columns) for _, rows, columns in shapes))


def _check(name: str, value: int, least: int, greatest: int) -> None:
    if not least <= value <= greatest:
        raise ValueError(f"The model's {name} is {value}, but it should be from {least} to {greatest:,}.")
