"""ZeRO 1 and 2, and DeepSpeed's bf16 optimizer: each group is flattened, and each rank saves a partition of it."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from deepspeed.utils.tensor_fragment import fragment_address

from ds_moe_npu.checkpoint.format import MasterMismatchError, zero_file
from ds_moe_npu.checkpoint.model import SavedModel, State
from ds_moe_npu.checkpoint.optimizer import (
    Parameter,
    Ranks,
    SavedFile,
    SavedGroup,
    SavedOptimizer,
    cut_flat,
    is_elementwise,
    join_flat,
    options_of,
    torch_state_dict,
)
from ds_moe_npu.utils.log import logger

_MASTERS, _BASE, _FRAGMENTS = "single_partition_of_fp32_groups", "base_optimizer_state", "param_slice_mappings"
_PADDINGS = "param_alignment_paddings"
_Item = TypeVar("_Item")


class _Settings(NamedTuple):
    """The keys of the ds_config that move state about."""

    use_data_before_expert_parallelism: bool
    round_robin_gradients: bool
    parameter_alignment: bool

    def flat_order(self, items: Sequence[_Item], partitions: int) -> list[_Item]:
        stride = partitions if self.round_robin_gradients else 1
        return [item for first in range(stride) for item in items[first::stride]]


def open_partitioned(model: SavedModel, data_first: bool = False) -> "Partitioned | None":
    """Open ZeRO's files, if there are any. `data_first` is assumed if they leave that setting open."""
    prefixes = [prefix for prefix in ("", "bf16_") if any(model.folder.glob(f"{prefix}zero_pp_rank_*"))]
    if len(prefixes) > 1:
        raise ValueError(f"{model.folder} has the optimizer files of two runs, with and without the prefix bf16_.")
    return Partitioned(model, prefixes[0], data_first) if prefixes else None


