"""`ParallelExperts`: what stands in a converted model where its stacked experts were."""

import copy
import functools
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from ds_moe_npu.checkpoint.names import DATA_FIRST
from ds_moe_npu.config import MoEConfig
from ds_moe_npu.dispatch import Dispatcher, ExpertPlacement
from ds_moe_npu.engine import attach, join_groups, ownership
from ds_moe_npu.experts import NPUExperts
from ds_moe_npu.huggingface.compute import LowRank, Share, explain, outline, run, weight_names
from ds_moe_npu.huggingface.request import expected_group
from ds_moe_npu.huggingface.stand_in import LOADED, StandIn, shared_out


class Expert(nn.Module):
    """One expert's slice of each stacked weight, under the model's name for it and in the model's layout."""


class _Holder(nn.Module):
    """DeepSpeed's checkpoints find experts under `deepspeed_moe.experts.deepspeed_experts`."""

    def __init__(self, experts: NPUExperts) -> None:
        super().__init__()
        self.experts = experts

    def _set_ep_group(self, group: dist.ProcessGroup) -> None:
        """The block's dispatcher finds the group by its name."""


class ParallelExperts(MoE):
    """This rank's experts of one layer. The engine sees an `MoE`, and the model an instance of the original's class.

    It starts with no weights: `fill` gives it them.
    """

    from_transformers = True
    form: Any

    def __init__(self, original: nn.Module, settings: MoEConfig, data_first: bool) -> None:
        nn.Module.__init__(self)  # MoE would build a gate, but the model keeps its own.
        self.__class__ = _deriving_from(type(original))  # type: ignore[arg-type]
        self.num_experts, self.ep_size = settings.num_experts, settings.ep_size
        self.placement, self.data_first = ExpertPlacement(self.num_experts, self.ep_size), data_first
        self.group_ranks, self.ep_rank = expected_group(self.ep_size, data_first)
        self.num_local_experts = self.placement.per_rank
        self.expert_group_name = f"ep_size_{self.ep_size}"
        self.use_residual = self.enable_expert_tensor_parallelism = False
        self.dispatcher = Dispatcher(settings, "MoE experts")
        self.deepspeed_moe = _Holder(NPUExperts(Expert(), self.num_local_experts, self.expert_group_name))
        # In a model class of the user's, transformers does not initialise a module that has no tensor of its own.
        self.register_buffer("empty", torch.empty(0, device=next(original.parameters()).device), persistent=False)
        # The original without its weights. It stays outside the tree of modules, so that nothing converts it again.
        form = self.__dict__["form"] = copy.copy(original)
        vars(form).pop("forward", None)  # A patch is bound to the original, and would keep its weights alive.
        stacks = ((name, original.get_parameter(name)) for name in weight_names(original))
        form._parameters = {name: nn.Parameter(outline(stack), stack.requires_grad) for name, stack in stacks}
        self.train(original.training)
        ownership.watch(self)

    @property
    def held(self) -> range:
        """The global ids of this rank's experts."""
        return self.placement.held_by(self.ep_rank)

    def fill(self, read: Callable[[str, int], Tensor], loaded: Callable[[str], bool]) -> None:
        """`read(name, number)` gives one expert's weight, in memory of its own. What is `loaded` gets its mark."""
        experts = self.deepspeed_moe.experts
        for number, expert in zip(self.held, experts.deepspeed_experts, strict=True):
            for name, stack in self.form._parameters.items():
                expert.register_parameter(name, nn.Parameter(read(name, number), stack.requires_grad))
                setattr(getattr(expert, name), LOADED, loaded(name))
        experts.tag()

    def weights(self) -> dict[str, list[Tensor]]:
        experts = self.deepspeed_moe.experts.deepspeed_experts
        registered = list(map(attrgetter("_parameters"), experts))
        try:
            return {name: list(map(itemgetter(name), registered)) for name in self.form._parameters}
        except KeyError:  # a parametrisation, which only the slow way through the module finds
            return {name: [getattr(expert, name) for expert in experts] for name in self.form._parameters}

    def local_weights(self, name: str) -> dict[int, Tensor]:
        """This rank's Parameters of the stack called `name`, such as "gate_up_proj", by the experts' global ids."""
        if name not in self.form._parameters:
            raise ValueError(f"These experts have no weight {name!r}. They have {', '.join(self.form._parameters)}.")
        experts = zip(self.held, self.deepspeed_moe.experts.deepspeed_experts, strict=True)
        return {number: getattr(expert, name) for number, expert in experts if hasattr(expert, name)}

    @torch.compiler.disable  # one region, as an `NPUMoE` is
    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, updates: Sequence[LowRank] = ()
    ) -> Tensor:
        """[T, H], global expert ids [T, K] and their weights [T, K], to [T, H]. `updates` cover all E experts."""
        self.join()
        return run(self, self.dispatcher, self._share(updates), hidden_states, top_k_index, top_k_weights)

    def explain(self, updates: Sequence[LowRank] = ()) -> str:
        """Which back end, expert path and schedule run, and why no faster one does."""
        return explain(self.dispatcher, self._share(updates))

    def _share(self, updates: Sequence[LowRank]) -> Share:
        mine = slice(self.held.start, self.held.stop)
        updates = [update._replace(left=update.left[mine], right=update.right[mine]) for update in updates]
        return Share(self.form, self.weights(), mine.start, updates)

    def join(self) -> None:
        """Make the process groups, if no engine has. The first call is a collective of all ranks."""
        if self.ep_size > 1 and self.dispatcher.group is None:
            deepspeed.init_distributed(verbose=False)
            self._take_group(join_groups(self, self.data_first))

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        self._take_group(attach(self, use_data_before_expert_parallel_))

    def _take_group(self, group: Any) -> None:
        if (ranks := dist.get_process_group_ranks(group)) != self.group_ranks:
            raise ValueError(
                f"{self.dispatcher.label}: the experts were shared out among ranks {self.group_ranks}, but the "
                f"expert-parallel group is {ranks}. Convert the model with the same whole ds_config as the "
                f"engine gets, {DATA_FIRST} included."
            )
        self.dispatcher.join(group)

    def __getattr__(self, name: str) -> Any:
        """The original's attributes are still here, with a `StandIn` for each stacked weight."""
        if name in self._parameters or name in self._buffers or name in self._modules or "form" not in vars(self):
            return super().__getattr__(name)
        if name in self.form._parameters:
            return StandIn.of(name, self.form._parameters[name], self.local_weights(name))
        return getattr(self.form, name)

    def __setattr__(self, name: str, value: Any) -> None:
        form = vars(self).get("form")
        if form is None or name in vars(self):
            super().__setattr__(name, value)
        elif name in form._parameters:
            raise RuntimeError(f"{name} cannot be replaced, or tied to another weight: {shared_out(name)}")
        elif hasattr(form, name) and not hasattr(ParallelExperts, name):  # such as act_fn
            setattr(form, name, value)
        else:
            super().__setattr__(name, value)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: Any, extra: Any, errors: Any
    ) -> None:
        """An unconverted model's state dict has whole stacks. This rank's slices of them get our keys."""
        for name, stack in self.form._parameters.items():
            if (whole := state.pop(prefix + name, None)) is None:
                continue
            if whole.shape != stack.shape:
                errors.append(f"{prefix}{name} has shape {list(whole.shape)}, but it should be {list(stack.shape)}.")
                continue
            for local_id, number in enumerate(self.held):
                # A view that became the Parameter would keep the whole stack alive.
                weight = whole[number].clone() if metadata.get("assign_to_params_buffers") else whole[number]
                state[f"{prefix}deepspeed_moe.experts.deepspeed_experts.{local_id}.{name}"] = weight
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, extra, errors)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self.form),), self.__getstate__()

    def train(self, mode: bool = True) -> "ParallelExperts":
        self.form.train(mode)
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"experts {self.held[0]} to {self.held[-1]} of {self.num_experts}"


def blocks(model: nn.Module) -> dict[str, ParallelExperts]:
    return {path: module for path, module in model.named_modules() if isinstance(module, ParallelExperts)}


@functools.cache
def _deriving_from(original: type) -> Any:
    """A model's `_init_weights`, like much other code, finds the experts by their class."""
    return type(f"Parallel{original.__name__}", (ParallelExperts, original), {})


def _blank(original: type) -> ParallelExperts:
    """For pickle, which cannot find a derived class by its name."""
    block = object.__new__(_deriving_from(original))
    nn.Module.__init__(block)
    return block
