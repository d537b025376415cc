"""Refusing whatever would give two ranks the same experts.

- Another rank's state dict. Every rank's `state_dict()` has the same keys. So each expert tensor in it carries, as an
  attribute, the global number of the rank's first expert. `torch.save` keeps that. The engine's expert files hold
  clones, which do not have it.
- DistributedDataParallel and FSDP. They overwrite a module before its first forward pass, without asking it. So once a
  process has sharded experts, their constructors first check the parameters that they are to manage.
- One seed on all ranks, when a converted model's shards are filled. A few values of each expert are compared.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param
from torch import Tensor, nn

from ds_moe_npu.dispatch import ExpertPlacement
from ds_moe_npu.engine import save_guards, zero3
from ds_moe_npu.engine.shards import is_converted, sharded_weights
from ds_moe_npu.utils.collective_errors import gather_objects
from ds_moe_npu.utils.log import warn_once
from ds_moe_npu.utils.private import DEEPSPEED, TORCH, MissingNameError

_MARK = "ds_moe_npu_first_expert"
# Given a constructor's arguments: the parameters that it would make alike, and the ranks across which.
Managed = tuple[Iterable[nn.Parameter], Iterable[int]]
_SAMPLE_SIZE = 64
_AS_SHARDED = "_moe_npu_as_sharded"


def watch(layer: MoE) -> None:
    """Mark the layer's state dicts and check those that it loads, from now on."""
    save_guards.guard()
    experts = layer.deepspeed_moe.experts
    if "_first_held" not in vars(experts):
        # The first global numbers of the experts whose weights are here, and of those that should be. None: unknown.
        experts._first_held = experts._first_own = None
        experts.register_state_dict_post_hook(_mark)
        experts.register_load_state_dict_pre_hook(_read_marks)
        experts._guard = Guard() if layer.ep_size > 1 else None


def assign_experts(layer: MoE, ep_rank: int) -> None:
    """Note which experts are this rank's, now that the groups exist. Raise if it has been given another rank's."""
    watch(layer)
    experts = layer.deepspeed_moe.experts
    experts._placement = ExpertPlacement(layer.num_experts, layer.ep_size)
    experts._first_own = experts._placement.held_by(ep_rank).start
    _hold(experts, experts._first_held)


