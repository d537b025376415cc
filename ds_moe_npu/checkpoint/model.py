"""Finding a checkpoint, and listing the weights that its model-parallel ranks have saved.

Each tensor-parallel rank of each pipeline stage has its own files.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ds_moe_npu.checkpoint.files import read
from ds_moe_npu.checkpoint.format import (
    COMPLETE,
    FORMAT,
    FORMAT_KEY,
    MODEL_FILE,
    STAGING,
    TIED,
    ExpertKey,
    MismatchError,
    Stack,
    check_belongs,
    expert_file,
    of_mp_rank,
    record_of,
    shard_file,
    shard_name,
    stacks_of,
)
from ds_moe_npu.checkpoint.stored import Stored
from ds_moe_npu.dispatch import ExpertPlacement

State = dict[str, Any]
ZERO_TO_FP32_ADVICE = "DeepSpeed's zero_to_fp32 gives its weights, which a converted model loads to start a new run."
_LAYER_FILE = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")
# A weight is told from others by this many of its first values.
SAMPLE = 256

_OTHER_LAYOUTS = {
    "zero/*/fp32.pt": "the universal format",
    "expert_*_model_states.pt": "DeepSpeed's old expert files, without layer numbers",
}


class TpRank(NamedTuple):
    """A tensor-parallel rank, where whole experts are spread over all of a stage's ranks.

    It has every `size`th expert-parallel rank. Counting only those, its files are those of an ordinary job.
    """

    rank: int
    size: int

    def ep_rank(self, own: int) -> int:
        return own * self.size + self.rank


UNSPREAD = TpRank(0, 1)  # for an mp_rank whose own files have all of its experts


@dataclass(frozen=True)
class SavedModel:
    """A whole model, or what one pipeline stage or tensor-parallel rank holds of it."""

    folder: Path
    tag: str
    state: State  # what the model file holds
    weights: dict[str, Stored]  # every expert under its global number, and every shard under its `shard_name`
    num_experts: dict[str, int]  # by the layer's prefix, in module order
    expert_files: list[Path]
    mp_rank: int = 0  # as in the names of its files
    tp: TpRank = UNSPREAD
    stacks: dict[str, Stack] = field(default_factory=dict)

    @property
    def is_by_layer(self) -> bool:
        """Whether this is a pipeline stage without experts, which saves a file for each layer."""
        return self.state["module"] is None

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights, and of frozen experts that were left out. An expert's are in its own order."""
        record = record_of(self.state)
        recorded = {
            str(ExpertKey(layer, number, weight)): shape
            for layer, expert in ((record and record.experts) or {}).items()
            if expert
            for number in range(self.num_experts[layer])
            for weight, shape in expert.items()
        }
        saved = {name: stack.shard_shape for name, stack in self.stacks.items()}
        saved |= {name: weight.shape for name, weight in self.weights.items() if isinstance(weight, Stored)}
        return saved if recorded.keys() <= saved.keys() else recorded | saved

    def path(self, name: str) -> Path:
        """The path of this mp_rank's file, given the name that the file has on mp_rank 0."""
        return self.folder / of_mp_rank(name, self.mp_rank)

    def find(self, pattern: str) -> list[Path]:
        return list(self.folder.glob(of_mp_rank(pattern, self.mp_rank)))

    def read(self, name: str, *keys: str) -> State:
        """Read another file of the checkpoint, which must be of the same save."""
        return _read_own(self.path(name), self.state, *keys)

    def held(self, layer: str, ep_rank: int, ep_size: int) -> range:
        """The global numbers of that rank's experts."""
        return ExpertPlacement(self.num_experts[layer], ep_size * self.tp.size).held_by(self.tp.ep_rank(ep_rank))

    def global_name(self, name: str, ep_rank: int, ep_size: int) -> str:
        """The name in `weights` of what that rank calls `name`."""
        if name in self.stacks:
            return shard_name(name, self.tp.ep_rank(ep_rank))
        key = ExpertKey.parse(name)
        if key is None or key.layer not in self.num_experts:
            return name
        return str(key._replace(number=self.held(key.layer, ep_rank, ep_size).start + key.number))

    def ties(self) -> dict[str, str]:
        """For each later name of a tied weight, its first. The file lists rank 0's; the other ranks' are alike."""
        ties = dict(self.state.get("shared_params") or {})
        for name, first in list(ties.items()):
            one, other = ExpertKey.parse(name), ExpertKey.parse(first)
            if one and other and one.number == other.number == 0:
                for number in range(self.num_experts.get(other.layer, 0)):
                    ties.setdefault(str(one._replace(number=number)), str(other._replace(number=number)))
        return ties

    def rounds_to(self, master: Stored, name: str) -> bool:
        """Whether `master` could be the master copy of that weight."""
        weight = self.weights[name]
        if master.numel != weight.numel or not weight.dtype.is_floating_point:
            return False
        # Devices differ in how they round, and some flush the smallest numbers to zero.
        limits = torch.finfo(weight.dtype)
        rounded, saved = master.head(SAMPLE).to(weight.dtype).double(), weight.head(SAMPLE).double()
        return torch.allclose(rounded, saved, rtol=limits.eps, atol=limits.tiny, equal_nan=True)

    def look_tied(self, first: str, second: str) -> bool:
        """Whether two weights are equal in a way that chance would not explain. For files that record no ties."""
        one, other = self.weights[first], self.weights[second]
        if (one.dtype, one.shape) != (other.dtype, other.shape) or _owner(first) != _owner(second):
            return False
        if not torch.equal(one.head(SAMPLE), other.head(SAMPLE)):
            return False
        varies, size = False, one.dtype.itemsize
        for ours, theirs in zip(one.chunks(), other.chunks(), strict=True):
            if ours != theirs:
                return False
            varies |= ours[size:] != ours[:-size]
        return varies


