"""Optimizer state by parameter name, apart from how ranks hold it."""

import abc
import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ds_moe_npu.checkpoint.format import NAMES_KEY
from ds_moe_npu.checkpoint.model import SavedModel, State
from ds_moe_npu.checkpoint.stored import Stored


@dataclass(frozen=True)
class SavedGroup:
    options: dict[str, Any]  # the learning rate and the like
    names: list[list[str]]  # for each expert-parallel rank, its parameters in order, with experts under local numbers

    @property
    def ep_size(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class Ranks:
    """Which of a job's ranks hold the same experts."""

    ep_size: int
    world_size: int
    data_first: bool  # use_data_before_expert_parallelism

    def ep_rank(self, rank: int) -> int:
        return rank * self.ep_size // self.world_size if self.data_first else rank % self.ep_size

    def replicas(self, ep_rank: int) -> range:
        """The ranks with this expert-parallel rank, in the order of their partitions."""
        if self.data_first:
            return range(ep_rank * self.world_size // self.ep_size, (ep_rank + 1) * self.world_size // self.ep_size)
        return range(ep_rank, self.world_size, self.ep_size)


class Parameter(NamedTuple):
    master: Stored | None  # flat
    state: State  # the optimizer's, such as Adam's moments and step


class SavedFile(NamedTuple):
    name: str
    ep_rank: int  # of the rank that loads it
    content: State


class SavedOptimizer(abc.ABC):
    """One way in which DeepSpeed lays out optimizer state."""

    model: SavedModel
    groups: list[SavedGroup]
    parameters: dict[str, Parameter]  # by global name

    @abc.abstractmethod
    def files(self, groups: list[SavedGroup], ep_size: int, world_size: int) -> Iterable[SavedFile]:
        """The files that a job with these groups and sizes would have saved."""

    def param_shapes(self, groups: list[SavedGroup], world_size: int) -> list[dict[str, Any]] | None:
        """The entry of that name in the model file of such a job."""
        return None

    def held(self, names: Sequence[str], ep_rank: int, ep_size: int) -> list[Parameter]:
        return [self.parameters[self.model.global_name(name, ep_rank, ep_size)] for name in names]


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names", NAMES_KEY)}


def is_elementwise(key: str, value: Any) -> bool:
    return isinstance(value, Stored) and value.shape != () and key != "step"


def cut_flat(flat: Parameter, start: int, stop: int) -> Parameter:
    """A range of a flattened group."""
    assert flat.master is not None
    state = {key: value.cut(start, stop) if is_elementwise(key, value) else value for key, value in flat.state.items()}
    return Parameter(flat.master.cut(start, stop), state)


def join_flat(parts: Sequence[Parameter], paddings: Sequence[int]) -> Parameter:
    """A flattened group, with zeros after each of its parts. Counters are those of the first."""
    if any(part.state.keys() != parts[0].state.keys() for part in parts):
        raise ValueError("The optimizer files of the ranks hold different kinds of state.")

    def join(tensors: list[Any]) -> Stored:
        pairs = zip(tensors, paddings, strict=True)
        return Stored.join([piece for tensor, size in pairs for piece in (tensor, Stored.zeros(size, tensor.dtype))])

    state = {
        key: join([part.state[key] for part in parts]) if is_elementwise(key, value) else value
        for key, value in parts[0].state.items()
    }
    return Parameter(join([part.master for part in parts]), state)


def torch_state_dict(groups: Sequence[tuple[dict[str, Any], list[State]]]) -> State:
    """As `Optimizer.state_dict` gives, from each group's options and the state of each of its parameters."""
    saved: State = {"state": {}, "param_groups": []}
    first = 0
    for options, states in groups:
        saved["param_groups"].append({**options, "params": list(range(first, first + len(states)))})
        for index, state in enumerate(states, start=first):
            # The pieces of a cut group start with one step count. Saved as one tensor, each of them would advance it.
            if state:
                saved["state"][index] = {key: copy.copy(value) for key, value in state.items()}
        first += len(states)
    return saved
