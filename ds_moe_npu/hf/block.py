"""`ParallelExperts`: a transformers experts module that holds only this rank's experts, and which those are."""

import copy
import functools
import os
from collections.abc import Sequence
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from ds_moe_npu.checkpoint.format import DATA_FIRST, ExpertKey
from ds_moe_npu.config import ConfigLike, MoEConfig, read_ds_config, require_divisor
from ds_moe_npu.dispatch import Dispatcher
from ds_moe_npu.engine import save_guards, shards
from ds_moe_npu.engine.attach import attach, join_groups
from ds_moe_npu.engine.ownership import Guard
from ds_moe_npu.hf.compute import LocalWeights, LoRADelta, explain, on_meta, run, stacked_weights, weight_names
from ds_moe_npu.hf.expert_bits import packed_matrix
from ds_moe_npu.hf.padding import Padding
from ds_moe_npu.utils.private import DEEPSPEED


class Request(NamedTuple):
    """What a ds_config asks of a conversion, which comes before the engine has made its process groups."""

    section: MoEConfig
    zero3: bool
    data_first: bool

    @property
    def experts_are_dense(self) -> bool:
        """Whether ZeRO-3 is to partition the stacks over all ranks and gather them whole, like any dense weight."""
        return self.zero3 and self.section.ep_size == 1

    @property
    def leaves_stacks_alone(self) -> bool:
        """Whether the stacks are neither sharded nor packed, so that they may be tied and have other Parameters."""
        return self.experts_are_dense and not self.section.expert_bits

    @classmethod
    def read(cls, config: ConfigLike) -> "Request":
        if isinstance(config, MoEConfig):
            return cls(config, False, False)
        whole = read_ds_config(config)
        if isinstance(autoep := whole.get("expert_parallel"), dict) and autoep.get("enabled"):
            raise ValueError("AutoEP (expert_parallel.enabled) would shard the experts too. Use moe_npu.ep_size alone.")
        zero = whole.get("zero_optimization")
        zero3 = isinstance(zero, dict) and zero.get("stage") in (3, "3")
        return cls(MoEConfig.load(whole), zero3, bool(whole.get(DATA_FIRST)))


