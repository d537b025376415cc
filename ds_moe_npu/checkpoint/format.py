"""The checkpoint format: the names of its files and keys, how stacks are sharded, and each file's record.

The record is an attribute of the saved dict, as a state dict's `_metadata` is. So DeepSpeed sees no new key or file.
"""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_moe_npu.utils.log import warn_once

FORMAT = 2  # Only what holds a converted model's stacks needs this one. All else is still written as format 1.
FORMAT_KEY = "ds_moe_npu_format"
# In a saved parameter group: the state-dict names of its parameters, which DeepSpeed records under ZeRO only.
NAMES_KEY = "ds_moe_npu_names"
# Under ZeRO-3, in each rank's model file: for each layer's prefix, its num_experts, ep_size and expert-parallel rank.
LAYERS_KEY = "ds_moe_npu_layers"
# In the model file of format 2: a `Stack` for each sharded weight of a converted model, by its name.
STACKS_KEY = "ds_moe_npu_stacks"
# By this entry of a model file, zero_to_fp32 knows that it would join the partitions of different experts.
NOT_FOR_ZERO_TO_FP32 = {"ds_autoep_layers": [{"checkpoint_format": "zero3_partitioned"}]}
DATA_FIRST = "use_data_before_expert_parallelism"  # in the ds_config

MODEL_FILE = "mp_rank_00_model_states.pt"
STAGING = ".pending"  # in a tag's folder: where the files of a running save are written
COMPLETE = "complete"  # in there: the marker that all ranks have written theirs
TIED = "tied_modules."  # how the names of a pipeline's tied layers begin

_EXPERTS = "deepspeed_moe.experts.deepspeed_experts."
_EXPERT_KEY = re.compile(rf"(|.*\.){re.escape(_EXPERTS)}(\d+)\.(.+)")
_ATTRIBUTE = "ds_moe_npu_record"
Place = tuple[int, int]  # an ep_size, and a rank in that group


class ExpertKey(NamedTuple):
    layer: str  # the layer's prefix in the state dict, with its final dot
    number: int
    weight: str

    @classmethod
    def parse(cls, name: str) -> "ExpertKey | None":
        match = _EXPERT_KEY.fullmatch(name)
        return cls(match[1], int(match[2]), match[3]) if match else None

    def __str__(self) -> str:
        return f"{self.layer}{_EXPERTS}{self.number}.{self.weight}"


def of_mp_rank(name: str, mp_rank: int) -> str:
    """The name on this model-parallel rank of the file that rank 0 calls `name`."""
    return name.replace("mp_rank_00", f"mp_rank_{mp_rank:02d}")


def expert_file(layer: int | str, expert: int | str) -> str:
    return f"layer_{layer}_expert_{expert}_mp_rank_00_model_states.pt"


def shard_file(layer: int | str, ep_rank: int | str) -> str:
    return f"layer_{layer}_shard_{ep_rank}_mp_rank_00_model_states.pt"


def shard_name(name: str, ep_rank: int) -> str:
    """How export and reshard tell the ranks' shards of a stack apart. No file has these names."""
    return f"{name}@{ep_rank}" if ep_rank else name


def zero_file(rank: int | str, prefix: str) -> str:
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def stage_3_model_file(rank: int | str) -> str:
    return f"zero_pp_rank_{rank}_{MODEL_FILE}"


def unpartitioned_file(ep_rank: int | str) -> str:
    return f"expp_rank_{ep_rank}_mp_rank_00_optim_states.pt"


class Stack(NamedTuple):
    """What a checkpoint's model file records of one sharded weight of a converted model."""

    layer: int  # the number of its MoE layer
    experts: int
    ep_size: int
    shape: tuple[int, ...]  # of the whole weight
    interleaved: bool  # see `take_shard`
    saved: bool  # false for a frozen weight that was left out

    @property
    def shard_shape(self) -> tuple[int, ...]:
        shape, axis = list(self.shape), -1 if self.interleaved else 0
        shape[axis] //= self.ep_size
        return tuple(shape)


