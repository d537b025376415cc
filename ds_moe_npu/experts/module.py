"""A rank's experts, as the dispatcher takes them.

They are either modules in an `NPUExperts`, which has the parameters of DeepSpeed's `Experts` under the same names, or
stacks of weights, as in `ops` and in transformers.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from deepspeed.moe.experts import Experts
from torch import Tensor, nn
from torch.nn import functional

from ds_moe_npu.config import MAX_EXPERTS
from ds_moe_npu.dispatch import Batch, LocalExperts
from ds_moe_npu.dispatch.dispatcher import USUAL_ACTIVATIONS
from ds_moe_npu.experts.recognise import Recognition, has_global_hooks, has_hooks
from ds_moe_npu.kernels import backend_for
from ds_moe_npu.kernels.autograd import GroupedExperts, hold_gradients, unfused_mlp
from ds_moe_npu.kernels.mlp import MLP
from ds_moe_npu.utils.log import Fallback
from ds_moe_npu.utils.patching import is_original
from ds_moe_npu.utils.validation import check_eager, compute_dtype, read_counts

_UNHOOK = "Remove the hook, or turn off the profiler that sets it, to get the grouped matmul and the overlap back"


class SwiGLU(nn.Module):
    """The default expert. Gate and up projection are one matrix, gate first, so that they are one matmul."""

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(hidden_size, 2 * intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(hidden_states).chunk(2, dim=-1)
        return self.down_proj(functional.silu(gate) * up)

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """Draw the weights as `nn.Linear` does, but from a seed of their own."""
        generator = torch.Generator("cpu").manual_seed(seed)
        for weight in self.parameters():
            if not weight.is_meta:
                bound = weight.shape[1] ** -0.5
                weight.copy_(torch.empty(weight.shape, device="cpu").uniform_(-bound, bound, generator=generator))


class NPUExperts(Experts):
    """Copies of `expert`, computed by one grouped matmul per projection if they are a usual MLP.

    Args:
        expert: the module to copy.
        num_local_experts: how many copies this rank holds.
        expert_group_name: DeepSpeed's name of the expert-parallel group, "ep_size_<N>".
    """

    def __init__(self, expert: nn.Module, num_local_experts: int = 1, expert_group_name: str | None = None) -> None:
        if not 1 <= num_local_experts <= MAX_EXPERTS:
            raise ValueError(f"num_local_experts is {num_local_experts}, but it should be from 1 to {MAX_EXPERTS}.")
        super().__init__(expert, num_local_experts, expert_group_name)
        self.adopt(expert_group_name)

    def adopt(self, expert_group_name: str | None) -> None:
        """Set up what `NPUExperts` adds to a stock `Experts`. Conversion calls this without the constructor."""
        self._group_name = expert_group_name
        self.backend_name: str | None = None
        self._recognised: dict[bool, Recognition] = {}
        self.register_load_state_dict_post_hook(_tag_after_loading)
        self.tag()

    def forward(self, inputs: Tensor, tokens_per_expert: Tensor | Sequence[int] | None = None) -> Tensor:
        """Run each expert on its rows.

        Args:
            inputs: [N, H] sorted by expert if `tokens_per_expert` is given; else DeepSpeed's padded [W, e, C, H].
            tokens_per_expert: e counts that add up to N.
        """
        check_eager(inputs, parameters=self.parameters())
        count, grouped = self.num_local_experts, self._grouped()
        if isinstance(grouped, str):
            _one_by_one(grouped).log()
        if tokens_per_expert is None:
            if inputs.dim() != 4 or inputs.shape[1] != count:
                raise ValueError(f"Without tokens_per_expert, inputs is [W, {count}, C, H], not {list(inputs.shape)}.")
            if isinstance(grouped, str) or not is_original(Experts, "forward", Experts.__module__):
                return super().forward(inputs)
            by_expert = inputs.transpose(0, 1)
            rows = self._run(grouped, by_expert.flatten(0, 2), [inputs.shape[0] * inputs.shape[2]] * count)
            return rows.view(by_expert.shape).transpose(0, 1).contiguous()

        sizes = read_counts("tokens_per_expert", tokens_per_expert, count)
        if inputs.dim() != 2 or sum(sizes) != inputs.shape[0]:
            raise ValueError(f"tokens_per_expert asks for inputs [{sum(sizes)}, H], not {list(inputs.shape)}.")
        if isinstance(grouped, str):
            return call_each_expert(self.deepspeed_experts, inputs, sizes)
        return self._run(grouped, inputs, sizes)

    def _run(self, grouped: GroupedExperts, inputs: Tensor, sizes: list[int]) -> Tensor:
        inputs = inputs.to(compute_dtype(inputs, grouped.leaves[0]))
        inputs = hold_gradients(inputs, grouped.leaves, zeros=bool(grouped.leaf_map().unused))
        return unfused_mlp(backend_for(inputs, self.backend_name), grouped.mlp, inputs, sizes)

    def _grouped(self, busy: Collection[int] | None = None) -> GroupedExperts | str:
        """Return the experts as one grouped MLP, or the reason why they cannot be grouped now."""
        if has_global_hooks():
            return "a hook is registered for all modules"
        known, experts = self._recognised.get(self.training), list(self.deepspeed_experts)
        if known is None or not known.holds(experts, busy):
            if any(weight.numel() < getattr(weight, "ds_numel", 0) for weight in self.parameters()):
                return "ZeRO-3 has not gathered them; they are examined in the next forward pass"
            probes = 1 if known is None else known.probes + 1
            known = self._recognised[self.training] = Recognition(experts, probes)
        if isinstance(grouped := known.result, str):
            return grouped
        step = len(grouped.leaves) // self.num_local_experts
        used = (
            grouped.leaves
            if busy is None
            else [t for i in (0, *busy) for t in grouped.leaves[i * step : (i + 1) * step]]
        )
        if len(set(map(attrgetter("dtype"), used))) > 1:
            return "the experts' weights have several dtypes"
        return grouped.oriented()

    def local(self, busy: Collection[int] | None = None) -> LocalExperts:
        """These experts as the dispatcher takes them. `busy` names all that will have rows, if that is known."""
        # The dispatcher skips this module's `forward` unless someone is watching it.
        if has_hooks(self) or "forward" in vars(self):
            slow = Fallback("the experts run as one plain module call", "the experts module has a hook", _UNHOOK)
        elif isinstance(grouped := self._grouped(busy), str):
            slow = _one_by_one(grouped)
        else:
            return LocalExperts(self.num_local_experts, grouped.leaves, grouped, None, None, grouped.mlp)
        return LocalExperts(self.num_local_experts, list(self.parameters()), None, lambda _, *rows: self(*rows), slow)

    def tag(self) -> None:
        tag(self, self._group_name)

    def _apply(self, *args: Any, **kwargs: Any) -> "NPUExperts":
        super()._apply(*args, **kwargs)
        self._recognised.clear()
        self.tag()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_recognised": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.tag()


def call_each_expert(experts: nn.ModuleList, rows: Tensor, sizes: Sequence[int]) -> Tensor:
    """Call each expert with its rows as [1, 1, n, H]. An idle expert is not called: not every module takes no rows."""
    rows = hold_gradients(rows, experts.parameters(), zeros=True)
    outputs = []
    for index, (expert, part) in enumerate(zip(experts, rows.split(list(sizes)), strict=True)):
        if part.shape[0] == 0:
            continue
        # A copy, because an expert may work in place.
        output = expert(part[None, None].clone())
        output = output[0] if isinstance(output, tuple) else output
        if output.numel() != part.numel():
            raise ValueError(f"Expert {index} turned rows {list(part.shape)} into {list(output.shape)}, another size.")
        outputs.append(output.reshape(part.shape))
    return torch.cat(outputs) if outputs else rows


def tag(experts: nn.Module, group_name: str | None) -> None:
    tag_weights(experts.parameters(), group_name)


def tag_weights(weights: Iterable[Any], group_name: str | None) -> None:
    """Set DeepSpeed's marks for experts' weights. Copies lose them, and the engine would then broadcast rank 0's."""
    for weight in weights:
        weight.allreduce, weight.group_name = False, group_name


