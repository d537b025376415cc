"""A converted model's checkpoint with its stacks sharded for another `ep_size`. This also migrates format 1.

Format 1 has a tensor for each weight of each expert, under DeepSpeed's names, and LoRA's factors whole.
"""

import math
import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ds_moe_npu.checkpoint.format import (
    FORMAT,
    FORMAT_KEY,
    STACKS_KEY,
    ExpertKey,
    Stack,
    join_shards,
    shard_name,
    take_shard,
)
from ds_moe_npu.checkpoint.model import SavedModel
from ds_moe_npu.checkpoint.optimizer import Parameter, is_elementwise
from ds_moe_npu.checkpoint.stored import Stored
from ds_moe_npu.dispatch import ExpertPlacement

_PROJECTION = re.compile(r"(gate_up|up|down)_proj(_bias)?")
_FACTOR = re.compile(r"(.+?\.)(?:base_layer\.)*lora_([AB])\.[^.]+\.weight")


class Restacked:
    """Joins each stack from its saved parts, and shards it anew. A model without stacks stays as it is.

    Attributes:
        model: the result. At `ep_size` 1 its weights are the whole stacks.
        factors: the names of LoRA's factors that format 1 holds as dense weights.
    """

    def __init__(self, saved: SavedModel, ep_size: int) -> None:
        self._renamed: dict[str, str] = {}
        self.factors: set[str] = set()
        self._parts = {
            name: [shard_name(name, rank) for rank in range(stack.ep_size)] for name, stack in saved.stacks.items()
        }
        stacks = saved.stacks or self._from_format_1(saved)
        self._stacks = {name: stack._replace(ep_size=ep_size) for name, stack in stacks.items()}
        self.model = saved
        if stacks:
            module = saved.state["module"]
            state = saved.state | {
                "module": OrderedDict((self._renamed.get(name, name), value) for name, value in module.items()),
                STACKS_KEY: {name: stack._asdict() for name, stack in self._stacks.items()},
                FORMAT_KEY: FORMAT,
            }
            vars(state := OrderedDict(state)).update(getattr(saved.state, "__dict__", {}))  # the record
            layers = tuple({f"layer_{stack.layer}_" for stack in stacks.values()})
            others = [path for path in saved.expert_files if not path.name.startswith(layers)]
            weights = self.tensors(saved.weights, shaped=True)
            self.model = replace(saved, state=state, weights=weights, stacks=self._stacks, expert_files=others)

    def names(self, names: Iterable[str]) -> list[str]:
        """A rank's names for its weights, in the same order."""
        return list(dict.fromkeys(self._renamed.get(name, name) for name in names))

    def tensors(self, saved: Mapping[str, Stored], *, shaped: bool = False) -> dict[str, Stored]:
        """Reshard the stacks among these tensors, given by global name. The shards are flat unless `shaped`."""
        result = self._without_parts(saved)
        for name, parts in self._complete(saved):
            result |= self._shards(name, parts, shaped)
        return result

    def parameters(self, saved: Mapping[str, Parameter]) -> dict[str, Parameter]:
        """The same for master weights and optimizer state. Counters are those of a stack's first part."""
        result = self._without_parts(saved)
        for name, parts in self._complete(saved):
            first = parts[0]
            shaped = first.master is None or len(first.master.shape) > 1  # as at ZeRO stage 0
            masters = {} if first.master is None else self._shards(name, [part.master for part in parts], shaped)
            states = {
                key: self._shards(name, [part.state[key] for part in parts], shaped)
                for key, value in first.state.items()
                if is_elementwise(key, value)
            }
            for shard in (shard_name(name, rank) for rank in range(self._stacks[name].ep_size)):
                own = {key: shards[shard] for key, shards in states.items()}
                result[shard] = Parameter(masters.get(shard), first.state | own)
        return result

    def _without_parts(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        parts = {part for parts in self._parts.values() for part in parts}
        return {name: value for name, value in saved.items() if name not in parts}

    def _complete(self, saved: Mapping[str, Any]) -> Iterable[tuple[str, list[Any]]]:
        """The stacks of which `saved` has every part, with those parts."""
        for name, parts in self._parts.items():
            if all(part in saved for part in parts):
                yield name, [saved[part] for part in parts]

    def _shards(self, name: str, parts: Sequence[Stored], shaped: bool) -> dict[str, Stored]:
        stack = self._stacks[name]
        size, placement = math.prod(stack.shard_shape), ExpertPlacement(stack.experts, stack.ep_size)
        whole = Stored.join(parts)
        if whole.numel != size * stack.ep_size:
            raise ValueError(f"The checkpoint has {whole.numel} values for {name}, whose shape is {stack.shape}.")

        def shard(rank: int) -> Stored:
            if not stack.interleaved:
                return whole.cut(rank * size, (rank + 1) * size)

            def compute() -> Any:
                joined = join_shards([part.head(part.numel) for part in parts], stack.experts // len(parts), True)
                return take_shard(joined, stack.experts, placement.held_by(rank), True)

            return Stored.computed(compute, size, whole.dtype)

        shape = stack.shard_shape if shaped else (size,)
        return {shard_name(name, rank): shard(rank).shaped(shape) for rank in range(stack.ep_size)}

    def _from_format_1(self, saved: SavedModel) -> dict[str, Stack]:
        """The stacks in the model's order: each layer's own, and then its factors."""
        weights: dict[str, list[str]] = defaultdict(list)
        factors: dict[str, list[re.Match[str]]] = defaultdict(list)
        for name in saved.shapes:
            if key := ExpertKey.parse(name):
                weights[key.layer] += [key.weight] * (key.number == 0)
            elif match := _FACTOR.fullmatch(name):
                factors[match[1]].append(match)
        # Release 0.1.0 did not record the names of layers whose frozen experts it left out.
        unnamed = (owner for owner in factors if owner.endswith(".experts."))
        stacks = {}
        for index, (layer, count) in enumerate(saved.num_experts.items()):
            if layer.startswith("<layer "):
                layer = next(unnamed, layer)
            elif not weights[layer] or not all(map(_PROJECTION.fullmatch, weights[layer])):
                continue
            if any(name.startswith(f"{layer}deepspeed_moe.gate.") for name in saved.weights):
                continue  # an NPUMoE
            for weight in weights[layer]:
                parts = self._parts[layer + weight] = [str(ExpertKey(layer, n, weight)) for n in range(count)]
                self._renamed |= dict.fromkeys(parts, layer + weight)
                held = sum(part in saved.weights for part in parts)
                if 0 < held < count:
                    raise ValueError(
                        f"{saved.folder} has {layer + weight} for only {held} of {count} experts, since the others "
                        "were frozen and left out. Load it with the release that wrote it, and save all weights."
                    )
                stacks[layer + weight] = Stack(index, count, 1, (count, *saved.shapes[parts[0]]), False, held > 0)
            for match in factors[layer.replace("base_layer.", "")]:
                self._parts[match[0]] = [match[0]]
                self.factors.add(match[0])
                stacks[match[0]] = Stack(index, count, 1, saved.shapes[match[0]], match[2] == "B", True)
        return stacks