def _mark(experts: Any, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    save_guards.guard()  # for a library that has been imported since
    if experts._first_held is None:
        return
    for name in _own_keys(experts, prefix):
        if type(state.get(name)) is Tensor:
            setattr(state[name], _MARK, experts._first_held)


def _read_marks(experts: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if experts._guard is not None:  # so ep_size is above 1
        save_guards.refuse_more_experts(experts, prefix, state)
    marks = {getattr(state[name], _MARK, None) for name in _own_keys(experts, prefix) if name in state}
    if marks:
        _hold(experts, marks.pop() if len(marks) == 1 else None)


def _hold(experts: Any, held: int | None) -> None:
    """Note the first global number of the experts whose weights are here, unless they are another rank's."""
    own = experts._first_own
    if own is not None and held not in (None, own):
        rank_of, last = experts._placement.rank_of, experts._placement.per_rank - 1
        raise ValueError(
            f"Expert-parallel rank {rank_of(own)} should hold experts {own} to {own + last}, but was given those of "
            f"expert-parallel rank {rank_of(held)} (experts {held} to {held + last}). A rank's state_dict() has its "
            "own experts only. Use engine.save_checkpoint and engine.load_checkpoint, or one state dict per rank."
        )
    experts._first_held = held if own is None else own


def _own_keys(experts: nn.Module, prefix: str) -> list[str]:
    return [prefix + name for name, _ in experts.named_parameters()]


class Guard:
    """Patches DistributedDataParallel and FSDP when it is made or unpickled. Sharded experts hold one."""

    def __init__(self) -> None:
        _patch_constructors()

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, ()


@functools.cache
def _patch_constructors() -> None:
    from torch.distributed.fsdp import FullyShardedDataParallel

    _patch(nn.parallel.DistributedDataParallel, "DistributedDataParallel", _managed_by_ddp)  # `replicate` makes one
    _patch(FullyShardedDataParallel, "FSDP", _managed_by_fsdp1)
    try:
        _patch(TORCH.get("FSDPParamGroup"), "FSDP", _managed_by_fsdp2)
    except MissingNameError as error:
        warn_once(str(error))


def _patch(wrapper: Any, name: str, managed: Callable[..., Managed]) -> None:
    """Make the constructor of the class `wrapper` refuse sharded experts."""

    @wrapt.patch_function_wrapper(wrapper, "__init__")
    def checked(construct: Callable[..., None], _self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = inspect.signature(construct).bind(*args, **kwargs)
        # Both the check and the constructor read what is to be ignored.
        call.arguments.update(
            {key: list(value) for key, value in call.arguments.items() if isinstance(value, Iterator)}
        )
        if dist.is_initialized():  # else the constructor says what is missing
            _check_replicated(name, *managed(**call.arguments))
        construct(*call.args, **call.kwargs)


def _check_replicated(wrapper: str, parameters: Iterable[Any], ranks: Iterable[int]) -> None:
    for name in {getattr(weight, "group_name", None) or "ep_size_1" for weight in parameters if is_moe_param(weight)}:
        size = int(name.rpartition("_")[2])
        group = DEEPSPEED.get("_get_expert_data_parallel_group_dict")().get(name)
        replicas = range(dist.get_rank() % size, dist.get_world_size(), size) if group is None else _ranks(group)
        if size > 1 and not set(ranks) <= set(replicas):
            raise ValueError(
                f"moe_npu.ep_size is {size}, so the ranks hold different experts, and {wrapper} would overwrite or "
                "average them as if they were copies. Train with DeepSpeed: call ds_moe_npu.initialize, or give "
                "Trainer deepspeed=<your ds_config>. Or set ep_size to 1."
            )


def _ranks(group: Any, mesh: Any = None) -> list[int]:
    if mesh is not None:
        return mesh.mesh.flatten().tolist()
    if isinstance(group, tuple):  # FSDP shards within the first and replicates across the second
        return [rank for each in group for rank in _ranks(each)]
    return dist.get_process_group_ranks(group or dist.group.WORLD)


def _managed_by_ddp(module: nn.Module, init_sync: bool = True, **given: Any) -> Managed:
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    named = module.named_parameters()
    parameters = [weight for name, weight in named if name not in ignored and (init_sync or weight.requires_grad)]
    return parameters, _ranks(given.get("process_group"), given.get("device_mesh"))


def _managed_by_fsdp1(module: nn.Module, **given: Any) -> Managed:
    from torch.distributed.fsdp import FullyShardedDataParallel

    ignored = {*(given.get("ignored_modules") or ()), *(given.get("ignored_states") or ())}

    def walk(module: nn.Module) -> Iterator[nn.Parameter]:
        if module not in ignored and not isinstance(module, FullyShardedDataParallel):
            yield from (weight for weight in module.parameters(recurse=False) if weight not in ignored)
            for child in module.children():
                yield from walk(child)

    return walk(module), _ranks(given.get("process_group"), given.get("device_mesh"))


def _managed_by_fsdp2(params: list[nn.Parameter], mesh_info: Any, **_: Any) -> Managed:
    return params, _ranks(None, mesh_info.mesh)


def note_sharded(layer: Any) -> None:
    """Remember the values that the layer was sharded with. Those are right even if its experts repeat."""
    if _AS_SHARDED not in vars(layer):
        vars(layer)[_AS_SHARDED] = _samples(layer)


def check_seeds(layer: Any, group: dist.ProcessGroup) -> None:
    """Raise if a stack has been given the same values on all ranks. A collective of the expert-parallel group."""
    if not is_converted(layer) or layer.ep_size == 1:
        return
    by_rank = gather_objects((_samples(layer), vars(layer).get(_AS_SHARDED, {})), group)
    first, as_sharded = by_rank[0]
    for name, sample in first.items():
        # The engine may have rounded the weights to 16 bits since.
        is_unchanged = name in as_sharded and torch.allclose(sample, as_sharded[name], rtol=2**-7, atol=1e-7)
        is_constant = (sample == sample[0, 0]).all()
        if is_unchanged or is_constant or not all(sample.equal(theirs[name]) for theirs, _ in by_rank):
            continue
        problem = f"{layer.dispatcher.label}: all ranks have the same {name}, though each holds other experts."
        cure = "Give each rank its own seed when you fill a shard, or set the weights before you convert the model."
        if (sample != sample[0]).any():
            raise ValueError(f"{problem} {cure}")
        if len(sample) == 1:  # With one expert on each rank, the two cannot be told apart.
            warn_once(f"{problem} That is right only for an upcycled model. {cure}")


def _samples(layer: Any) -> dict[str, Tensor]:
    """For each stack that has values, [e, n] of them on the host."""
    samples = {}
    for name, weight in sharded_weights(layer).items():
        with zero3.gathered(weight.parameter):
            if not (rows := weight.parameter.detach().flatten(1)).is_meta:
                samples[name] = rows[:, :: max(1, rows.shape[1] // _SAMPLE_SIZE)].to("cpu", torch.float32, copy=True)
    return samples
