"""A converted model's sharded weights: the experts' stacks, and LoRA's factors for them.

A module that has such weights is registered here. Above `ep_size` 1, its state dict then has one more key, `shard`,
which says whose shards they are. It loads whole weights, or shards that come with this rank's mark.

In a checkpoint they have one file for each layer and expert-parallel rank.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from ds_moe_npu.checkpoint.format import (
    FORMAT,
    FORMAT_KEY,
    STACKS_KEY,
    ExpertKey,
    Stack,
    expert_file,
    join_shards,
    shard_file,
    stacks_of,
    take_shard,
)
from ds_moe_npu.dispatch import ExpertPlacement
from ds_moe_npu.kernels.indices import shape_of
from ds_moe_npu.utils.patching import replaced
from ds_moe_npu.utils.private import DEEPSPEED

MARK = "shard"
SCALES = "_scales"  # follows the name of a stack that `moe_npu.expert_bits` has packed
_REGISTERED = "_moe_npu_sharded"
State = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's part of one layer. The layer and its adapters hold the same object."""

    experts: int
    ep_size: int
    ep_rank: int

    @property
    def held(self) -> range:
        """The global ids of this rank's experts."""
        return ExpertPlacement(self.experts, self.ep_size).held_by(self.ep_rank)

    @property
    def group_name(self) -> str:
        return f"ep_size_{self.ep_size}"

    def mark(self) -> Tensor:
        return torch.tensor([self.ep_rank, self.ep_size], device="cpu")


class ShardedWeight(NamedTuple):
    parameter: Any
    shard: Shard
    interleaved: bool  # as for `take_shard`
    is_factor: bool  # of LoRA

    @property
    def shape(self) -> tuple[int, ...]:
        """That of this rank's shard."""
        return tuple(shape_of(self.parameter))

    @property
    def whole_shape(self) -> tuple[int, ...]:
        shape, axis = list(self.shape), -1 if self.interleaved else 0
        shape[axis] *= self.shard.ep_size
        return tuple(shape)

    def take(self, whole: Tensor) -> Tensor:
        """This rank's shard, in new memory, since a view would keep the whole tensor alive."""
        view = take_shard(whole, self.shard.experts, self.shard.held, self.interleaved)
        return view.clone(memory_format=torch.contiguous_format)

    def gather(self, own: Tensor) -> Tensor:
        """The whole tensor, from each rank's `own` shard. A collective of the expert-parallel group."""
        if self.shard.ep_size == 1:
            return own
        return join_shards(all_gather(own, self.shard.ep_size), len(self.shard.held), self.interleaved)


def all_gather(own: Tensor, ep_size: int) -> list[Tensor]:
    """Gather one tensor from each rank of the expert-parallel group of this size."""
    if ep_size == 1:
        return [own]
    if (group := DEEPSPEED.get("_get_expert_parallel_group_dict")().get(f"ep_size_{ep_size}")) is None:
        raise RuntimeError("These experts cannot be gathered before deepspeed.initialize has made their groups.")
    own = own.to(get_accelerator().current_device_name()).contiguous()
    parts = [torch.empty_like(own) for _ in range(ep_size)]
    dist.all_gather(parts, own, group)
    return parts


def moe_layers(model: nn.Module) -> dict[str, Any]:
    """The model's `MoE` modules by path, converted experts included, in the order in which the engine numbers them."""
    return {path: module for path, module in model.named_modules() if isinstance(module, MoE)}


def ep_rank_of(layer: Any) -> int:
    """This rank's number in the layer's expert-parallel group."""
    if is_converted(layer):
        return layer.shard.ep_rank
    return dist.get_rank(DEEPSPEED.get("_get_expert_parallel_group_dict")()[layer.expert_group_name])


def is_converted(module: nn.Module) -> bool:
    """Whether these are the converted experts of a transformers model."""
    return isinstance(module, MoE) and is_registered(module)


def register(module: nn.Module, shard: Shard, names: Sequence[str], *, interleaved: bool = False) -> None:
    """Declare that the module's Parameters with these names are sharded."""
    vars(module)[_REGISTERED] = shard, tuple(names), interleaved
    if shard.ep_size > 1:
        module.register_state_dict_post_hook(_add_mark)
        module.register_load_state_dict_pre_hook(_take_own)


def is_registered(module: nn.Module) -> bool:
    return _REGISTERED in vars(module)