def stacks_of(model_state: Mapping[str, Any]) -> dict[str, Stack]:
    """The stacks that a model file lists, by name. Format 1 has none."""
    return {name: Stack(**fields) for name, fields in model_state.get(STACKS_KEY, {}).items()}


def take_shard(tensor: Tensor, experts: int, wanted: range, interleaved: bool) -> Tensor:
    """The part of `tensor` that belongs to the `wanted` ones of its `experts`. It may be a view.

    A stack [E, ...] and LoRA's A [E * r, in] have one expert after another in their first dimension. LoRA's B
    [out, r * E] is `interleaved`: its columns cycle through the experts. A flattened tensor works too.
    """
    if interleaved:
        return tensor.unflatten(-1, (-1, experts))[..., wanted.start : wanted.stop].flatten(-2)
    return tensor.unflatten(0, (experts, -1))[wanted.start : wanted.stop].flatten(0, 1)


def join_shards(shards: Sequence[Tensor], experts_each: int, interleaved: bool) -> Tensor:
    """The reverse of `take_shard`, in new memory."""
    if interleaved:
        return torch.cat([shard.unflatten(-1, (-1, experts_each)) for shard in shards], -1).flatten(-2)
    return torch.cat(list(shards))


class MismatchError(ValueError):
    """The files are readable, but do not belong together or to this job."""


class MasterMismatchError(MismatchError):
    """Master weights do not round to the saved ones. Either is of another step, or a script has changed the weights."""


class Record(NamedTuple):
    """What a file says of itself, so that files of different saves or ranks can be told apart."""

    save: str  # random, and the same in all files of one save
    step: int
    file: str = ""  # the name that it was saved under
    placement: list[Place | None] | None = None  # Not in expert files. The writer's in each layer that is trained.
    # In the model file. For each layer's prefix, the shapes of one expert's weights, be they saved or left out.
    experts: dict[str, dict[str, tuple[int, ...]]] | None = None
    # In the model file of a pipeline stage without experts. The file of each layer, with its weights' prefix.
    layer_files: dict[str, str] | None = None

    def put_on(self, state: dict[str, Any]) -> dict[str, Any]:
        marked = OrderedDict(state)
        vars(marked).update(getattr(state, "__dict__", {}), **{_ATTRIBUTE: self._asdict()})
        return marked


def record_of(state: object) -> Record | None:
    """The record of a loaded file. None for a file of stock DeepSpeed or of release 0.1.0."""
    values = getattr(state, _ATTRIBUTE, None)
    return values and Record(**{key: values[key] for key in Record._fields if key in values})


def check_belongs(path: Path, state: object, model_state: dict[str, Any]) -> None:
    """Raise unless this file was saved under its present name, and together with the model file.

    A script that builds a file's dict anew drops its record. Such a file has to be taken on trust.
    """
    own, model = record_of(state), record_of(model_state)
    if own is None:
        if model:
            warn_once(f"files in {path.parent} were edited or copied in, so they may not be of the model file's step.")
        return
    step = model.step if model else model_state.get("global_steps", own.step)
    if own.save != model.save if model else own.step != step:
        raise MismatchError(
            f"{path} is of another save (step {own.step}) than the model file (step {step}). A save over this tag was "
            "cut short, or files were copied in. Restore the tag's files, or use another tag."
        )
    _check_name(path, own.file)


def check_archive_name(path: Path) -> None:
    """Raise if a file has been renamed. That needs no record: torch names the folder in its archive after the file."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            name = archive.namelist()[0].partition("/")[0]
        if name.endswith("_states"):
            _check_name(path, f"{name}.pt")


def _check_name(path: Path, saved_as: str) -> None:
    if re.findall(r"_\d+", saved_as) != re.findall(r"_\d+", path.name):
        raise MismatchError(f"{path} was saved as {saved_as}. Give the checkpoint's files their names back.")
