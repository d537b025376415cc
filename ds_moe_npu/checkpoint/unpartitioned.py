"""ZeRO stage 0: each expert-parallel rank saves its whole optimizer, inside DeepSpeed's 16-bit wrapper if any."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ds_moe_npu.checkpoint.identify import Identifier
from ds_moe_npu.checkpoint.model import SavedModel
from ds_moe_npu.checkpoint.names import NAMES_KEY, unpartitioned_file
from ds_moe_npu.checkpoint.optimizer import (
    Parameter,
    SavedFile,
    SavedGroup,
    SavedOptimizer,
    State,
    cut_flat,
    join_flat,
    options_of,
    torch_state_dict,
)
from ds_moe_npu.checkpoint.record import MisfitError, OtherValuesError, check_archive_name, record_of
from ds_moe_npu.checkpoint.stored import Stored

# The wrapper for DeepSpeed's FusedAdam has one flat master copy per group; the other has one per parameter.
_WRAPPED, _FLAT, _SEPARATE = "optimizer_state_dict", "fp32_groups_flat", "fp32_groups"


def has_masters(saved: State) -> bool:
    return _WRAPPED in saved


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
                raise MisfitError(f"{path} is of step {_steps(saved)}, but the first rank's of step {_steps(first)}.")
            names.append(self._read_rank(saved, ep_rank, ep_size))
        self.groups = [
            SavedGroup(options_of(group), [own[index] for own in names]) for index, group in enumerate(_groups(first))
        ]

    def _path(self, ep_rank: int) -> Path:
        return self.model.path(unpartitioned_file(self.model.share.ep_rank(ep_rank)))

    def _read_rank(self, saved: State, ep_rank: int, ep_size: int) -> list[list[str]]:
        states, groups = saved.get(_WRAPPED, saved)["state"], []
        for index, group in enumerate(_groups(saved)):
            masters: Any = itertools.repeat(None)
            if has_masters(saved):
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
            if absent and has_masters(saved) and (_FLAT in saved or record_of(self.model.state) is None):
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
                    raise OtherValuesError(
                        f"{path} does not belong to the checkpoint's weights: they differ at {name}."
                    )
        return names

    def file_count(self, ep_size: int, world_size: int) -> int:
        return ep_size

    def files(self, groups: list[SavedGroup], ep_size: int, world_size: int) -> Iterator[SavedFile]:
        for ep_rank in range(ep_size):
            held = [self.held(group.names[0], ep_rank, ep_size) for group in groups]
            masters: State = {}
            if _FLAT in self._template:
                held = [[join_flat(parameters, [0] * len(parameters))] for parameters in held]
                masters = {_FLAT: [flat.master for (flat,) in held]}
            elif has_masters(self._template):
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
        return int(size) // model.share.size
    if (record := record_of(model.state)) and (recorded := [place[0] for place in record.placement or () if place]):
        return max(recorded) // model.share.size
    return len(model.find(unpartitioned_file("*"))) or 1