def sharded_weights(model: nn.Module) -> dict[str, ShardedWeight]:
    """The model's sharded weights by name, in the model's order."""
    found = {}
    for path, module in model.named_modules():
        if is_registered(module):
            shard, names, interleaved = vars(module)[_REGISTERED]
            for name, parameter in module.named_parameters():
                if any(each in name for each in names):  # A parametrization renames its Parameter.
                    weight = ShardedWeight(parameter, shard, interleaved, not isinstance(module, MoE))
                    found[f"{path}.{name}".removeprefix(".")] = weight
    return found


def sharded_by_key(model: nn.Module) -> dict[str, ShardedWeight]:
    """The sharded weights by name, and also by their keys in the state dict, which a wrapper may have renamed."""
    by_name = sharded_weights(model)
    by_id = {id(weight.parameter): weight for weight in by_name.values()}
    state = model.state_dict(keep_vars=True) if by_name else {}
    return by_name | {key: by_id[id(value)] for key, value in state.items() if id(value) in by_id}


def stray_marks(keys: Iterable[str], sharded: Iterable[str]) -> list[str]:
    """The marks among `keys` that belong to no known weight. They give away shards under names that we do not know."""
    known = {key.rpartition(".")[0] for key in sharded}
    return [key for key in keys if key.endswith(f".{MARK}") and key.rpartition(".")[0] not in known]


def marks(model: nn.Module) -> dict[str, Tensor]:
    """The entries that the model's state dict has besides its weights."""
    found = ((path, vars(each)[_REGISTERED][0]) for path, each in model.named_modules() if is_registered(each))
    return {f"{path}.{MARK}".removeprefix("."): shard.mark() for path, shard in found if shard.ep_size > 1}


def first_names(named: Iterable[tuple[str, object]]) -> dict[str, str]:
    """Find ties: for each later name of an object that has several, its first name."""
    firsts: dict[int, str] = {}
    return {name: first for name, each in named if (first := firsts.setdefault(id(each), name)) != name}


def expert_weights(model: nn.Module, layer: Any) -> list[Any]:
    """The Parameters that only the holders of this layer's experts have. `model` contains any adapters on them."""
    if not is_converted(layer):
        return list(layer.deepspeed_moe.experts.parameters())
    return [weight.parameter for weight in sharded_weights(model).values() if weight.shard is layer.shard]


def cut_to_shards(module: nn.Module, *, even_if_whole: bool = False) -> None:
    """Shrink a newly registered module's whole weights to this rank's shards. They stay the same Parameters.

    Args:
        even_if_whole: take them away from ZeRO-3 at `ep_size` 1 too.
    """
    for weight in sharded_weights(module).values():
        parameter = weight.parameter
        if weight.shard.ep_size == 1 and not (even_if_whole and hasattr(parameter, "ds_id")):
            continue
        # ZeRO-3 refuses to gather a weight that the caller has gathered already.
        with deepspeed.zero.GatheredParameters([parameter], enabled=parameter.numel() < math.prod(weight.shape)):
            values = weight.take(parameter.detach())
        if hasattr(parameter, "ds_id"):  # It becomes an ordinary Parameter, which ZeRO-3 can partition anew.
            for name in [name for name in vars(parameter) if name.startswith("ds_") or name == "item"]:
                delattr(parameter, name)
        # Autograd remembers the shape of a leaf in a live graph, until its dtype changes.
        parameter.data = values.new_empty(0, dtype=torch.half if values.dtype == torch.float else torch.float)
        parameter.data, parameter.grad = values, None


def has_sharded_adapters(model: nn.Module) -> bool:
    return any(weight.is_factor and weight.shard.ep_size > 1 for weight in sharded_weights(model).values())