class Partitioned(SavedOptimizer):
    def __init__(self, model: SavedModel, prefix: str, data_first: bool) -> None:
        self.model, self._prefix = model, prefix
        names = (zero_file(rank, prefix) for rank in range(model.state["dp_world_size"]))
        files = [model.read(name, "optimizer_state_dict") for name in names]
        self._template, self._ranks = files[0], [file["optimizer_state_dict"] for file in files]
        for rank, saved in enumerate(self._ranks):
            if any(key not in saved for key in (_MASTERS, _BASE, _FRAGMENTS, "partition_count")) or (
                saved["partition_count"] != self._ranks[0]["partition_count"]
            ):
                raise ValueError(f"{model.path(zero_file(rank, prefix))} is not ZeRO 1 or 2 state of this job.")
        # The bf16 optimizer saves no stage. It keeps the padding in its master weights, and reorders nothing.
        self._is_zero = "zero_stage" in self._ranks[0]
        mismatches = []
        for settings in self._possible_settings(data_first):
            self._settings = settings
            if (mismatch := self._unflatten()) is None:
                return
            mismatches.append(mismatch)
        raise MasterMismatchError(
            f"The optimizer files in {model.folder} do not belong to its weights: they differ at {mismatches[0]}."
        )

    @property
    def data_first(self) -> bool:
        return self._settings.use_data_before_expert_parallelism

    def _possible_settings(self, likely: bool) -> list[_Settings]:
        config = self._template.get("ds_config")
        if isinstance(config, dict):
            zero = config.get("zero_optimization")
            zero = zero if self._is_zero and isinstance(zero, dict) else {}
            data_first, *others = _Settings._fields
            return [_Settings(bool(config.get(data_first)), *(bool(zero.get(key)) for key in others))]
        # DeepSpeed saves only the path of a ds_config file. The weights show which settings fit.
        aligned = any(any(group) for saved in self._ranks for group in saved.get(_PADDINGS, ()))
        return [_Settings(first, second, aligned) for first in (likely, not likely) for second in (False, True)]

    def _unflatten(self) -> str | None:
        """Find the groups and parameters. Returns the name of a weight that its master copy contradicts, if any."""
        self.groups, self.parameters = [], {}
        world_size, base = len(self._ranks), self._ranks[0][_BASE]
        for index, partitions in enumerate(self._ranks[0]["partition_count"]):
            ep_size, names = world_size // partitions, []
            layout = Ranks(ep_size, world_size, self.data_first)
            for ep_rank in range(ep_size):
                ranks = [self._ranks[rank] for rank in layout.replicas(ep_rank)]
                # Fragments are listed in the group's own order, even where the flat one differs.
                sizes: Counter[str] = Counter()
                for saved in ranks:
                    sizes.update({name: part.numel for name, part in saved[_FRAGMENTS][index].items()})
                names.append(list(sizes))
                flat, start = join_flat([_partition(saved, index) for saved in ranks], [0] * partitions), 0
                paddings = ranks[0][_PADDINGS][index] if _PADDINGS in ranks[0] else itertools.repeat(0)
                for local, padding in zip(self._settings.flat_order(names[-1], partitions), paddings, strict=False):
                    name = self.model.global_name(local, ep_rank, ep_size)
                    parameter = self.parameters[name] = cut_flat(flat, start, start + sizes[local])
                    start += sizes[local] + padding
                    self._check_supported(name, padding)
                    if parameter.master is None or not self.model.rounds_to(parameter.master, name):
                        return name
            self.groups.append(
                SavedGroup(options_of(base["param_groups"][index]) if isinstance(base, dict) else {}, names)
            )
        return None

    def _check_supported(self, name: str, padding: int) -> None:
        if name not in self.model.weights:
            raise ValueError(
                f"{self.model.folder} has optimizer state for {name}, but not that weight. DeepSpeed can drop a "
                "weight that has 'expert' in its name and is no routed expert's."
            )
        if padding and self._settings.round_robin_gradients and isinstance(self._template.get("ds_config"), dict):
            raise ValueError("round_robin_gradients together with parameter_alignment is not supported.")

    def files(self, groups: list[SavedGroup], ep_size: int, world_size: int) -> Iterator[SavedFile]:
        if not isinstance(self._ranks[0][_BASE], dict):
            raise ValueError(f"{self.model.folder} was saved with elastic_checkpoint, which reshard does not support.")
        for saved in self._ranks:
            for state in saved[_BASE]["state"].values():
                if len({value.shape for key, value in state.items() if is_elementwise(key, value)}) > 1:
                    raise ValueError(f"The optimizer's state ({', '.join(state)}) is not one value per weight.")
        if not isinstance(self._template.get("ds_config"), dict):
            logger.info("The checkpoint does not hold its ds_config. Writing for %s.", self._settings._asdict())
        entries: list[list[State]] = [[] for _ in range(world_size)]
        for group in groups:
            for ep_rank in range(group.ep_size):
                ranks = Ranks(group.ep_size, world_size, self.data_first).replicas(ep_rank)
                for rank, entry in zip(ranks, self._entries(group, ep_rank, len(ranks)), strict=True):
                    entries[rank].append(entry)
        for rank, own in enumerate(entries):
            saved = self._ranks[0] | {key: [entry[key] for entry in own] for key in own[0] if key in self._ranks[0]}
            saved[_BASE] = torch_state_dict(saved[_BASE])
            ep_rank = Ranks(ep_size, world_size, self.data_first).ep_rank(rank)
            yield SavedFile(zero_file(rank, self._prefix), ep_rank, self._template | {"optimizer_state_dict": saved})

    def _entries(self, group: SavedGroup, ep_rank: int, partitions: int) -> Iterator[State]:
        """For each partition of the group, its entry in the lists of a rank's file."""
        names = group.names[ep_rank]
        parts = self.held(names, ep_rank, group.ep_size)
        sizes = [self.model.weights[self.model.global_name(name, ep_rank, group.ep_size)].numel for name in names]
        unit = 16 // self.model.weights[self.model.global_name(names[0], ep_rank, group.ep_size)].dtype.itemsize
        paddings = [-size % unit if self._settings.parameter_alignment else 0 for size in sizes[:-1]] + [0]
        self._check_supported(names[0], max(paddings))
        *starts, total = itertools.accumulate(map(sum, zip(sizes, paddings, strict=True)), initial=0)
        tail = -total % (2 * partitions)
        flat = join_flat(self._settings.flat_order(parts, partitions), [*paddings[:-1], tail])
        size = (total + tail) // partitions
        for low in range(0, total + tail, size):
            master, state = cut_flat(flat, low, low + size)
            assert master is not None
            used = min(max(total - low, 0), size)
            fragments = OrderedDict()
            for name, start, numel in zip(names, starts, sizes, strict=True):
                if (first := max(start, low)) < (last := min(start + numel, low + size)):
                    fragments[name] = fragment_address(numel=last - first, start=first - low)
            yield {
                _BASE: (group.options, [state]),
                _MASTERS: master.cut(0, used) if self._is_zero else master,
                _FRAGMENTS: fragments,
                _PADDINGS: paddings,
                "group_paddings": size - used if self._is_zero else tail * (low + size >= total + tail),
                "partition_count": partitions,
            }

    def param_shapes(self, groups: list[SavedGroup], world_size: int) -> list[dict[str, Any]]:
        orders = (self._settings.flat_order(group.names[0], world_size // group.ep_size) for group in groups)
        return [OrderedDict((name, torch.Size(self.model.weights[name].shape)) for name in names) for names in orders]


def _partition(saved: State, index: int) -> Parameter:
    """One rank's partition of a group, without the padding at the group's end."""
    master, base = saved[_MASTERS][index], saved[_BASE]
    state = base["state"].get(base["param_groups"][index]["params"][0], {}) if isinstance(base, dict) else {}
    return cut_flat(Parameter(master, state), 0, master.numel)
