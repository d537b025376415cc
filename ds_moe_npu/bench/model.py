"""The shape of a model's MoE layers, from its config.json. Neither transformers nor the weights are needed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ds_moe_npu.bench.cases import Shape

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
_MOST_BYTES = 2**26  # of a file of weights that is named by mistake
_WAY_OUT = "Give the sizes with --shape T,H,F,E,K instead."


def read_shape(model: Path, tokens: int) -> Shape:
    """`model` is a config.json, or the folder that holds it."""
    path = model.expanduser()
    path = path / "config.json" if path.is_dir() else path
    for section in _sections(_load(path)):
        if any(section.get(key) for key in _KEYS["experts"]):
            sizes = {name: _size(path, section, keys) for name, keys in _KEYS.items()}
            return Shape(tokens=tokens, **sizes)
    raise ValueError(f"{path} describes no model with experts: it sets none of {', '.join(_KEYS['experts'])}.")


def _load(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES)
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


def _size(path: Path, section: dict[str, Any], keys: tuple[str, ...]) -> int:
    key = next((key for key in keys if section.get(key) is not None), None)
    if key is None:
        raise ValueError(f"{path} sets none of {', '.join(keys)}. {_WAY_OUT}")
    value = section[key]
    # A list has an entry for each layer or for each modality, text first.
    size = value[0] if isinstance(value, list) and value else value
    if type(size) is not int or size < 1:
        raise ValueError(f"{path} has {key} = {json.dumps(value)}, which is not a whole number above 0. {_WAY_OUT}")
    return size
