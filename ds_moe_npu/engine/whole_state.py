"""Gathering a state dict that has every rank's experts, for a saver that does not know of expert parallelism."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from ds_moe_npu.checkpoint.format import ExpertKey
from ds_moe_npu.engine import shards, zero3

State = Mapping[str, Any]


def is_partial(model: nn.Module, state: State | None = None, *, adapters_only: bool = False) -> bool:
    """Whether this state dict, by default the model's own, has only some of a layer's experts.

    Args:
        adapters_only: look only at the entries that PEFT may save.
    """
    layers = _layers(model)
    if not (parallel := [layer for layer in layers.values() if layer.ep_size > 1]):
        return False
    state, sharded = model.state_dict() if state is None else state, shards.sharded_by_key(model)
    if shards.stray_marks(state, sharded):
        return True
    numbers = defaultdict(set)
    for name in _adapter_keys(model, state) if adapters_only else state:
        if name in sharded and state[name].shape != sharded[name].whole_shape and sharded[name].shard.ep_size > 1:
            return True
        if key := ExpertKey.parse(name):
            numbers[key.layer].add(key.number)
    found = ((_layer_at(layers, prefix) or parallel[0], present) for prefix, present in numbers.items())
    return any(layer.ep_size > 1 and len(present) < layer.num_experts for layer, present in found)


def gather(
    model: nn.Module, state: State | None = None, *, adapters_only: bool = False, on_all_ranks: bool = False
) -> dict[str, Any]:
    """The state dict as it would be with `ep_size` 1, in rank 0's host memory. A collective. Other ranks get `{}`.

    Args:
        state: this rank's state dict, if it is not to be the model's own.
        adapters_only: gather only the entries that PEFT may save.
        on_all_ranks: give every rank the result, on the device of each weight.
    """
    for layer in filter(shards.is_converted, model.modules()):
        layer.join()  # type: ignore[operator]
    state, sharded = model.state_dict(keep_vars=True) if state is None else state, shards.sharded_by_key(model)
    if stray := shards.stray_marks(state, sharded):
        raise RuntimeError(f"The state dict has shards beside {stray[0]}, a name that this model lacks. Pass its own.")
    needed = _adapter_keys(model, state) if adapters_only else state
    # PEFT saves the embeddings too, for instance if the vocabulary has been resized.
    embeddings = set(map(id, _embeddings(model))) if adapters_only else set()
    layers, whole = _layers(model), {}
    for name, value in state.items():
        if name.endswith(f".{shards.MARK}"):
            continue
        if isinstance(value, Tensor) and (name in needed or id(value) in embeddings):
            with zero3.gathered(value):
                for key, part in _from_all_ranks(name, value.detach(), sharded, layers).items():
                    if on_all_ranks or dist.get_rank() == 0:
                        whole[key] = part.to(value.device if on_all_ranks else "cpu", copy=True)
        elif name not in sharded and not hasattr(value, "ds_id"):
            whole[name] = value.detach() if isinstance(value, Tensor) else value
    return whole if on_all_ranks or dist.get_rank() == 0 else {}


def refuse_more_experts(experts: Any, prefix: str, keys: Iterable[str]) -> None:
    """Raise if `keys` name more experts than this sharded `Experts` module has. Every rank would load the first."""
    count = len(experts.deepspeed_experts)
    if any(key.startswith(f"{prefix}deepspeed_experts.{count}.") for key in keys):
        raise ValueError(
            f"The weights for {prefix.rstrip('.')} have more than the {count} experts that each rank holds, so every "
            "rank would get the first ones. To load all experts, build the model with ep_size=1. To load at a larger "
            "ep_size, use engine.save_checkpoint and engine.load_checkpoint."
        )


def with_other_experts(selected: State, whole: State) -> dict[str, Any]:
    """Complete a selection from `whole`: for each expert weight in it, add that weight of the layer's other experts.

    The selection may have renamed its entries, so they are recognised by their tensors.
    """
    alike: dict[tuple[str, str], dict[int, Tensor]] = defaultdict(dict)  # one weight of all experts, by their numbers
    sources = {}
    for name, value in whole.items():
        if key := ExpertKey.parse(name):
            sources[id(value)] = alike[key.layer, key.weight]
            alike[key.layer, key.weight][key.number] = value
    return dict(selected) | {
        str(key._replace(number=number)): other
        for name, value in selected.items()
        if (key := ExpertKey.parse(name))
        for number, other in sources.get(id(value), {}).items()
    }


def _from_all_ranks(
    name: str, own: Tensor, sharded: Mapping[str, shards.ShardedWeight], layers: Mapping[str, MoE]
) -> dict[str, Tensor]:
    """Gather one entry of the state dict. An `NPUMoE`'s expert gives one for each rank, under its global number."""
    if name in sharded:
        return {name: sharded[name].gather(own)}
    if not (key := ExpertKey.parse(name)):
        return {name: own}
    if (layer := _layer_at(layers, key.layer)) is None:
        raise RuntimeError(f"The state dict has experts under {name}, a name that this model lacks. Pass its own.")
    parts = shards.all_gather(own, layer.ep_size)
    numbers = range(key.number, layer.num_experts, layer.num_local_experts)
    return {str(key._replace(number=number)): part for number, part in zip(numbers, parts, strict=True)}


def _layers(model: nn.Module) -> dict[str, MoE]:
    """The MoE layers under every path that they have, each path with a dot at both ends."""
    modules = model.named_modules(remove_duplicate=False)
    return {f".{path}." if path else ".": module for path, module in modules if isinstance(module, MoE)}


def _layer_at(layers: Mapping[str, MoE], prefix: str) -> MoE | None:
    """The layer whose keys start with `prefix`. A wrapper may have added to the start of its name, or cut it."""
    renamed = (each for path, each in layers.items() if f".{prefix}".endswith(path) or path.endswith(f".{prefix}"))
    return layers.get(f".{prefix}") or next(renamed, None)


def _adapter_keys(model: Any, state: State) -> set[str]:
    """The keys that contain an adapter's name, and those of other trained weights, such as biases."""
    adapters = set(getattr(model, "peft_config", ()))
    trained = {key for key, value in model.state_dict(keep_vars=True).items() if getattr(value, "requires_grad", False)}
    return {key for key in state if key in trained or not adapters.isdisjoint(key.split("."))}


def _embeddings(model: Any) -> list[Tensor]:
    try:
        modules = model.get_input_embeddings(), model.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # It is no language model.
        return []
    return [weight for module in modules if module is not None for weight in module.parameters()]