def expected_group(size: int, data_first: bool) -> tuple[list[int], int]:
    """The ranks of the expert-parallel group that DeepSpeed has made or will make, and this one's index among them."""
    rank, world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if dist.is_initialized():
        rank, world = dist.get_rank(), dist.get_world_size()
    require_divisor("ep_size", size, world, f"the {world} ranks of this job")
    if (group := DEEPSPEED.get("_get_expert_parallel_group_dict")().get(f"ep_size_{size}")) is not None:
        ranks = dist.get_process_group_ranks(group)
    elif data_first:
        ranks = list(range(rank % (world // size), world, world // size))
    else:
        ranks = list(range(rank - rank % size, rank - rank % size + size))
    return ranks, ranks.index(rank)


class ParallelExperts(MoE):
    """One layer's experts. Each stacked weight keeps its name and its Parameter, and shrinks from [E, ...] to [e, ...].

    The module is converted in place, to a class that derives from this one and from its own. So the engine sees an
    `MoE`, and the model its own experts, whose flags and activation still say what they compute.
    """

    shard: shards.Shard
    is_in_dummy_pass = False  # a forward pass that this rank runs only to serve the others
    padding: Padding | None = None
    use_residual = enable_expert_tensor_parallelism = False
    # `MoE` hands its group to this attribute. We take the group from `attach` instead.
    deepspeed_moe: Any = SimpleNamespace(_set_ep_group=lambda _group: None)

    @staticmethod
    def adopt(module: Any, settings: MoEConfig, request: Request) -> "ParallelExperts":
        """Convert the module. Its weights are still whole, until `shards.cut_to_shards` or the loader has run."""
        group_ranks, ep_rank = expected_group(settings.ep_size, request.data_first)
        module.__class__ = _deriving_from(module.__class__)
        vars(module).pop("forward", None)  # a patch that computes the same as our kernels
        shard = module.shard = shards.Shard(settings.num_experts, settings.ep_size, ep_rank)
        module.num_experts, module.num_local_experts, module.ep_size = shard.experts, len(shard.held), shard.ep_size
        module.expert_group_name, module.group_ranks = shard.group_name, group_ranks
        module.data_first, module.is_dense = request.data_first, request.experts_are_dense
        module.dispatcher = Dispatcher(settings, "MoE experts")
        module._guard = Guard() if shard.ep_size > 1 else None
        shards.register(module, shard, weight_names(module))
        save_guards.guard()
        return module

    @property
    def held(self) -> range:
        """The global ids of this rank's experts."""
        return self.shard.held

    @property
    def bits(self) -> int | None:
        """In how many bits the matrices are packed, if they are."""
        packed = packed_matrix(self, "down_proj")
        return None if packed is None else packed.bits

    def stacks(self) -> dict[str, Tensor]:
        """This rank's weights, each [e, ...]. A packed one has a placeholder."""
        return stacked_weights(self)

    def meta_stacks(self) -> dict[str, Tensor]:
        """The whole weights, each [E, ...], on the meta device."""
        local = {name: on_meta(stack) for name, stack in self.stacks().items()}
        return {name: stack.new_empty(self.num_experts, *stack.shape[1:]) for name, stack in local.items()}

    def unconverted(self) -> nn.Module:
        """A module of the original class, with whole weights on the meta device, and this one's patched `forward`."""
        module: Any = copy.copy(self)
        module.__class__, module._parameters = type(self).__bases__[1], self.meta_stacks()
        module.__dict__.pop("forward", None)
        if self.is_patched():
            module.forward = MethodType(vars(self)["forward"].__func__, module)
        return module

    def is_patched(self) -> bool:
        """Whether a tool has bound a `forward` to this module, which would take its shards for whole stacks."""
        forward = vars(self).get("forward")
        return isinstance(forward, MethodType) and forward.__func__ is not type(self).forward

    @torch.compiler.disable  # one region, as an `NPUMoE` is
    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, deltas: Sequence[LoRADelta] = ()
    ) -> Tensor:
        """[T, H], global expert ids [T, K] and their weights [T, K], to [T, H]. `deltas` are this rank's."""
        self.join()
        if self.padding is not None:
            top_k_index = self.padding.drop(top_k_index)
        return run(self.dispatcher, self._local_weights(deltas), hidden_states, top_k_index, top_k_weights)

    def explain(self, deltas: Sequence[LoRADelta] = ()) -> str:
        """Which back end, expert path and schedule run, and why no faster one does."""
        return explain(self.dispatcher, self._local_weights(deltas))

    def _local_weights(self, deltas: Sequence[LoRADelta]) -> LocalWeights:
        return LocalWeights(self, self.stacks(), self.shard.ep_rank * self.num_local_experts, deltas)

    def join(self) -> None:
        """Make the process groups, if no engine has. The first call is a collective of all ranks."""
        if self.ep_size > 1 and self.dispatcher.group is None:
            deepspeed.init_distributed(verbose=False)
            self._take_group(join_groups(self, self.data_first))

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        if (group := attach(self, use_data_before_expert_parallel_)) is not None:
            self._take_group(group)

    def _take_group(self, group: Any) -> None:
        if (ranks := dist.get_process_group_ranks(group)) != self.group_ranks:
            raise ValueError(
                f"{self.dispatcher.label}: the experts were sharded among ranks {self.group_ranks}, but the "
                f"expert-parallel group is {ranks}. Convert the model with the same whole ds_config as the "
                f"engine gets, {DATA_FIRST} included."
            )
        self.dispatcher.join(group)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Stack the experts of an export of format 1, and refuse to take codes for weights, or weights for codes."""
        for name in weight_names(self):
            keys = [str(ExpertKey(prefix, number, name)) for number in range(self.num_experts)]
            if all(key in state for key in keys):
                state[prefix + name] = torch.stack([state.pop(key) for key in keys])
            saved = state.get(prefix + name)
            if saved is not None and saved.is_floating_point() != getattr(self, name).is_floating_point():
                raise ValueError(f"{prefix}{name} was saved with another moe_npu.expert_bits than this model's.")
        super()._load_from_state_dict(state, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), self.__getstate__()

    def extra_repr(self) -> str:
        """Names no rank, since lending compares the ranks' activations by their repr, which may contain this."""
        return f"{self.num_local_experts} of {self.num_experts} experts"


def blocks(model: nn.Module) -> dict[str, ParallelExperts]:
    """The model's converted experts, by path."""
    return {path: module for path, module in shards.moe_layers(model).items() if isinstance(module, ParallelExperts)}


def streamed_blocks(model: nn.Module) -> dict[str, ParallelExperts]:
    """The converted experts that are saved expert by expert, by path. The others are dense weights of ZeRO-3's."""
    return {path: block for path, block in blocks(model).items() if block.bits or not block.is_dense}


@functools.cache
def _deriving_from(original: type) -> Any:
    """The converted class. It derives from `original`, since `_init_weights` and other code find experts by class."""
    return type(f"Parallel{original.__name__}", (ParallelExperts, original), {})


def _blank(original: type) -> ParallelExperts:
    """An empty instance for pickle, which cannot find the converted class by its name."""
    block = object.__new__(_deriving_from(original))
    nn.Module.__init__(block)
    return block
