"""ZeRO-3: each weight is cut evenly over the ranks that hold it, and each rank saves its partitions in two files.

Trained weights are only in the optimizer's files, as master copies. A rank's partitions are joined into subgroups.
"""

import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ds_moe_npu.checkpoint.files import read
from ds_moe_npu.checkpoint.format import (
    DATA_FIRST,
    FORMAT_KEY,
    LAYERS_KEY,
    NOT_FOR_ZERO_TO_FP32,
    ExpertKey,
    MismatchError,
    record_of,
    stacks_of,
    stage_3_model_file,
    zero_file,
)
from ds_moe_npu.checkpoint.model import ZERO_TO_FP32_ADVICE, SavedModel, State, check_format
from ds_moe_npu.checkpoint.optimizer import (
    Parameter,
    Ranks,
    SavedFile,
    cut_flat,
    is_elementwise,
    join_flat,
    options_of,
    torch_state_dict,
)
from ds_moe_npu.checkpoint.resize import Restacked, check_uniform, spread
from ds_moe_npu.checkpoint.stored import Stored
from ds_moe_npu.utils.log import warn_once

_MASTERS, _BASE, _PLACES = "fp32_flat_groups", "optimizer_state_dict", "ds_zero_partition_groups"


def is_stage_3(folder: Path) -> bool:
    return any(folder.glob(stage_3_model_file("*")))


@dataclass(frozen=True)
class _Layout(Ranks):
    """How the job that is to resume partitions its weights."""

    stacks: Container[str]

    def is_expert(self, name: str) -> bool:
        """Whether that weight is partitioned over its replicas alone. At `ep_size` 1, a stack is a dense weight."""
        return ExpertKey.parse(name) is not None or (name in self.stacks and self.ep_size > 1)

    def holders(self, name: str, rank: int) -> Sequence[int]:
        """The ranks over which that rank's weight of this name is cut."""
        return self.replicas(self.ep_rank(rank)) if self.is_expert(name) else range(self.world_size)


