"""Reading a model's sizes from its config, for `bench` and `plan`. Only `plan` needs torch and transformers."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ds_moe_npu.config import MAX_EXPERTS
from ds_moe_npu.config.source import entries

# What the families call each size. The first key that is set counts: beside an expert width, `intermediate_size` is
# that of the dense layers, and with a latent size the experts never see the model's own.
_KEYS = {
    "hidden": ("moe_latent_size", "d_model", "hidden_size"),
    "width": ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size", "ffn_hidden_size"),
    "experts": ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"),
    "k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_topk",
        "moe_top_k",
        "moe_k",
    ),
}
_LANGUAGE_MODELS = ("text_config", "llm_config", "language_config", "thinker_config")
_MAX_BYTES = 2**26  # of a file of weights that is named by mistake
_MAX_LAYERS, _MAX_SIZE = 512, 2**24
# Patterns for a config's keys, with the least and the greatest value. The first that matches counts.
_RANGES = {
    r"(text_config\.)?num_hidden_layers": (1, _MAX_LAYERS),
    r".*(layers|depth)": (-_MAX_LAYERS, _MAX_LAYERS),  # of other parts, which may be absent or count from the end
    r".*experts": (0, MAX_EXPERTS),
    r"(text_config\.)?(vocab_size|hidden_size|moe_intermediate_size|num_(attention|key_value)_heads)": (1, _MAX_SIZE),
    r".*(intermediate_size|head_dim)": (0, _MAX_SIZE),
}


class Layer(NamedTuple):
    """The routed experts of one layer."""

    experts: int
    k: int
    hidden: int
    width: int
    weights: int
    sides: int  # rows plus columns, over all matrices: LoRA has so many weights for each of its ranks

    @property
    def largest_stack(self) -> int:
        """The weights of the up projections, with their gates."""
        return self.weights - self.experts * self.hidden * self.width


class Sizes(NamedTuple):
    name: str
    dense: int  # weights outside the routed experts
    dense_sides: int  # as `Layer.sides`, of the linear layers but the head
    depth: int
    hidden: int
    vocabulary: int
    layers: Sequence[Layer]

    @property
    def experts(self) -> int:
        return sum(layer.weights for layer in self.layers)

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def largest_layer(self) -> Layer:
        return max(self.layers, key=lambda layer: layer.weights)

    @property
    def dense_in_layer(self) -> float:
        return max(self.dense - 2 * self.embedding, 0) / self.depth


def read_layer_sizes(model: Path) -> dict[str, int]:
    """One MoE layer's `hidden`, `width`, `experts` and `k`. `model` is a config.json, or the folder that holds it."""
    path = model.expanduser()
    path = path / "config.json" if path.is_dir() else path
    for section in _sections(_load(path)):
        if any(section.get(key) for key in _KEYS["experts"]):
            try:
                return {name: _size(section, keys)[1] for name, keys in _KEYS.items()}
            except ValueError as error:
                raise ValueError(f"{path}: {error} Give the sizes with --shape T,H,F,E,K instead.") from None
    raise ValueError(f"{path} describes no model with experts: it sets none of {', '.join(_KEYS['experts'])}.")


def read_sizes(path: str | os.PathLike[str]) -> Sizes:
    """`path` is a config file, a folder with one, or a model's name on the Hugging Face Hub. No weight is read."""
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedConfig

    from ds_moe_npu.experts.module import is_from_transformers
    from ds_moe_npu.utils.model_configs import named_class, own_config

    # Before transformers acts on them: it would build a million layers, or divide by zero.
    for keys, value in entries(PreTrainedConfig.get_config_dict(path)[0]):
        name = ".".join(keys)
        limits = next((limits for pattern, limits in _RANGES.items() if re.fullmatch(pattern, name)), None)
        if limits and isinstance(value, int):
            _check(name, value, *limits)
    config = own_config(path)
    own = named_class(config.architectures)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config) if own is None else own(config)
    text = config.get_text_config()
    if not (stacks := [module for module in model.modules() if is_from_transformers(module)]):
        raise ValueError(f"{type(model).__name__} has no experts that use transformers' experts interface.")
    layers = [_layer(module, text) for module in stacks]
    linears = [
        each
        for each in model.modules()
        if isinstance(each, torch.nn.Linear) and each is not model.get_output_embeddings()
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
    from ds_moe_npu.hf.compute import matrix_names

    key, k = _size({key: getattr(config, key, None) for key in _KEYS["k"]}, _KEYS["k"])
    shapes = [getattr(experts, name).shape for name in matrix_names(experts)]
    count, *sides = shapes[1]
    hidden, width = reversed(sides) if experts.is_transposed else sides
    _check("expert width", width, 1, _MAX_SIZE)
    _check(key, k, 1, count)
    weights = sum(stack.numel() for stack in experts.parameters())
    return Layer(count, k, hidden, width, weights, sum(count * (rows + columns) for _, rows, columns in shapes))


def _check(name: str, value: int, least: int, greatest: int) -> None:
    if not least <= value <= greatest:
        raise ValueError(f"The model's {name} is {value}, but it should be from {least} to {greatest:,}.")


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES)
        config = json.loads(data)
    except OSError as error:
        raise ValueError(
            f"{path} cannot be read: {error.strerror}. --model takes a config.json on this machine, or its folder."
        ) from error
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not valid JSON: {error}. If it is a config.json, save the file as UTF-8."
        ) from error
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. --model takes a model's config.json.") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not one JSON object. --model takes a model's config.json.")
    return config


def _sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Where the sizes may stand: in the language model of a model with several towers, or else at the top."""
    for key in _LANGUAGE_MODELS:
        if isinstance(config.get(key), dict):
            yield from _sections(config[key])
    feed_forward = config.get("ffn_config")  # DBRX
    yield {**feed_forward, **config} if isinstance(feed_forward, dict) else config


def _size(section: Mapping[str, Any], keys: tuple[str, ...]) -> tuple[str, int]:
    """The first of these keys that is set, and its value."""
    key = next((key for key in keys if section.get(key) is not None), None)
    if key is None:
        raise ValueError(f"The model's config sets none of {', '.join(keys)}.")
    value = section[key]
    # A list has an entry for each layer or for each modality, text first.
    size = value[0] if isinstance(value, list) and value else value
    if type(size) is not int or size < 1:
        raise ValueError(f"The model's {key} is {json.dumps(value)}, but it should be a whole number above 0.")
    return key, size
