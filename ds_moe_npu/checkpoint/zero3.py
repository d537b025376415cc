"""ZeRO-3: each weight is cut evenly over the ranks that hold it, and each rank saves its pieces in two files.

Trained weights are only in the optimizer's files, as master copies. There a rank's pieces are joined into subgroups.
"""

import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ds_moe_npu.checkpoint.groups import check_uniform, spread
from ds_moe_npu.checkpoint.model import SavedModel, check_format
from ds_moe_npu.checkpoint.names import (
    DATA_FIRST,
    FORMAT,
    FORMAT_KEY,
    LAYERS_KEY,
    ExpertKey,
    stage_3_model_file,
    zero_file,
)
from ds_moe_npu.checkpoint.optimizer import (
    Parameter,
    SavedFile,
    State,
    cut_flat,
    is_elementwise,
    join_flat,
    options_of,
    torch_state_dict,
)
from ds_moe_npu.checkpoint.reader import read
from ds_moe_npu.checkpoint.record import MisfitError
from ds_moe_npu.checkpoint.stored import Stored
from ds_moe_npu.log import warn_once

_MASTERS, _BASE, _PLACES = "fp32_flat_groups", "optimizer_state_dict", "ds_zero_partition_groups"


def is_stage_3(folder: Path) -> bool:
    return any(folder.glob(stage_3_model_file("*")))


class _Layout(NamedTuple):
    """That of a job which is to resume."""

    ep_size: int
    world_size: int
    data_first: bool

    def ep_rank(self, rank: int) -> int:
        return rank * self.ep_size // self.world_size if self.data_first else rank % self.ep_size

    def holders(self, name: str, rank: int) -> Sequence[int]:
        """The ranks over which that rank's weight of this name is cut."""
        if not ExpertKey.parse(name):
            return range(self.world_size)
        size, own = self.world_size // self.ep_size, self.ep_rank(rank)
        return range(own * size, (own + 1) * size) if self.data_first else range(own, self.world_size, self.ep_size)


