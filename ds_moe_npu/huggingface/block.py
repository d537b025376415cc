"""`ParallelExperts`: what stands in a converted model where its stacked experts were."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from ds_moe_npu.config import MoEConfig
from ds_moe_npu.dispatch import ExpertParallel
from ds_moe_npu.engine import attach, join_groups, ownership
from ds_moe_npu.experts import NPUExperts
from ds_moe_npu.huggingface.compute import LowRank, Share, matrix_names, run, weight_names
from ds_moe_npu.huggingface.request import DATA_FIRST, Place
from ds_moe_npu.intercept import called_by


class Expert(nn.Module):
    """One expert's slice of each stacked weight, under the model's name for it and in the model's layout."""

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        # PEFT is shown the stacks instead, by the block.
        return iter(()) if called_by("peft") else super().named_parameters(*args, **kwargs)


class _Holder(nn.Module):
    """DeepSpeed's checkpoints find experts under `deepspeed_moe.experts.deepspeed_experts`."""

    def __init__(self, experts: NPUExperts) -> None:
        super().__init__()
        self.experts = experts

    def _set_ep_group(self, group: dist.ProcessGroup) -> None:
        """The block's core finds the group by its name."""


class ParallelExperts(MoE):
    """This rank's experts of one layer. The model calls it as it called the original, and the engine sees an `MoE`.

    It starts with no weights: `fill` gives it them.
    """

    from_transformers = True
    form: Any

    def __init__(self, original: nn.Module, settings: MoEConfig, place: Place) -> None:
        nn.Module.__init__(self)  # MoE would build a gate, but the model keeps its own.
        self.num_experts, self.ep_size = settings.num_experts, settings.ep_size
        self.num_local_experts = self.num_experts // self.ep_size
        self.expert_group_name = f"ep_size_{self.ep_size}"
        self.use_residual = self.enable_expert_tensor_parallelism = False
        self.place, self.core = place, ExpertParallel(settings, "MoE experts")
        self.deepspeed_moe = _Holder(NPUExperts(Expert(), self.num_local_experts, self.expert_group_name))
        # The original without its weights. It stays outside the tree of modules, so that nothing converts it again.
        form = self.__dict__["form"] = copy.copy(original)
        stacks = {name: getattr(original, name) for name in weight_names(original)}
        form._parameters = {
            name: nn.Parameter(torch.empty_like(stack, device="meta"), stack.requires_grad)
            for name, stack in stacks.items()
        }
        self.train(original.training)
        ownership.watch(self)

    @property
    def numbers(self) -> range:
        """The global numbers of this rank's experts."""
        first = self.place.index * self.num_local_experts
        return range(first, first + self.num_local_experts)

    @property
    def is_transposed(self) -> bool:
        """PEFT reads this to tell a weight's input from its output."""
        return self.form.is_transposed

    def fill(self, read: Callable[[str, int], Tensor]) -> None:
        """`read(name, number)` gives one expert's weight, in memory of its own."""
        experts = self.deepspeed_moe.experts
        for number, expert in zip(self.numbers, experts.deepspeed_experts, strict=True):
            for name, stack in self.form._parameters.items():
                expert.register_parameter(name, nn.Parameter(read(name, number), stack.requires_grad))
        experts.tag()

    def weights(self) -> dict[str, list[Tensor]]:
        experts = self.deepspeed_moe.experts.deepspeed_experts
        return {name: [getattr(expert, name) for expert in experts] for name in self.form._parameters}

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, updates: Sequence[LowRank] = ()
    ) -> Tensor:
        """[T, H], global expert ids [T, K] and their weights [T, K], to [T, H]. `updates` cover all E experts."""
        self.join()
        mine = slice(self.numbers.start, self.numbers.stop)
        updates = [update._replace(left=update.left[mine], right=update.right[mine]) for update in updates]
        share = Share(self.form, self.weights(), mine.start, updates)
        return run(self.core, share, self.training, hidden_states, top_k_index, top_k_weights)

    def join(self) -> None:
        """Make the process groups, if no engine has. The first call is a collective of all ranks."""
        if self.ep_size > 1 and self.core.group is None:
            deepspeed.init_distributed(verbose=False)
            self._take_group(join_groups(self, self.place.data_first))

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        self._take_group(attach(self, use_data_before_expert_parallel_))

    def _take_group(self, group: Any) -> None:
        if (ranks := tuple(dist.get_process_group_ranks(group))) != self.place.ranks:
            raise ValueError(
                f"{self.core.label}: the experts were shared out among ranks {list(self.place.ranks)}, but the "
                f"expert-parallel group is {list(ranks)}. Convert the model with the same whole ds_config as the "
                f"engine gets, {DATA_FIRST} included."
            )
        self.core.join(group)

    def stand_in(self, name: str) -> nn.Parameter:
        """Has the shape of the whole stack, and the dtype and device of the weights, but takes no memory."""
        one = next(self.deepspeed_moe.parameters()).new_zeros(())
        return nn.Parameter(one.expand(self.form._parameters[name].shape), requires_grad=False)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        # PEFT looks for `target_parameters` module by module. It is to find what it would in the original.
        if not recurse and called_by("peft"):
            from ds_moe_npu.huggingface import lora

            lora.expect_wrappers()
            return ((name, self.stand_in(name)) for name in matrix_names(self.form))
        return super().named_parameters(prefix, recurse, remove_duplicate)

    def train(self, mode: bool = True) -> "ParallelExperts":
        self.form.train(mode)
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"experts {self.numbers[0]} to {self.numbers[-1]} of {self.num_experts}"


def blocks(model: nn.Module) -> dict[str, ParallelExperts]:
    return {path: module for path, module in model.named_modules() if isinstance(module, ParallelExperts)}