def _add_mark(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    if any(True for _ in module.parameters()):  # It has none while transformers loads the model.
        state[prefix + MARK] = vars(module)[_REGISTERED][0].mark()


def _take_own(module: nn.Module, state: dict[str, Any], prefix: str, *more: Any) -> None:
    """Before `load_state_dict` copies anything into the module: shard whole weights, and refuse others' shards."""
    mark, errors = state.pop(prefix + MARK, None), more[-1]
    for name, weight in sharded_weights(module).items():
        if (value := state.get(key := prefix + name)) is None:
            continue
        if value.shape == weight.whole_shape:
            state[key] = weight.take(value)
        elif mark is None or mark.tolist() != weight.shard.mark().tolist():
            del state[key]
            held = weight.shard.held
            found = (
                "without the mark of a rank" if mark is None else "from rank {} of ep_size {}".format(*mark.tolist())
            )
            errors.append(
                f"{key} has shape {list(value.shape)} and comes {found}. This is expert-parallel rank "
                f"{weight.shard.ep_rank}, with experts {held[0]} to {held[-1]}. Load the whole weight, of shape "
                f"{list(weight.whole_shape)}, or this rank's own state_dict() with its key {prefix + MARK!r}."
            )


def converted_layers(engine: Any) -> dict[int, Any]:
    """The converted layers, by their numbers among all MoE layers."""
    return {index: layer for index, layer in enumerate(moe_layers(engine.module).values()) if is_converted(layer)}


def describe_stacks(engine: Any, exclude_frozen: bool) -> State:
    """The entries of the model file that make it format 2. A model without stacks has none."""
    numbers, stacks = {layer.shard: index for index, layer in converted_layers(engine).items()}, {}
    for name, weight in sharded_weights(engine.module).items():
        shard, saved = weight.shard, weight.parameter.requires_grad or not exclude_frozen
        stack = Stack(numbers[shard], shard.experts, shard.ep_size, weight.whole_shape, weight.interleaved, saved)
        stacks[name] = stack._asdict()
    return {STACKS_KEY: stacks, FORMAT_KEY: FORMAT} if stacks else {}


def path_of(engine: Any, root: Path, tag: str, name: str) -> Path:
    """The path of this model-parallel rank's file, given the name that the file has on model-parallel rank 0."""
    own = Path(DEEPSPEED.get("_get_ckpt_name", engine)(str(root), tag)).name
    return root / tag / name.replace("mp_rank_00", own[own.index("mp_rank_") :].removesuffix("_model_states.pt"))


def save_files(engine: Any, root: Path, tag: str, stacks: dict[str, Stack]) -> None:
    """Write each shard from its first replica. A layer with nothing to save gets no file."""
    weights, writer = sharded_weights(engine.module), engine.checkpoint_engine
    is_writer = getattr(writer, "is_data_parallel_writer", lambda replica: replica == 0)
    for index, layer in converted_layers(engine).items():
        names = [name for name, stack in stacks.items() if stack.layer == index and stack.saved]
        if names and is_writer(dist.get_rank(engine.expert_data_parallel_group[layer.expert_group_name])):
            # Copies, because torch.save would write all of the flat buffer that ZeRO's Parameters are views of.
            state = {name: weights[name].parameter.detach().to("cpu", copy=True) for name in names}
            writer.save(state, str(path_of(engine, root, tag, shard_file(index, layer.shard.ep_rank))))


def files_needed(model_state: State, index: int, layer: Any) -> list[str]:
    """The files that hold this rank's experts of a converted layer, at whichever `ep_size` they were saved."""
    held = layer.shard.held
    if STACKS_KEY not in model_state:
        return [expert_file(index, number) for number in held]
    saved = (stack for stack in stacks_of(model_state).values() if stack.layer == index and stack.saved)
    if (stack := next(saved, None)) is None:
        return []
    rank_of = ExpertPlacement(stack.experts, stack.ep_size).rank_of
    return [shard_file(index, rank) for rank in range(rank_of(held[0]), rank_of(held[-1]) + 1)]


def read_files(engine: Any, model_state: State, open_file: Callable[[str], State]) -> State:
    """Read this rank's shards, and return them by name."""
    stacks, shards = stacks_of(model_state), {}
    for index, layer in converted_layers(engine).items():
        files, held = list(map(open_file, files_needed(model_state, index, layer))), layer.shard.held
        for name in files[0] if files else ():
            if key := ExpertKey.parse(name):  # format 1
                experts = [file[str(key._replace(number=number))] for number, file in zip(held, files, strict=True)]
                shards[key.layer + key.weight] = torch.stack(experts)
                continue
            stack = stacks[name]
            each = stack.experts // stack.ep_size
            joined = join_shards([file[name] for file in files], each, stack.interleaved)
            wanted = range(held.start % each, held.start % each + len(held))
            shards[name] = take_shard(joined, each * len(files), wanted, stack.interleaved)
    return shards


@contextlib.contextmanager
def without_expert_files(engine: Any) -> Iterator[None]:
    """Inside, the engine does not look for a file for each converted expert."""
    with contextlib.ExitStack() as stack:
        for layer in converted_layers(engine).values():
            stack.enter_context(replaced(layer, "num_local_experts", 0))
        yield