class Stage3:
    """A checkpoint, as whole weights.

    Attributes:
        model: its weights are the master copies, where there are any.
        trained: the master copy and the optimizer's state of each of those, by its global name.
    """

    def __init__(self, folder: Path, tag: str) -> None:
        state = read(folder / stage_3_model_file(0), "module", "dp_world_size")
        check_format(folder, state)
        if LAYERS_KEY not in state:
            raise ValueError(
                f"{folder} was saved with ZeRO stage 3, and has no experts that ds_moe_npu has shared out. Use "
                "DeepSpeed's zero_to_fp32 or ds_to_universal."
            )
        counts = {layer: count for layer, (count, _, _) in state[LAYERS_KEY].items()}
        model = self.model = SavedModel(folder, tag, state, {}, counts, [])
        ranks = range(state["dp_world_size"])
        self._states = [state, *(model.read(stage_3_model_file(rank), "module", LAYERS_KEY) for rank in ranks[1:])]
        self._prefix = "bf16_" if (folder / zero_file(0, "bf16_")).exists() else ""
        self._optimizers = [model.read(zero_file(rank, self._prefix), _BASE) for rank in ranks]

        self.trained = self._join(self._trained_pieces)
        self._frozen = self._join(self._frozen_pieces)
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
        if lost := [name for name in state["module"] if self._global(name, 0) not in model.weights]:
            warn_once(f"{folder} has no values for {', '.join(lost)}: they were neither frozen nor in the optimizer.")

    @staticmethod
    def _is_placeholder(value: Any) -> bool:
        return isinstance(value, Stored) and value.shape == (0,)

    def _global(self, name: str, rank: int) -> str:
        key, layers = ExpertKey.parse(name), self._states[rank][LAYERS_KEY]
        _, ep_size, ep_rank = layers.get(key and key.layer, (0, 1, 0))
        return self.model.global_name(name, ep_rank, ep_size)

    def _holders(self, name: str) -> int:
        key = ExpertKey.parse(name)
        return len(self._states) // (self.model.state[LAYERS_KEY][key.layer][1] if key else 1)

    def _trained_pieces(self, rank: int) -> Iterator[tuple[str, int, Parameter]]:
        saved = self._optimizers[rank][_BASE]
        for index, (shapes, master) in enumerate(zip(self._states[rank]["param_shapes"], saved[_MASTERS], strict=True)):
            flat, start = Parameter(master, saved[_BASE]["state"].get(index, {})), 0
            for name, shape in shapes.items():
                size = math.ceil(math.prod(shape) / self._holders(name))
                yield name, math.prod(shape), cut_flat(flat, start, start := start + size)
            if start != master.numel:
                path = self.model.folder / zero_file(rank, self._prefix)
                raise MisfitError(f"{path} has {master.numel} values in subgroup {index}, but the model has {start}.")

    def _frozen_pieces(self, rank: int) -> Iterator[tuple[str, int, Parameter]]:
        saved = self._states[rank]
        for name, shape in (saved["frozen_param_shapes"] or {}).items():
            yield name, math.prod(shape), Parameter(saved["frozen_param_fragments"][name], {})

    def _join(self, pieces_of: Any) -> dict[str, Parameter]:
        """Flat, and without the padding. A weight's pieces are in the order of the ranks."""
        pieces: dict[tuple[str, int], list[Parameter]] = defaultdict(list)
        for rank in range(len(self._states)):
            for name, numel, piece in pieces_of(rank):
                pieces[self._global(name, rank), numel].append(piece)
        for (name, _), parts in pieces.items():
            if len(parts) != self._holders(name):
                raise MisfitError(f"{self.model.folder} has {len(parts)} of {self._holders(name)} pieces of {name}.")
        return {name: cut_flat(join_flat(parts, [0] * len(parts)), 0, size) for (name, size), parts in pieces.items()}

    def files(self, ep_size: int, world_size: int) -> Iterator[SavedFile]:
        """Those that the same script would have saved at these sizes."""
        if len({size for _, size, _ in self.model.state[LAYERS_KEY].values()}) > 1:
            raise ValueError(f"{self.model.folder} has layers of different ep_size, which reshard does not support.")
        for name, (master, state) in self.trained.items():
            if master and any(is_elementwise(key, each) and each.numel != master.numel for key, each in state.items()):
                raise ValueError(f"The optimizer's state ({', '.join(state)}) is not one value per weight, at {name}.")
        layout = _Layout(ep_size, world_size, bool(self.model.state["ds_config"].get(DATA_FIRST)))
        groups = self._subgroups(layout)
        frozen = self._renamed([saved["frozen_param_shapes"] or {} for saved in self._states], ep_size)
        return (file for rank in range(world_size) for file in self._files_of(rank, layout, groups, frozen))

    def _renamed(self, by_rank: Sequence[Any], ep_size: int) -> list[str]:
        """From the names that each rank has, those of a rank at `ep_size`."""
        firsts = {
            next(iter(saved[LAYERS_KEY].values()))[2]: list(names)
            for saved, names in zip(self._states, by_rank, strict=True)
        }
        check_uniform(self.model, list(firsts.values()))
        return spread(self.model, firsts[0], ep_size)

    def _subgroups(self, layout: _Layout) -> list[tuple[dict[str, Any], list[list[str]]]]:
        """Each of the optimizer's groups, with the names in its subgroups. ZeRO parts them by kind and then by size."""
        zero = self.model.state["ds_config"]["zero_optimization"]
        limit, shapes = float(zero.get("sub_group_size", 1e9)), self.model.state["param_shapes"]

        def kind(index: int) -> tuple[bool, torch.dtype]:
            name = next(iter(shapes[index]))
            return bool(ExpertKey.parse(name)), self.model.state["module"][name].dtype

        groups = []
        for group in self._optimizers[0][_BASE][_BASE]["param_groups"]:
            subgroups: list[list[str]] = []
            for indices in (list(run) for _, run in itertools.groupby(group["params"], kind)):
                by_rank = [[name for at in indices for name in saved["param_shapes"][at]] for saved in self._states]
                size = limit
                for name in self._renamed(by_rank, layout.ep_size):
                    if size >= limit:
                        subgroups.append([])
                        size = 0
                    subgroups[-1].append(name)
                    size += math.ceil(self.model.weights[name].numel / len(layout.holders(name, 0)))
            groups.append((options_of(group), subgroups))
        return groups

    def _files_of(
        self, rank: int, layout: _Layout, groups: list[tuple[dict[str, Any], list[list[str]]]], frozen: list[str]
    ) -> Iterator[SavedFile]:
        # A shared layer has its experts under each of its names.
        pairs = ((ExpertKey.parse(name), ExpertKey.parse(first)) for name, first in self.model.ties().items())
        later = {key.layer: self.model.num_experts[first.layer] for key, first in pairs if key and first}
        model, ep_rank = replace(self.model, num_experts=self.model.num_experts | later), layout.ep_rank(rank)

        def piece(source: dict[str, Parameter], name: str) -> Parameter:
            whole, holders = source[model.global_name(name, ep_rank, layout.ep_size)], layout.holders(name, rank)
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
            FORMAT_KEY: FORMAT,
        }
        if frozen:
            state["frozen_param_shapes"] = shapes(frozen)
            state["frozen_param_fragments"] = {name: piece(self._frozen, name).master for name in frozen}
        yield SavedFile(stage_3_model_file(rank), ep_rank, state)

        flats = [join_flat([piece(self.trained, name) for name in names], [0] * len(names)) for names in subgroups]
        states, saved = (flat.state for flat in flats), self._optimizers[0][_BASE]
        saved = saved | {
            _BASE: torch_state_dict([(options, [next(states) for _ in each]) for options, each in groups]),
            _MASTERS: [flat.master for flat in flats],
            "partition_count": layout.world_size,
        }
        if _PLACES in saved:
            places = (_place(index, names[0], rank, layout) for index, names in enumerate(subgroups))
            saved[_PLACES] = [{key: place[key] for key in saved[_PLACES][0]} for place in places]
        yield SavedFile(zero_file(rank, self._prefix), ep_rank, self._optimizers[0] | {_BASE: saved})


def _place(index: int, name: str, rank: int, layout: _Layout) -> State:
    """ZeRO's note on the subgroup that has this weight. It refuses a file in which that differs from its own."""
    holders, is_expert = layout.holders(name, rank), ExpertKey.parse(name) is not None
    return {
        "sub_group": index,
        "partition_count": len(holders),
        "partition_rank": holders.index(rank),
        "partition_ranks": list(holders),
        "families": ["autoep_expert" if is_expert else "replicated"],
        "group_names": [f"ep_size_{layout.ep_size}" if is_expert else "replicated"],
    }
