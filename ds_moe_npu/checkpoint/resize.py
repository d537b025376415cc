"""A checkpoint's stacks and parameter groups, as the same script would have them at another `ep_size`.

This also migrates a converted model's format 1, which has a tensor for each weight of each expert, under DeepSpeed's
names, and LoRA's factors whole.
"""

import inspect
import itertools
import math
import re
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split_for_optimizer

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
from ds_moe_npu.checkpoint.optimizer import Parameter, SavedGroup, is_elementwise
from ds_moe_npu.checkpoint.stored import Stored
from ds_moe_npu.dispatch import ExpertPlacement
from ds_moe_npu.utils.log import logger

_PROJECTION = re.compile(r"(gate_up|up|down)_proj(_bias)?")
_FACTOR = re.compile(r"(.+?\.)(?:base_layer\.)*lora_([AB])\.[^.]+\.weight")
DEFAULT_LIMIT = inspect.signature(split_for_optimizer).parameters["max_group_size"].default
_Uncut = tuple[int, dict[str, Any], list[str]]  # the index of a saved group, its options, and names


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


def groups_at(
    model: SavedModel, groups: list[SavedGroup], ep_size: int, restacked: Restacked
) -> list[tuple[int, SavedGroup]]:
    """The new groups, each with the index of an old one that has its options."""
    if len({group.ep_size for group in groups if group.options.get("moe")}) > 1:
        raise ValueError(f"{model.folder} has layers of different ep_size, which reshard does not support.")
    for name in (name for group in groups for name in group.names[0]):
        if ExpertKey.parse(name) and name not in model.shapes:
            raise ValueError(
                f"The optimizer in {model.folder} holds {name}, but the checkpoint has neither that weight nor its "
                "shape. Load it and save it again with this release, which records the shape."
            )
    runs, low, high = _undo_cuts(model, groups)
    uncut = []
    for run in runs:
        first = groups[run[0]]
        joined = [[name for index in run for name in groups[index].names[rank]] for rank in range(first.ep_size)]
        check_uniform(model, joined)
        uncut.append((run[0], first.options, restacked.names(spread(model, joined[0], ep_size))))
    result: list[tuple[int, SavedGroup]] = []
    is_certain = True
    for origin, options, names in _move_factors(uncut, restacked):
        if not options.get("moe"):
            result.append((origin, SavedGroup(options, [names])))
            continue
        pieces = _cut(restacked.model, names, low)
        is_certain &= pieces == _cut(restacked.model, names, high)
        result += [(origin, SavedGroup(options | {"name": f"ep_size_{ep_size}"}, [cut] * ep_size)) for cut in pieces]
    if not is_certain:
        logger.info(
            "The experts' groups were cut at a max_group_size of %d to %d. Resume with max_group_size=%d.",
            low,
            high,
            low,
        )
    return result


def _move_factors(groups: list[_Uncut], restacked: Restacked) -> list[_Uncut]:
    """Format 1 has LoRA's factors for the experts in dense groups. They move to the expert group with equal options."""
    if not restacked.factors:
        return groups
    order = {name: index for index, name in enumerate(restacked.model.stacks)}
    dense, sparse = [], []
    waiting = [group for group in groups if group[1].get("moe")]
    for origin, options, names in (group for group in groups if not group[1].get("moe")):
        dense.append((origin, options, [name for name in names if name not in restacked.factors]))
        moved = [name for name in names if name in restacked.factors]
        if sibling := next(
            (each for each in waiting if each[1] == options | {"name": each[1]["name"], "moe": True}), None
        ):
            waiting.remove(sibling)
            moved = sorted([*sibling[2], *moved], key=lambda name: order.get(name, -1))
        sparse.append((origin, options | {"moe": True}, moved))
    return [group for group in (*dense, *sparse, *waiting) if group[2]]


def spread(model: SavedModel, names: Sequence[str], ep_size: int) -> list[str]:
    """One rank's `names`, with as many experts in each layer as a rank has at `ep_size`."""
    result: list[str] = []
    for layer, run in itertools.groupby(names, key=lambda name: (ExpertKey.parse(name) or (None,))[0]):
        if layer is None:
            result += run
            continue
        weights = [key.weight for key in map(ExpertKey.parse, run) if key and key.number == 0]
        numbers = range(ExpertPlacement(model.num_experts[layer], ep_size).per_rank)
        result += [str(ExpertKey(layer, number, weight)) for number in numbers for weight in weights]
    return result


def check_uniform(model: SavedModel, by_rank: list[list[str]]) -> None:
    """Raise unless all experts are grouped as expert 0 is, which is the pattern for the ranks of the new job."""
    expected = spread(model, by_rank[0], len(by_rank))
    for names in by_rank:
        for actual, wanted in itertools.zip_longest(names, expected):
            if actual != wanted:
                raise ValueError(
                    "reshard does not support experts of one layer that are frozen, grouped or ordered differently, "
                    f"as at {wanted or actual}. Use export."
                )


def _undo_cuts(model: SavedModel, groups: list[SavedGroup]) -> tuple[list[list[int]], int, int]:
    """The runs of groups that were one before DeepSpeed cut them, and the bounds of the size that it cut them at."""
    position = {name: index for index, name in enumerate(model.shapes)}

    def continues(before: SavedGroup, after: SavedGroup) -> bool:
        if not (after.options.get("moe") and after.options == before.options and before.names[0] and after.names[0]):
            return False
        return position[before.names[0][-1]] < position[after.names[0][0]]

    def size(names: Sequence[str]) -> int:
        return sum(math.prod(model.shapes[name]) for name in names)

    # The limit that two neighbours must have exceeded, if DeepSpeed cut them apart.
    joints = {
        index: size([*before.names[0], after.names[0][0]])
        for index, (before, after) in enumerate(itertools.pairwise(groups), start=1)
        if continues(before, after)
    }
    expert_groups = [group for group in groups if group.options.get("moe")]
    low = max((size(group.names[0]) for group in expert_groups if len(group.names[0]) > 1), default=1)
    high = min(joints.values(), default=sys.maxsize) - 1
    if low > DEFAULT_LIMIT:
        if not joints or low > high:
            low = high = sys.maxsize  # as with max_group_size=None
    # Each group that a script passes yields a dense one and an expert one. Only more than that shows a smaller limit.
    elif 2 * len(expert_groups) <= len(groups) or not low <= high < DEFAULT_LIMIT:
        low = high = DEFAULT_LIMIT
    runs: list[list[int]] = []
    for index in range(len(groups)):
        if joints.get(index, 0) > low:
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs, low, high


def _cut(model: SavedModel, names: list[str], limit: int) -> list[list[str]]:
    """Split a group as DeepSpeed does at this `max_group_size`."""
    metas = [torch.empty(model.shapes[name], device="meta") for name in names]
    for meta in metas:
        vars(meta).update(allreduce=False, group_name="experts")
    pending = iter(names)
    groups = split_for_optimizer({"name": "all", "params": metas}, limit)
    return [[next(pending) for _ in group["params"]] for group in groups if group["params"]] or [[]]
