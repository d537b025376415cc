"""ZeRO stage 0: each expert-parallel rank saves its whole optimizer, inside DeepSpeed's 16-bit wrapper if any."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ds_moe_npu.checkpoint.format import (
    NAMES_KEY,
    ExpertKey,
    MasterMismatchError,
    MismatchError,
    check_archive_name,
    record_of,
    unpartitioned_file,
)
from ds_moe_npu.checkpoint.model import SavedModel, State
from ds_moe_npu.checkpoint.optimizer import (
    Parameter,
    SavedFile,
    SavedGroup,
    SavedOptimizer,
    cut_flat,
    is_elementwise,
    join_flat,
    options_of,
    torch_state_dict,
)
from ds_moe_npu.checkpoint.stored import Stored

# The wrapper for DeepSpeed's FusedAdam has one flat master copy per group; the other has one per parameter.
_WRAPPED, _FLAT, _SEPARATE = "optimizer_state_dict", "fp32_groups_flat", "fp32_groups"


def open_unpartitioned(model: SavedModel, masters_only: bool = False) -> "Unpartitioned | None":
    """Open the optimizer state. None if there is none or, with `masters_only`, if it has no master weights."""
    if not model.num_experts:  # A pipeline stage without experts has its optimizer in its model file.
        first = model.state.get("optimizer")
    elif any(model.folder.glob("expp_rank_*")):
        first = model.read(unpartitioned_file(model.tp.rank), "optimizer")["optimizer"]
    else:
        return None
    if first is None or (masters_only and _WRAPPED not in first):
        return None
    return Unpartitioned(model, first)


class Unpartitioned(SavedOptimizer):
    def __init__(self, model: SavedModel, first: State) -> None:
        """`first` is the optimizer of expert-parallel rank 0."""
        self.model, self._template, self.parameters = model, first, {}
        ep_size = _ep_size(model, first)
        names = []
        for ep_rank in range(ep_size):
            path = self._path(ep_rank)
            saved = model.read(path.name, "optimizer")["optimizer"] if ep_rank else first
            check_archive_name(path)
            if (
                not isinstance(saved, dict)
                or saved.keys() != first.keys()
                or len(_groups(saved)) != len(_groups(first))
            ):
                raise ValueError(f"{path} does not hold the same optimizer as the other ranks' files.")
            if record_of(model.state) is None and _steps(saved) != _steps(first):
                raise MismatchError(f"{path} is of step {_steps(saved)}, but the first rank's of step {_steps(first)}.")
            names.append(self._read_rank(saved, ep_rank, ep_size))
        self.groups = [
            SavedGroup(options_of(group), [own[index] for own in names]) for index, group in enumerate(_groups(first))
        ]

    def _path(self, ep_rank: int) -> Path:
        return self.model.path(unpartitioned_file(self.model.tp.ep_rank(ep_rank)))

    def _read_rank(self, saved: State, ep_rank: int, ep_size: int) -> list[list[str]]:
        states, groups = saved.get(_WRAPPED, saved)["state"], []
        for index, group in enumerate(_groups(saved)):
            masters: Any = itertools.repeat(None)
            if _WRAPPED in saved:
                masters = [saved[_FLAT][index]] if _FLAT in saved else saved[_SEPARATE][index]
            pairs = zip(masters, group["params"], strict=False)
            groups.append((options_of(group), [Parameter(master, states.get(key, {})) for master, key in pairs]))
        if all(NAMES_KEY in group for group in _groups(saved)):
            names = [group[NAMES_KEY] for group in _groups(saved)]
        else:
            names = Identifier(self.model, ep_rank, ep_size, _FLAT in saved).names(groups)
        for local, (_, parameters) in zip(names, groups, strict=True):
            own = [self.model.global_name(name, ep_rank, ep_size) for name in local]
            # Frozen weights may have been left out. We drop no others, but then a flat group cannot be cut up.
            absent = [name for name in own if name not in self.model.weights]
            if absent and _WRAPPED in saved and (_FLAT in saved or record_of(self.model.state) is None):
                raise ValueError(f"{self.model.folder} has optimizer state for {absent[0]}, but not that weight.")
            if _FLAT in saved:
                ends = itertools.accumulate((self.model.weights[name].numel for name in own), initial=0)
                parameters = [cut_flat(parameters[0], start, stop) for start, stop in itertools.pairwise(ends)]
            for name, parameter in zip(own, parameters, strict=True):
                # All ranks save the dense state, but only the first one's weights are in the checkpoint.
                if name in self.parameters:
                    continue
                self.parameters[name] = parameter
                if name in absent or parameter.master is None:
                    continue
                if not self.model.rounds_to(parameter.master, name):
                    path = self._path(ep_rank)
                    raise MasterMismatchError(
                        f"{path} does not belong to the checkpoint's weights: they differ at {name}."
                    )
        return names

    def files(self, groups: list[SavedGroup], ep_size: int, world_size: int) -> Iterator[SavedFile]:
        for ep_rank in range(ep_size):
            held = [self.held(group.names[0], ep_rank, ep_size) for group in groups]
            masters: State = {}
            if _FLAT in self._template:
                held = [[join_flat(parameters, [0] * len(parameters))] for parameters in held]
                masters = {_FLAT: [flat.master for (flat,) in held]}
            elif _WRAPPED in self._template:
                masters = {_SEPARATE: [[parameter.master for parameter in parameters] for parameters in held]}
            saved = torch_state_dict(
                [
                    (group.options | {NAMES_KEY: group.names[0]}, [parameter.state for parameter in parameters])
                    for group, parameters in zip(groups, held, strict=True)
                ]
            )
            saved = self._template | ({_WRAPPED: saved, **masters} if masters else saved)
            yield SavedFile(unpartitioned_file(ep_rank), ep_rank, {"optimizer": saved})


def _groups(saved: State) -> list[dict[str, Any]]:
    return saved.get(_WRAPPED, saved)["param_groups"]


def _steps(saved: State) -> int:
    """How often the optimizer has stepped, if it counts that."""
    counts = [state.get("step", 0) for state in saved.get(_WRAPPED, saved)["state"].values()]
    return int(max((count.head(1).item() if isinstance(count, Stored) else count for count in counts), default=0))


def _ep_size(model: SavedModel, first: State) -> int:
    sizes = {str(group.get("name")).removeprefix("ep_size_") for group in _groups(first) if group.get("moe")}
    if len(sizes) > 1:
        raise ValueError(f"{model.folder} has layers of different ep_size, which is not supported at ZeRO stage 0.")
    if sizes and (size := sizes.pop()).isdigit():
        return int(size) // model.tp.size
    if (record := record_of(model.state)) and (recorded := [place[0] for place in record.placement or () if place]):
        return max(recorded) // model.tp.size
    return len(model.find(unpartitioned_file("*"))) or 1


class Identifier:
    """Matches one rank's groups with the model's weights: by value where there are master copies, else by shape.

    Each group is matched from the front and from the back. If the two disagree, the answer would be a guess.
    """

    def __init__(self, model: SavedModel, ep_rank: int, ep_size: int, flat: bool) -> None:
        self._model, self._flat = model, flat
        self._global = {name: model.global_name(name, ep_rank, ep_size) for name in _local_order(model, ep_size)}

    def names(self, groups: Sequence[tuple[dict[str, Any], list[Parameter]]]) -> list[list[str]]:
        """For each group, given with its options, the local names of its parameters."""
        is_split = any(options.get("moe") for options, _ in groups)
        found: list[list[str]] = []
        taken: set[str] = set()
        for index, (options, parameters) in enumerate(groups):
            if is_split and not options.get("moe") and all(parameter.master is None for parameter in parameters):
                # These are the same on all ranks and have no master copy to export, so any label will do.
                found.append([f"<group {index}, parameter {position}>" for position in range(len(parameters))])
                continue
            candidates = [name for name in self._global if name not in taken]
            if is_split:
                candidates = [name for name in candidates if bool(ExpertKey.parse(name)) == bool(options.get("moe"))]
            names = self._match(parameters, candidates, backwards=False)
            # The rest of a group that DeepSpeed has cut comes next, so only the last piece can be matched backwards.
            is_cut = options.get("moe") and index + 1 < len(groups) and groups[index + 1][0] == options
            other = names if is_cut else self._match(parameters, candidates[::-1], backwards=True)
            by_value = any(parameter.master is not None for parameter in parameters)
            if names is None or other is None or not self._agree(names, other, by_value):
                raise ValueError(
                    f"{self._model.folder} is a ZeRO stage 0 checkpoint without parameter names, and those of group "
                    f"{index} cannot be worked out. Load it and save it again with NPUMoE, which records them."
                )
            found.append(names)
            taken.update(names)
        return found

    def _match(self, parameters: list[Parameter], candidates: list[str], backwards: bool) -> list[str] | None:
        names: list[str] = []
        remaining, position = list(candidates), 0
        rest = parameters[0].master if self._flat else None
        pending = parameters if backwards else parameters[::-1]
        pending = [] if self._flat else list(pending)
        while pending or (rest is not None and rest.numel):
            parameter = pending.pop() if pending else None
            # Values identify a weight in any order. Shapes say too little unless the order is the model's.
            again = range(position) if parameter is None or parameter.master is not None else ()
            for index in (*range(position, len(remaining)), *again):
                weight = self._model.weights[self._global[remaining[index]]]
                head, tail = (None, None) if rest is None else _split(rest, weight.numel, backwards)
                if self._fits(parameter or Parameter(head, {}), self._global[remaining[index]]):
                    break
            else:
                return None
            names.append(remaining.pop(index))
            position, rest = index, tail
        return names[::-1] if backwards else names

    def _fits(self, parameter: Parameter, name: str) -> bool:
        if parameter.master is not None:
            return self._model.rounds_to(parameter.master, name)
        shapes = [value.shape for key, value in parameter.state.items() if is_elementwise(key, value)]
        return not shapes or self._model.weights[name].shape in shapes

    def _agree(self, names: list[str], others: list[str], by_value: bool) -> bool:
        if len(names) != len(others):
            return False
        pairs = [pair for pair in zip(names, others, strict=True) if pair[0] != pair[1]]
        if by_value:
            return all(self._model.look_tied(self._global[one], self._global[other]) for one, other in pairs)
        # Without master copies, all that matters is which expert some state moves with.
        return all((ExpertKey.parse(one) or ())[:2] == (ExpertKey.parse(other) or ())[:2] for one, other in pairs)


def _split(flat: Stored, numel: int, from_back: bool) -> tuple[Stored, Stored]:
    """That many values from one end, and the others."""
    if from_back:
        return flat.cut(flat.numel - numel, flat.numel), flat.cut(0, flat.numel - numel)
    return flat.cut(0, numel), flat.cut(numel, flat.numel)


def _local_order(model: SavedModel, ep_size: int) -> list[str]:
    """The weights of one rank that may be parameters, in the order of `state_dict()`: experts follow their gate."""
    experts: dict[str, list[str]] = {layer: [] for layer in model.num_experts}
    for key in filter(None, map(ExpertKey.parse, model.weights)):
        if key.layer in experts and key.number < len(model.held(key.layer, 0, ep_size)):
            experts[key.layer].append(str(key))
    order = []
    for name in [name for name in model.weights if (ExpertKey.parse(name) or (None,))[0] not in model.num_experts]:
        order.append(name)
        if name.endswith(gate := "deepspeed_moe.gate.wg.weight"):
            order += experts.pop(name.removesuffix(gate), [])
    order += [name for names in experts.values() for name in names]
    buffers = set(model.state.get("buffer_names") or ())
    tensors = (name for name in order if name not in buffers and isinstance(model.weights[name], Stored))
    return [name for name in tensors if model.weights[name].dtype.is_floating_point and model.weights[name].numel]
