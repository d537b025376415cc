"""Converting between one expert's weight in memory and its tensors in a Hugging Face folder.

Some families store a tensor for each expert and projection, others one stack for each layer. transformers has the
rules for both; they are applied here to one expert or a few, so that no whole stack is ever needed.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ds_moe_npu.hf.block import blocks
from ds_moe_npu.hf.stored import Stored
from ds_moe_npu.utils.private import TRANSFORMERS

BATCH_BYTES = 2**20


def _with_weight(model: Any, stack: Tensor) -> Any:
    """A view of the model whose every weight is `stack`, for the rules that ask what shape a weight should have."""
    view = copy.copy(model)
    view.get_parameter = lambda _name: stack
    return view


def _stored_together(name: str, rules: Iterable[Any]) -> list[str]:
    """This stack and any whose experts are stored in one list with its own, as in ERNIE-4.5-VL."""
    for rule in rules:
        for target in rule.target_patterns:
            if len(rule.target_patterns) > 1 and "*" in rule.source_patterns[0] and name.endswith(f".{target}"):
                return [name.removesuffix(target) + each for each in rule.target_patterns]
    return [name]


class ExpertReader:
    """Reads single experts of a converted model, from the files and by the rules that transformers has chosen."""

    def __init__(self, model: Any, tensors: Mapping[str, Stored], load_config: Any) -> None:
        layers = blocks(model).items()
        stacks = {f"{path}.{name}": stack for path, block in layers for name, stack in block.meta_stacks().items()}
        self._model, self._stacks, rules = model, stacks, copy.deepcopy(load_config.weight_mapping)
        renamings = [rule for rule in rules if isinstance(rule, TRANSFORMERS.get("WeightRenaming"))]
        converters = [rule for rule in rules if isinstance(rule, TRANSFORMERS.get("WeightConverter"))]
        self._converters: dict[Any, Any] = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._tensors = tensors
        # For each stack and each pattern of its rule, the stored tensors in the order of the experts.
        self._sources: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
        rename = TRANSFORMERS.get("rename_source_key")
        for key in sorted(tensors, key=TRANSFORMERS.get("dot_natural_key")):
            name, pattern = rename(key, renamings, converters, model.base_model_prefix, dict(stacks))
            if key in stacks and name not in stacks:
                name, pattern = key, None
            if name in stacks:
                self._sources[name][pattern].append(key)
        for name, stack in stacks.items():
            self._split_joint_list(name, len(stack))
            self._check_complete(name, len(stack))

    def _split_joint_list(self, name: str, count: int) -> None:
        """Give each of the stacks that are stored in one list its own tensors. Renaming gave them all to the first."""
        for pattern, keys in self._sources[name].items():
            first, *others = _stored_together(name, [self._converters[pattern]] if pattern else [])
            for other in reversed(others) if name == first else ():
                self._sources[other][pattern], keys[-count:] = keys[-count:], []

    def _check_complete(self, name: str, count: int) -> None:
        if not self._sources[name]:
            raise ValueError(f"The files of {self._model.name_or_path} have no weights for {name}.")
        for pattern, keys in self._sources[name].items():
            if len(keys) != (count if pattern and "*" in pattern else 1):
                raise ValueError(
                    f"{name} has {count} experts, but the files of {self._model.name_or_path} have {len(keys)} "
                    f"tensors like {keys[0]}."
                )

    def read(self, name: str, number: int) -> Tensor:
        """One expert of the stack `name`, in the stored dtype. It may be a view of the file."""
        stack, sources = self._stacks[name], self._sources[name]
        parts = {pattern: self._part(pattern, keys, number, len(stack)) for pattern, keys in sources.items()}
        if None in parts:
            result = parts[None]
        else:
            rule = copy.deepcopy(self._converters[next(iter(parts))])
            for _ in _stored_together(name, [rule]):  # The rule divides what it gets among these.
                for pattern, part in parts.items():
                    rule.add_tensor(name, sources[pattern][0], pattern, part)
            result = rule.convert(name, model=_with_weight(self._model, stack[:1]), config=self._model.config)[name]
        if result.shape != stack[:1].shape:
            raise ValueError(
                f"An expert's {name} should have shape {list(stack.shape[1:])}, but in the files of "
                f"{self._model.name_or_path} it has {list(result.shape[1:])}."
            )
        return result[0]

    def _part(self, pattern: str | None, keys: list[str], number: int, count: int) -> Tensor:
        if pattern is not None and "*" in pattern:
            return self._tensors[keys[number]][...]
        if (shape := list(self._tensors[keys[0]].shape))[0] != count:
            raise ValueError(f"{keys[0]} in {self._model.name_or_path} has shape {shape}, not {count} experts.")
        return self._tensors[keys[0]][number : number + 1]


def batch_size(count: int, expert_bytes: int) -> int:
    """How many of `count` experts to save at a time. It divides `count`, and is 1 unless the experts are small."""
    return max(
        size for size in range(1, count + 1) if size == 1 or (count % size == 0 and size * expert_bytes <= BATCH_BYTES)
    )


class StackLayout(NamedTuple):
    """How one stacked weight is stored."""

    tensors: dict[str, Tensor]  # on the meta device
    # Takes an expert's id and the weights [n, ...] from that expert on. Gives what to write: for each chunk, the
    # name of its tensor, its offset in elements, and its values.
    chunks: Callable[[int, Tensor], list[tuple[str, int, Tensor]]]


def layouts_for(model: Any) -> Callable[[str, Tensor], StackLayout]:
    """Gives the layout of a stack of this model, from its name and a meta tensor of its whole shape."""
    find_rules, view = TRANSFORMERS.get("get_model_conversion_mapping"), copy.copy(model)
    # A model that was built from a config has no rules yet, and transformers would search it for each expert.
    if getattr(model, "_weight_conversions", None) is None:
        rules = find_rules(model, add_legacy=False)
        view._weight_conversions = [rule for rule in rules if type(rule).__name__ != "PrefixChange"]
    return functools.partial(_layout_of, view, find_rules(model))


def _layout_of(model: Any, rules: list[Any], name: str, stack: Tensor) -> StackLayout:
    """The layout in which transformers would store the stack, or else the one in memory, which it opens too."""
    together = _stored_together(name, rules)
    first = together.index(name) * len(stack)

    def revert(weights: Tensor) -> dict[str, Tensor]:
        state = dict.fromkeys(together, weights[:0]) | {name: weights}
        return TRANSFORMERS.get("revert_weight_conversion")(_with_weight(model, weights), state)

    def numbered(key: str, number: int) -> str:
        before, found, after = key.rpartition(".0.")
        return f"{before}.{number}.{after}" if found else key

    def rows(parts: Mapping[str, Tensor], number: int) -> list[tuple[str, int, Tensor]]:
        return [(key, number * part.numel() // len(part), part) for key, part in parts.items()]

    def one_each(number: int, weights: Tensor) -> list[tuple[str, int, Tensor]]:
        parts, indices = revert(weights), range(len(weights))
        return [(numbered(key, first + number + i), 0, parts[numbered(key, i)]) for i in indices for key in one]

    whole, one = revert(stack), revert(stack[:1])
    shapes = {key: tensor.shape for key, tensor in whole.items()}
    if shapes == {key: (len(stack), *part.shape[1:]) for key, part in one.items() if len(part) == 1}:
        return StackLayout(whole, lambda number, weights: rows(revert(weights), number))
    if shapes == {numbered(key, number): part.shape for key, part in one.items() for number in range(len(stack))}:
        tensors = {numbered(key, first + number): part for number in range(len(stack)) for key, part in one.items()}
        return StackLayout(tensors, one_each)
    return StackLayout({name: stack}, lambda number, weights: rows({name: weights}, number))