def find_tag(root: Path, tag: str | None) -> tuple[Path, str]:
    """The tag's folder and name. `root` is what `save_checkpoint` was given, or one tag's folder in it."""
    folder, tag = _locate(root, tag)
    if (folder / STAGING / COMPLETE).exists() and any((folder / STAGING).glob("*.pt")):
        raise ValueError(
            f"The save of {folder} was cut short while its files were moved in. Move the rest up from "
            f"{folder / STAGING}, as load_checkpoint would."
        )
    for pattern, layout in _OTHER_LAYOUTS.items():
        if any(folder.glob(pattern)):
            raise ValueError(f"{folder} was saved with {layout}, which is not supported.")
    return folder, tag


def open_mp_ranks(folder: Path, tag: str) -> list[list[SavedModel]]:
    """For each tensor-parallel rank, its stages in order. Checks every file that holds weights."""
    states = _read_states(folder)
    tp_size = _tp_size(folder, states)
    if len(states) % tp_size:
        raise MismatchError(f"{folder} has files of {tp_size} tensor-parallel ranks, but {len(states)} model files.")
    result = []
    for tp_rank in range(tp_size):
        own = {mp_rank: states[mp_rank] for mp_rank in range(tp_rank, len(states), tp_size)}
        dense = _read_dense_stages(folder, tp_rank, own)
        stages = []
        for mp_rank, state in own.items():
            is_spread = _experts_are_spread(folder, range(mp_rank - tp_rank, mp_rank - tp_rank + tp_size))
            tp = TpRank(tp_rank, tp_size) if is_spread else UNSPREAD
            stages.append(_open_model(folder, tag, state, mp_rank, tp, dense.get(mp_rank)))
        result.append(_with_tied_layers(stages))
    return result


def _with_tied_layers(stages: list[SavedModel]) -> list[SavedModel]:
    """A stage without experts writes no file for a tied layer that has a `forward_fn`. Take another stage's copy."""
    tied = {name: value for model in stages for name, value in model.weights.items() if name.startswith(TIED)}
    return [replace(model, weights=tied | model.weights) if model.is_by_layer else model for model in stages]


def _read_states(folder: Path) -> list[State]:
    first = read(folder / MODEL_FILE, "module", "dp_world_size")
    check_format(folder, first)
    if first.get("ds_autoep_layers") or first.get("autoep_layers"):
        raise ValueError(f"{folder} was saved with AutoEP, which is not supported. Use DeepSpeed's ds_to_universal.")
    states = [first]
    for mp_rank in range(1, first.get("mp_world_size", 1)):
        path = folder / of_mp_rank(MODEL_FILE, mp_rank)
        states.append(state := _read_own(path, first, "module", "dp_world_size"))
        if any(state.get(key) != first.get(key) for key in ("global_steps", "dp_world_size", "mp_world_size")):
            raise MismatchError(f"{path} is of another step or job than {MODEL_FILE}. Restore it, or use another tag.")
    if not any(state.get("num_experts") and isinstance(state["num_experts"], list) for state in states):
        raise ValueError(f"{folder} has no MoE layer, or is from a run without ds_moe_npu. {ZERO_TO_FP32_ADVICE}")
    return states


def _tp_size(folder: Path, states: list[State]) -> int:
    """The tensor-parallel size. Where it is not recorded: a stage's ranks are adjacent, and name weights alike."""
    if dimensions := states[0].get("checkpoint_parallel_dimensions"):
        return dimensions["tp_degree"]
    if any(state["module"] is None for state in states):
        return 1 + max((tp_rank for _, tp_rank in layer_files(folder)), default=0)
    return len(list(itertools.takewhile(lambda state: list(state["module"]) == list(states[0]["module"]), states)))


