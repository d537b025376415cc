"""`Gate`: the routing rules of DeepSpeed 0.20.3, without its padding.

Random numbers are drawn in the same order and shapes as there, so that a seeded run goes the same way.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from deepspeed.moe.sharded_moe import TopKGate
from torch import Tensor
from torch.distributions import Gumbel, Uniform
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from ds_moe_npu.kernels.indices import constant_cache, count_ids
from ds_moe_npu.layer.routes import Capacity, Routing, as_dense, as_sparse, balancing_loss, by_position, masked

ChoiceHook = Callable[[Tensor], Tensor | None]
_JITTER = 1e-2  # DeepSpeed's default: each value is scaled by a factor within 1% of 1


class _Bf16Logits(torch.autograd.Function):
    """fp32 logits from bf16 inputs. Backward runs in bf16, as its results are, and so saves no fp32 input."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, weight)
        return functional.linear(tokens.float(), weight.float())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (tokens, weight), (wants_tokens, wants_weight) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.to(tokens.dtype)
        return grad @ weight if wants_tokens else None, grad.t() @ tokens if wants_weight else None


def _fp32_logits(tokens: Tensor, weight: Tensor) -> Tensor:
    """Compute the logits [T, E] of tokens [T, H] in fp32. Call it with autocast off."""
    if tokens.dtype == weight.dtype == torch.bfloat16 and torch.is_grad_enabled():
        return _Bf16Logits.apply(tokens, weight)
    return functional.linear(tokens.float(), weight.float())


class Gate(TopKGate):
    """DeepSpeed's `TopKGate`, with a `route` that returns a `Routing`. For another rule, override `_route`."""

    _choice_hooks: Mapping[int, ChoiceHook] = MappingProxyType({})
    sequence_length: int | None = None  # of the layer's latest batch, since DeepSpeed's arguments have no room for it
    is_called_for_hooks = False  # set while our layer calls it for the sake of its hooks

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take and return what DeepSpeed's gate does. Our layer calls `route` instead, unless there are hooks."""
        if self.has_deepspeeds_rules() and not self.is_called_for_hooks:
            return super().forward(*args, **kwargs)
        return self._padded(*args, **kwargs)

    def _padded(
        self, input: Tensor, used_token: Tensor | None = None, sparse_routes: bool = False, use_tutel: bool = False
    ) -> tuple[Any, ...]:
        """Route, and return DeepSpeed's padded form. The capacity is this rank's own, as only it may have a hook."""
        mask = None if used_token is None else used_token.reshape(-1) != 0
        length = self.sequence_length
        routing = self.route(input, mask, length if length and len(input) % length == 0 else None)
        capacity = routing.counts.max()
        if self.drop_tokens:
            capacity = torch.tensor(self._capacity().rows(len(input), len(routing.counts)))
        return (as_sparse if sparse_routes else as_dense)(routing, capacity)

    def has_deepspeeds_rules(self) -> bool:
        return type(self)._route is Gate._route

    def _set_ep_group(self, ep_group: torch.distributed.ProcessGroup) -> None:
        self.ep_group = ep_group

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "ep_group": None}

    def route(self, tokens: Tensor, mask: Tensor | None = None, sequence_length: int | None = None) -> Routing:
        """Route those of `tokens` [T, H] that `mask` [T] bool marks. By default they are one sequence."""
        with torch.autocast(tokens.device.type, enabled=False):
            if self.training and self.noisy_gate_policy == "Jitter":
                tokens = tokens.float() * _jitter(tokens.device).rsample(tokens.shape)
            return self._route(_fp32_logits(tokens, self.wg.weight), mask, sequence_length or len(tokens))

    def register_choice_hook(self, hook: ChoiceHook, prepend: bool = False) -> RemovableHandle:
        """`hook` sees each token's experts [T, K] before anything follows from them, and may return others."""
        hooks = self.__dict__.setdefault("_choice_hooks", OrderedDict())
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        hooks.move_to_end(handle.id, last=not prepend)
        return handle

    def _apply_choice_hooks(self, chosen: Tensor) -> Tensor:
        for hook in (*self._choice_hooks.values(),):
            chosen = chosen if (others := hook(chosen)) is None else others
        return chosen

    def _capacity(self) -> Capacity:
        factor = self.capacity_factor if self.training else self.eval_capacity_factor
        return Capacity(factor * self.k, self.min_capacity)

    def _route(self, logits: Tensor, mask: Tensor | None, sequence_length: int) -> Routing:
        """From `logits` [T, E] to each token's experts and weights, and the balancing loss."""
        experts = logits.shape[1]
        probabilities = logits.softmax(dim=1)
        chosen = self._apply_choice_hooks(self._choose(logits.detach(), probabilities.detach()))
        priority = self._priorities(chosen, probabilities.detach())
        ids = masked(chosen, mask)
        counts = count_ids(ids, experts)
        if self.k == 2:  # DeepSpeed's top-2 loss counts only the first choices
            l_aux = balancing_loss(probabilities, count_ids(ids[:, 0], experts), mask)
        else:
            l_aux = balancing_loss(probabilities, counts, mask, self.k)

        if self.drop_tokens:
            priority = by_position(ids) if priority is None else priority
            ids = self._capacity().apply(ids, priority, experts, mask)
        weights = probabilities.gather(1, chosen)
        if self.drop_tokens or mask is not None:
            weights = weights.masked_fill(ids < 0, 0)
        if self.k > 1:
            weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=torch.finfo(torch.float32).eps)
        return Routing(ids, weights, counts, l_aux)

    def _choose(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        """Each token's experts [T, K]."""
        if self.k > 2:
            return probabilities.topk(self.k, dim=1).indices
        if self.k == 2:
            first = probabilities.argmax(dim=1, keepdim=True)
            if self.training and self.top2_2nd_expert_sampling:
                logits = logits + _gumbel(logits.device).rsample(logits.shape)
            # Clamped, or a token whose other logits are all -inf would choose the first again.
            others = logits.clamp(min=torch.finfo(logits.dtype).min).scatter(1, first, -torch.inf)
            second = others.argmax(dim=1, keepdim=True)
            return torch.cat([first, second], dim=1)
        scores = probabilities
        if self.training and self.noisy_gate_policy == "RSample":
            scores = logits + _gumbel(logits.device).rsample(logits.shape)
        return scores.argmax(dim=1, keepdim=True)

    def _priorities(self, chosen: Tensor, probabilities: Tensor) -> Tensor | None:
        """Each choice's priority [T, K] when its expert is full. None is first come, first served."""
        if self.k > 2 and self.drop_tokens:
            return probabilities.gather(1, chosen)
        if self.k == 1 and self.training and self.use_rts:
            return torch.rand_like(probabilities).gather(1, chosen)
        return None


@constant_cache(16)
def _jitter(device: torch.device) -> Uniform:
    low, high = (torch.tensor(1 + sign * _JITTER, device=device) for sign in (-1, 1))
    return Uniform(low, high, validate_args=False)


@constant_cache(16)
def _gumbel(device: torch.device) -> Gumbel:
    return Gumbel(torch.tensor(0.0, device=device), torch.tensor(1.0, device=device), validate_args=False)
