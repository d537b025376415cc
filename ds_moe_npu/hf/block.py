"""`ParallelExperts`: a transformers experts module that holds only this rank's experts."""

import contextlib
import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import MethodType, SimpleNamespace
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from ds_moe_npu.checkpoint.format import DATA_FIRST, ExpertKey
from ds_moe_npu.config import MoEConfig
from ds_moe_npu.dispatch import Dispatcher
from ds_moe_npu.engine import ownership, save_guards, shards
from ds_moe_npu.engine.attach import attach, join_groups
from ds_moe_npu.engine.ownership import Guard
from ds_moe_npu.experts.stacked import is_from_transformers
from ds_moe_npu.hf.compute import LowRank, Share, explain, outline, run, weight_names
from ds_moe_npu.hf.request import Request, expected_group
from ds_moe_npu.utils.patching import replaced

LOADED = "_is_hf_initialized"  # transformers' mark on a weight that it is not to initialise


class ParallelExperts(MoE):
    """One layer's experts. Each stacked weight keeps its name and its Parameter, and shrinks from [E, ...] to [e, ...].

    The module is converted in place, to a class that derives from this one and from its own. So the engine sees an
    `MoE`, and the model its own experts, whose flags and activation still say what they compute.
    """

    shard: shards.Shard
    is_in_dummy_pass = False  # which only serves other ranks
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

    def stacks(self) -> dict[str, Tensor]:
        """This rank's weights, each [e, ...]."""
        return {name: getattr(self, name) for name in weight_names(self)}

    def outlines(self) -> dict[str, Tensor]:
        """The whole weights, each [E, ...], on the meta device."""
        local = {name: outline(stack) for name, stack in self.stacks().items()}
        return {name: stack.new_empty(self.num_experts, *stack.shape[1:]) for name, stack in local.items()}

    def unconverted(self) -> nn.Module:
        """A module of the original class, with the outlines as its weights, and any patch that is bound to this one."""
        module: Any = copy.copy(self)
        module.__class__, module._parameters = type(self).__bases__[1], self.outlines()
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
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, updates: Sequence[LowRank] = ()
    ) -> Tensor:
        """[T, H], global expert ids [T, K] and their weights [T, K], to [T, H]. `updates` are this rank's."""
        self.join()
        return run(self, self.dispatcher, self._share(updates), hidden_states, top_k_index, top_k_weights)

    def explain(self, updates: Sequence[LowRank] = ()) -> str:
        """Which back end, expert path and schedule run, and why no faster one does."""
        return explain(self.dispatcher, self._share(updates))

    def _share(self, updates: Sequence[LowRank]) -> Share:
        return Share(self, self.stacks(), self.shard.ep_rank * self.num_local_experts, updates)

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
        """An export of format 1 has a tensor for each expert. These are stacked first."""
        for name in weight_names(self):
            keys = [str(ExpertKey(prefix, number, name)) for number in range(self.num_experts)]
            if all(key in state for key in keys):
                state[prefix + name] = torch.stack([state.pop(key) for key in keys])
        super()._load_from_state_dict(state, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), self.__getstate__()

    def extra_repr(self) -> str:
        """The same on all ranks: lending compares the ranks' activations by their repr, which may contain this."""
        return f"{self.num_local_experts} of {self.num_experts} experts"


def blocks(model: nn.Module) -> dict[str, ParallelExperts]:
    return {path: module for path, module in model.named_modules() if isinstance(module, ParallelExperts)}


def expert_parallel_blocks(model: nn.Module) -> dict[str, ParallelExperts]:
    """Those that are not saved and gathered as dense weights are."""
    return {path: block for path, block in blocks(model).items() if not block.is_dense}


@functools.cache
def _deriving_from(original: type) -> Any:
    """A model's `_init_weights`, like much other code, finds the experts by their class."""
    return type(f"Parallel{original.__name__}", (ParallelExperts, original), {})


def _blank(original: type) -> ParallelExperts:
    """For pickle, which cannot find a derived class by its name."""
    block = object.__new__(_deriving_from(original))
    nn.Module.__init__(block)
    return block


def initialise_whole_stacks(model: Any) -> None:
    """Make the model's `_init_weights` give each expert the values that it would get unconverted.

    Other code fills the shards as they are, and the engine checks the result.
    """
    model._init_weights = functools.partial(_init_weights, model)
    for block in blocks(model).values():
        ownership.note_sharded(block)


def _init_weights(model: Any, module: nn.Module) -> None:
    with contextlib.ExitStack() as stack:
        for block in (module, *module.children()):  # Some models initialise the experts from the module around them.
            if isinstance(block, ParallelExperts) and block.ep_size > 1:
                for name in block.stacks():
                    stack.enter_context(_shown_whole(block, name))
        type(model)._init_weights(model, module)


@contextlib.contextmanager
def _shown_whole(block: ParallelExperts, name: str) -> Iterator[None]:
    """Inside, the block has a whole stack under this name. What is written to this rank's part of it is kept."""
    own, rows = block.get_parameter(name), slice(block.held.start, block.held.stop)
    # transformers does not initialise a loaded weight, and one that ZeRO-3 has partitioned has no values here.
    if getattr(own, LOADED, False) or not own.numel():
        yield
        return
    whole = nn.Parameter(own.new_zeros(block.num_experts, *own.shape[1:]), own.requires_grad)
    whole.data[rows] = own.data
    with replaced(block._parameters, name, whole):
        yield
    with torch.no_grad():
        own.copy_(whole[rows])


def refuse_ties(model: nn.Module) -> None:
    """Raise if the model has experts, or any of their Parameters, under two names."""
    names: defaultdict[int, list[str]] = defaultdict(list)
    for name, part in (*model.named_modules(remove_duplicate=False), *model.named_parameters(remove_duplicate=False)):
        names[id(part)].append(name)
    for experts in filter(is_from_transformers, model.modules()):
        for part in (experts, *experts.parameters()):
            if len(names[id(part)]) > 1:
                raise _refusal("{!r} and {!r} are the same".format(*names[id(part)]))


def refuse_declared_ties(model: nn.Module) -> None:
    """The same for a model on the meta device, whose weights transformers will tie once it has read them."""
    for part in reversed(list(model.modules())):  # so that the error names the model that declares the tie
        if tied := getattr(part, "all_tied_weights_keys", None):
            experts = {path for path, module in part.named_modules() if is_from_transformers(module)}
            for name in itertools.chain(*tied.items()):
                if name.rpartition(".")[0] in experts:
                    raise _refusal(f"{type(part).__name__} ties {name!r} to another weight")


def _refusal(tie: str) -> ValueError:
    return ValueError(
        f"{tie}, but experts that are shared or tied cannot be spread over the ranks. Give each layer its own, or keep "
        'them whole and run our kernels on them: experts_implementation="ds_moe_npu", or ZeRO-3 with ep_size 1.'
    )