def _experts_are_spread(folder: Path, mp_ranks: range) -> bool:
    """Whether each expert is whole in the files of one tensor-parallel rank, as without expert tensor parallelism."""
    pattern = f"layer_*_{MODEL_FILE}"  # the files of experts and of shards
    held = [
        {path.name.partition("_mp_")[0] for path in folder.glob(of_mp_rank(pattern, mp_rank))} for mp_rank in mp_ranks
    ]
    return all(held) and sum(map(len, held)) == len(set().union(*held))


def layer_files(folder: Path) -> dict[tuple[int, int], Path]:
    """The files of the stages without experts, by layer number and tensor-parallel rank."""
    matches = filter(None, (_LAYER_FILE.fullmatch(path.name) for path in folder.iterdir()))
    return dict(sorted(((int(match[1]), int(match[2] or 0)), folder / match[0]) for match in matches))


def _read_dense_stages(folder: Path, tp_rank: int, stages: dict[int, State]) -> dict[int, State]:
    """The weights of those `stages` of this tensor-parallel rank whose model files hold none."""
    dense = {mp_rank: state for mp_rank, state in stages.items() if state["module"] is None}
    listed = {mp_rank: (record := record_of(state)) and record.layer_files for mp_rank, state in dense.items()}
    if any(files is None for files in listed.values()):
        return _read_unlisted(folder, tp_rank, dense)
    weights: dict[int, State] = {mp_rank: {} for mp_rank in dense}
    for mp_rank, files in listed.items():
        for file, prefix in (files or {}).items():
            layer = _read_own(folder / file, dense[mp_rank])
            weights[mp_rank] |= {prefix + name: value for name, value in layer.items()}
    return weights


def _read_unlisted(folder: Path, tp_rank: int, stages: dict[int, State]) -> dict[int, State]:
    """Read layer files that no record assigns to a stage. Each stage gets all but the other stages' tied layers."""
    trained = {mp_rank: _trained_layers(state) for mp_rank, state in stages.items()}
    layers = {f"{number}.": read(path) for (number, owner), path in layer_files(folder).items() if owner == tp_rank}
    # The optimizer knows a tied layer by its key, and so by no number.
    unknown = [prefix for prefix in layers if not any(prefix in own for own in trained.values())]
    tied: dict[int, State] = defaultdict(dict)
    for mp_rank, own in trained.items():
        for prefix, shapes in own.items():
            fitting = (number for number in unknown if _fits(layers[number], shapes))
            if prefix.startswith(TIED) and (number := next(fitting, None)):
                unknown.remove(number)
                tied[mp_rank] |= {prefix + name: value for name, value in layers.pop(number).items()}
            elif not prefix.startswith(TIED) and prefix not in layers:
                raise FileNotFoundError(f"The file of layer {prefix.rstrip('.')} is missing from {folder}.")
    numbered = {prefix + name: value for prefix, layer in layers.items() for name, value in layer.items()}
    return {mp_rank: tied[mp_rank] | numbered for mp_rank in trained}


def _trained_layers(state: State) -> dict[str, State]:
    """For each layer's prefix, the shapes of its weights in the optimizer. Only ZeRO lists them."""
    layers: dict[str, State] = defaultdict(dict)
    for shapes in state.get("param_shapes") or ():
        for name, shape in shapes.items():
            if match := re.fullmatch(rf"((?:{re.escape(TIED)}[^.]+|\d+)\.)(.+)", name):
                layers[match[1]][match[2]] = tuple(shape)
    return layers


def _fits(layer: State, shapes: State) -> bool:
    return all(getattr(layer.get(name), "shape", None) == shape for name, shape in shapes.items())