class Stage3:
    """A checkpoint, as whole weights.

    Attributes:
        model: its weights are the master copies, where there are any.
        trained: the master copy and the optimizer's state of each of those, by its global name.
    """

    def __init__(self, folder: Path, tag: str) -> None:
        state = read(folder / stage_3_model_file(0), "module", "dp_world_size")
        check_format(folder, state)
        if LAYERS_KEY not in state and record_of(state) is None:
            raise ValueError(
                f"{folder} was saved with ZeRO stage 3, in a run without ds_moe_npu. {ZERO_TO_FP32_ADVICE}"
            )
        # Format 1 lists no layers for a converted model at ep_size 1.
        counts = {layer: count for layer, (count, _, _) in state.get(LAYERS_KEY, {}).items()}
        model = self.model = SavedModel(folder, tag, state, {}, counts, [], stacks=stacks_of(state))
        ranks = range(state["dp_world_size"])
        self._states = [state, *(model.read(stage_3_model_file(rank), "module") for rank in ranks[1:])]
        self._prefix = "bf16_" if (folder / zero_file(0, "bf16_")).exists() else ""
        self._optimizers = [model.read(zero_file(rank, self._prefix), _BASE) for rank in ranks]

        self.trained = self._join(self._trained_partitions)
        self._frozen = self._join(self._frozen_partitions)
        for rank in reversed(ranks):  # so that the first holder's buffers count
            saved = self._states[rank]
            buffers = {name: value for name, value in saved["module"].items() if not self._is_placeholder(value)}
            model.weights.update({self._global(name, rank): value for name, value in buffers.items()})
            for shapes in (*saved["param_shapes"], saved["frozen_param_shapes"] or {}):
                for local, shape in shapes.items():
                    name = self._global(local, rank)
                    master = (self.trained.get(name) or self._frozen[name]).master
                    assert master is not None
                    model.weights[name] = master.shaped(shape)
        model.weights.update(
            {name: model.weights[first] for name, first in model.ties().items() if first in model.weights}
        )
        # Only in the checkpoints of earlier releases.
        known = {*model.weights, *model.ties()}
        if lost := [name for name in state["module"] if self._global(name, 0) not in known]:
            warn_once(f"{folder} has no values for {', '.join(lost)}: they were neither frozen nor in the optimizer.")

    @staticmethod
    def _is_placeholder(value: Any) -> bool:
        return isinstance(value, Stored) and value.shape == (0,)

    def _place_of(self, name: str, rank: int) -> tuple[int, int]:
        """The `ep_size` of that weight's layer, and the rank's place in it. A dense weight has (1, 0)."""
        layers = self._states[rank].get(LAYERS_KEY, {})
        if name in self.model.stacks:
            return list(layers.values())[self.model.stacks[name].layer][1:]
        key = ExpertKey.parse(name)
        return layers.get(key and key.layer, (0, 1, 0))[1:]

    def _global(self, name: str, rank: int) -> str:
        ep_size, ep_rank = self._place_of(name, rank)
        return self.model.global_name(name, ep_rank, ep_size)

    def _holders(self, name: str) -> int:
        return len(self._states) // self._place_of(name, 0)[0]

    def _trained_partitions(self, rank: int) -> Iterator[tuple[str, int, Parameter]]:
        saved = self._optimizers[rank][_BASE]
        for index, (shapes, master) in enumerate(zip(self._states[rank]["param_shapes"], saved[_MASTERS], strict=True)):
            flat, start = Parameter(master, saved[_BASE]["state"].get(index, {})), 0
            for name, shape in shapes.items():
                size = math.ceil(math.prod(shape) / self._holders(name))
                yield name, math.prod(shape), cut_flat(flat, start, start := start + size)
            if start != master.numel:
                path = self.model.folder / zero_file(rank, self._prefix)
                raise MismatchError(f"{path} has {master.numel} values in subgroup {index}, but the model has {start}.")

    def _frozen_partitions(self, rank: int) -> Iterator[tuple[str, int, Parameter]]:
        saved = self._states[rank]
        for name, shape in (saved["frozen_param_shapes"] or {}).items():
            yield name, math.prod(shape), Parameter(saved["frozen_param_fragments"][name], {})

    def _join(self, partitions_of: Any) -> dict[str, Parameter]:
        """Join each weight's partitions in the order of the ranks. The results are flat, and without padding."""
        partitions: dict[tuple[str, int], list[Parameter]] = defaultdict(list)
        holders = {}
        for rank in range(len(self._states)):
            for local, numel, partition in partitions_of(rank):
                name = self._global(local, rank)
                partitions[name, numel].append(partition)
                holders[name] = self._holders(local)
        for (name, _), parts in partitions.items():
            if len(parts) != holders[name]:
                raise MismatchError(f"{self.model.folder} has {len(parts)} of {holders[name]} partitions of {name}.")
        return {
            name: cut_flat(join_flat(parts, [0] * len(parts)), 0, size) for (name, size), parts in partitions.items()
        }

    def files(self, target: Restacked, ep_size: int, world_size: int) -> Iterator[SavedFile]:
        """The files that the same script would have saved at these sizes."""
        if len({size for _, size, _ in self.model.state[LAYERS_KEY].values()}) > 1:
            raise ValueError(f"{self.model.folder} has layers of different ep_size, which reshard does not support.")
        for name, (master, state) in self.trained.items():
            if master and any(is_elementwise(key, each) and each.numel != master.numel for key, each in state.items()):
                raise ValueError(f"The optimizer's state ({', '.join(state)}) is not one value per weight, at {name}.")
        data_first = bool(self.model.state["ds_config"].get(DATA_FIRST))
        layout = _Layout(ep_size, world_size, data_first, target.model.stacks)
        groups = self._subgroups(target, layout)
        frozen = target.names(self._renamed([saved["frozen_param_shapes"] or {} for saved in self._states], ep_size))
        values = target.parameters(self.trained) | target.parameters(self._frozen)
        ranks = range(world_size)
        return (file for rank in ranks for file in self._files_of(rank, target.model, values, layout, groups, frozen))

    def _renamed(self, by_rank: Sequence[Any], ep_size: int) -> list[str]:
        """The names of a rank's weights at `ep_size`, given those that each saved rank has."""
        firsts = {
            next(iter(saved[LAYERS_KEY].values()))[2]: list(names)
            for saved, names in zip(self._states, by_rank, strict=True)
        }
        check_uniform(self.model, list(firsts.values()))
        return spread(self.model, firsts[0], ep_size)

    def _subgroups(self, target: Restacked, layout: _Layout) -> list[tuple[dict[str, Any], list[list[str]]]]:
        """Each of the optimizer's groups, with the names in its subgroups.

        ZeRO splits a group into experts and dense weights, each of those by dtype, and the results by size.
        """
        zero, module = self.model.state["ds_config"]["zero_optimization"], target.model.state["module"]
        limit, shapes = float(zero.get("sub_group_size", 1e9)), self.model.state["param_shapes"]
        position = {name: index for index, name in enumerate(module)}

        def saved_kind(index: int) -> tuple[bool, torch.dtype]:
            name = next(iter(shapes[index]))
            return bool(ExpertKey.parse(name)) or self._place_of(name, 0)[0] > 1, self.model.state["module"][name].dtype

        groups = []
        for group in self._optimizers[0][_BASE][_BASE]["param_groups"]:
            runs = []
            for kind, run in itertools.groupby(group["params"], saved_kind):
                indices = list(run)
                by_rank = [[name for at in indices for name in saved["param_shapes"][at]] for saved in self._states]
                runs.append((kind, target.names(self._renamed(by_rank, layout.ep_size))))
            parts = [names for _, names in runs]
            if any(layout.is_expert(name) != was_expert for (was_expert, _), names in runs for name in names):
                # Stacks have become dense weights, or the reverse. The files do not say how the runs were mixed in
                # the group, so the model's order is assumed. `load_checkpoint` refuses the result if that is wrong.
                names = parts[0] if len(parts) == 1 else sorted(itertools.chain(*parts), key=position.__getitem__)
                kinds = dict.fromkeys(map(layout.is_expert, names))
                dtypes = sorted({module[name].dtype for name in names}, key=str)
                parts = [
                    [name for name in names if (layout.is_expert(name), module[name].dtype) == wanted]
                    for wanted in itertools.product(kinds, dtypes)
                ]
            subgroups: list[list[str]] = []
            for names in parts:
                size = limit
                for name in names:
                    if size >= limit:
                        subgroups.append([])
                        size = 0
                    subgroups[-1].append(name)
                    size += math.ceil(target.model.weights[name].numel / len(layout.holders(name, 0)))
            groups.append((options_of(group), subgroups))
        return groups

    def _files_of(
        self,
        rank: int,
        model: SavedModel,
        values: dict[str, Parameter],
        layout: _Layout,
        groups: list[tuple[dict[str, Any], list[list[str]]]],
        frozen: list[str],
    ) -> Iterator[SavedFile]:
        # A shared layer has its experts under each of its names.
        pairs = ((ExpertKey.parse(name), ExpertKey.parse(first)) for name, first in self.model.ties().items())
        later = {key.layer: self.model.num_experts[first.layer] for key, first in pairs if key and first}
        model, ep_rank = replace(model, num_experts=model.num_experts | later), layout.ep_rank(rank)

        def partition(name: str) -> Parameter:
            whole, holders = values[model.global_name(name, ep_rank, layout.ep_size)], layout.holders(name, rank)
            assert whole.master is not None
            size = math.ceil(whole.master.numel / len(holders))
            start = holders.index(rank) * size
            return cut_flat(join_flat([whole], [size * len(holders) - whole.master.numel]), start, start + size)

        def shapes(names: list[str]) -> State:
            return OrderedDict((name, torch.Size(model.weights[name].shape)) for name in names)

        subgroups = [names for _, each in groups for names in each]
        module: State = OrderedDict()
        for name in spread(model, list(model.state["module"]), layout.ep_size):
            key = ExpertKey.parse(name)
            like = model.state["module"][str(key._replace(number=0)) if key else name]
            own = model.global_name(name, ep_rank, layout.ep_size)
            module[name] = like if self._is_placeholder(like) else model.weights[own]
        vars(module).update(getattr(model.state["module"], "__dict__", {}))
        state = model.state | {
            "module": module,
            "buffer_names": spread(model, model.state["buffer_names"], layout.ep_size),
            "param_shapes": list(map(shapes, subgroups)),
            "shared_params": {name: first for name, first in model.ties().items() if name in module},
            "dp_world_size": layout.world_size,
            LAYERS_KEY: {layer: (count, layout.ep_size, ep_rank) for layer, count in self.model.num_experts.items()},
        }
        state.setdefault(FORMAT_KEY, 1)
        state |= NOT_FOR_ZERO_TO_FP32
        if model.stacks and not any(map(layout.is_expert, [*model.stacks, *module])):
            state = {key: value for key, value in state.items() if key not in NOT_FOR_ZERO_TO_FP32}
        if frozen:
            state["frozen_param_shapes"] = shapes(frozen)
            state["frozen_param_fragments"] = {name: partition(name).master for name in frozen}
        yield SavedFile(stage_3_model_file(rank), ep_rank, state)

        flats = [join_flat([partition(name) for name in names], [0] * len(names)) for names in subgroups]
        states, saved = (flat.state for flat in flats), self._optimizers[0][_BASE]
        saved = saved | {
            _BASE: torch_state_dict([(options, [next(states) for _ in each]) for options, each in groups]),
            _MASTERS: [flat.master for flat in flats],
            "partition_count": layout.world_size,
        }
        if not any(layout.is_expert(names[0]) for names in subgroups):
            saved.pop(_PLACES, None)
        elif _PLACES in saved:
            places = (_place(index, names[0], rank, layout) for index, names in enumerate(subgroups))
            saved[_PLACES] = [{key: place[key] for key in saved[_PLACES][0]} for place in places]
        yield SavedFile(zero_file(rank, self._prefix), ep_rank, self._optimizers[0] | {_BASE: saved})


def _place(index: int, name: str, rank: int, layout: _Layout) -> State:
    """ZeRO's note on the subgroup that has this weight. It refuses a file in which that differs from its own."""
    holders, is_expert = layout.holders(name, rank), layout.is_expert(name)
    return {
        "sub_group": index,
        "partition_count": len(holders),
        "partition_rank": holders.index(rank),
        "partition_ranks": list(holders),
        "families": ["autoep_expert" if is_expert else "replicated"],
        "group_names": [f"ep_size_{layout.ep_size}" if is_expert else "replicated"],
    }