def _tag_after_loading(experts: NPUExperts, _incompatible_keys: Any) -> None:
    experts._recognised.clear()  # it may hold Parameters that have just been replaced
    experts.tag()


def _one_by_one(cause: str) -> Fallback:
    cure = (
        "The grouped matmul takes two or three linear layers around an element-wise activation; see docs/migrating.md"
    )
    return Fallback("the experts run one by one, without overlap", cause, _UNHOOK if "hook" in cause else cure)


def stacked_experts(
    mlp: MLP,
    cause: str = "",
    cure: str = USUAL_ACTIVATIONS,
    others: Sequence[Tensor] = (),
    after: Callable[[Tensor, Sequence[int]], Tensor] = lambda rows, _: rows,
) -> LocalExperts:
    """The experts as one autograd node or, if there is a `cause`, as a node for each step.

    Args:
        others: the parameters of the activation and of `after`.
        after: what follows the MLP on the slow path, given the rows and how many each expert has.
    """
    grouped = GroupedExperts.of_stacks(mlp)
    count = grouped.leaves[0].shape[0]
    if not cause:
        return LocalExperts(count, grouped.leaves, grouped, None, None, mlp)

    def loop(batch: Batch, rows: Tensor, tokens_per_expert: Sequence[int]) -> Tensor:
        rows = hold_gradients(rows, others, zeros=True) if others else rows  # some of them may take no part
        return after(unfused_mlp(batch.backend, mlp, rows.to(batch.dtype), tokens_per_expert), tokens_per_expert)

    slow = Fallback("the experts run as separate grouped matmuls, without overlap", cause, cure)
    return LocalExperts(count, [*grouped.leaves, *others], None, loop, slow, mlp)


def is_from_transformers(module: nn.Module) -> bool:
    """Whether these are experts with transformers' experts interface, converted or not."""
    return {"is_transposed", "has_gate", "has_bias"} <= vars(module).keys()


def outermost_path(path: str) -> str:
    """The path of the outermost wrapper that PEFT has put around the experts at `path`, or else `path`."""
    return f"{path}.".partition(".base_layer.")[0].removesuffix(".")