def _open_model(folder: Path, tag: str, state: State, mp_rank: int, tp: TpRank, dense: State | None) -> SavedModel:
    """Open one mp_rank, given its model file. `dense` has the weights of a stage that saves them by layer."""
    if dense is None:
        dense = _flat_module(state)
    # Under ZeRO-2, a frozen weight that `state_dict()` leaves out is saved all the same.
    frozen = state.get("frozen_param_fragments") or {}
    weights = {name: value for name, value in frozen.items() if not ExpertKey.parse(name)} | dense
    num_experts: dict[str, int] = {}
    files, record, stacks = [], record_of(state), stacks_of(state)
    for index, count in enumerate(state.get("num_experts") or ()):
        if own := {name: stack for name, stack in stacks.items() if stack.layer == index}:
            num_experts[f"<layer {index}>"] = count
            saved = {name: stack for name, stack in own.items() if stack.saved}
            for rank in range(max((stack.ep_size for stack in saved.values()), default=0)):
                weights |= _read_shards(_expert_path(folder, shard_file(index, rank), mp_rank, tp), rank, saved, state)
            continue
        paths = [_expert_path(folder, expert_file(index, number), mp_rank, tp) for number in range(count)]
        layer, experts = _read_layer(paths, state)
        if layer is None and record and record.experts:
            layer = list(record.experts)[index]
        if layer in num_experts:
            raise MismatchError(f"{paths[0]} holds an expert of {layer!r}, as an earlier layer's file does.")
        num_experts[f"<layer {index}>" if layer is None else layer] = count
        weights |= experts
        files += paths
    return SavedModel(folder, tag, state, weights, num_experts, files, mp_rank, tp, stacks)


def _flat_module(state: State) -> State:
    """The dense weights, by flat names. Megatron-DeepSpeed nests its state dict, and adds rank 0's experts to it."""

    def is_nested(name: str, value: Any) -> bool:
        return isinstance(value, dict) and not name.endswith("_extra_state")

    def leaves(prefix: str, tree: State) -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            yield from leaves(f"{prefix}{name}.", value) if is_nested(name, value) else [(prefix + name, value)]

    module = state["module"]
    if not any(is_nested(name, value) for name, value in module.items()):
        return module
    for name in [name for name in module if ExpertKey.parse(name)]:
        del module[name]  # also for reshard: they are no rank's experts at another ep_size
    return {name: value for name, value in leaves("", module) if not ExpertKey.parse(name)}


def _expert_path(folder: Path, name: str, mp_rank: int, tp: TpRank) -> Path:
    paths = [folder / of_mp_rank(name, mp_rank - tp.rank + peer) for peer in range(tp.size)]
    if not (found := [path for path in paths if path.is_file()]):
        raise FileNotFoundError(f"{' or '.join(map(str, paths))} is missing.")
    return found[0]


def _read_own(path: Path, model_state: State, *keys: str) -> State:
    state = read(path, *keys)
    check_belongs(path, state, model_state)
    return state


def _read_shards(path: Path, ep_rank: int, stacks: dict[str, Stack], model_state: State) -> dict[str, Stored]:
    shards = _read_own(path, model_state, *stacks)
    return {shard_name(name, ep_rank): shards[name] for name in stacks}


def _read_layer(paths: list[Path], model_state: State) -> tuple[str | None, dict[str, Stored]]:
    """A layer's prefix and its experts' weights. It has none if they were frozen and left out of the checkpoint."""
    # DeepSpeed puts a dot before the keys of a layer that is the whole model.
    states = (_read_own(path, model_state) for path in paths)
    experts = [{str(name).removeprefix("."): value for name, value in state.items()} for state in states]
    if not any(experts):
        return None, {}
    layer = None
    for number, (path, expert) in enumerate(zip(paths, experts, strict=True)):
        owner, *others = {_owner(name) for name in expert} or {None}
        if owner is None or others or owner[1] != number or layer not in (None, owner[0]):
            raise MismatchError(f"{path} does not hold the weights of this layer's expert {number}.")
        layer = owner[0]
    return layer, {name: value for expert in experts for name, value in expert.items()}


def _locate(root: Path, tag: str | None) -> tuple[Path, str]:
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder.")
    if tag is None and (root / "latest").is_file():
        tag = (root / "latest").read_text(encoding="utf-8-sig", errors="replace").strip()
    if tag is None and any(root.glob("*_states.pt")):
        return root, root.resolve().name
    if tag and (Path(tag).is_absolute() or ".." in Path(tag).parts):
        raise ValueError(f"The tag {tag!r} leads out of {root}.")
    if tag and (root / tag).is_dir():
        return root / tag, tag
    problem = f"has no tag {tag!r}" if tag else "has no file 'latest' that names a tag"
    tags = ", ".join(sorted({path.parent.name for path in root.glob("*/*_states.pt")}))
    advice = f"Use --tag with one of: {tags}." if tags else "It holds no DeepSpeed checkpoint."
    raise FileNotFoundError(f"{root} {problem}. {advice}")


def check_format(folder: Path, state: State) -> None:
    if state.get(FORMAT_KEY, FORMAT) > FORMAT:
        raise ValueError(f"{folder} has format {state[FORMAT_KEY]}, but this release reads up to {FORMAT}. Upgrade.")


def _owner(name: str) -> tuple[str, int] | None:
    key = ExpertKey.parse(name)
    return (key.layer, key.number) if key else None
