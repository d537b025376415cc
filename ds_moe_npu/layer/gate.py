"""`Gate`: the routing rules of DeepSpeed 0.20.3, without its padding. Every gate's result becomes a `Routing`.

Random numbers are drawn in the same order and shapes as in DeepSpeed, so that a seeded run goes the same way. The
capacity limit only sets ids to -1.

DeepSpeed's gates return one of two forms. C is the capacity, and a position is a choice's row among its expert's C.

- Sparse: `(l_aux, C, E, ids [K, T], positions [K, T], weights [K, T], counts)`.
- Dense: `(l_aux, weights [T, E, C], mask [T, E, C], counts)`.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from deepspeed.moe.sharded_moe import TopKGate
from torch import Tensor
from torch.distributions import Gumbel, Uniform
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from ds_moe_npu.kernels.indices import constant_cache, count_ids
from ds_moe_npu.utils.private import DEEPSPEED

# What the installed DeepSpeed's layer passes to its gate after the tokens and the mask.
LAYER_ARGUMENTS = () if DEEPSPEED.is_before("0.19.4") else (True, False)
ChoiceHook = Callable[[Tensor], Tensor | None]
_JITTER = 1e-2  # DeepSpeed's default: each value is scaled by a factor within 1% of 1


class Routing(NamedTuple):
    ids: Tensor  # [T, K] int64; -1 marks a slot that is dropped or masked
    weights: Tensor  # [T, K] fp32
    counts: Tensor  # [E] int64: this rank's choices, before dropping
    l_aux: Tensor


class Capacity(NamedTuple):
    """An expert takes `factor` times an even share of the tokens, and at least `minimum`."""

    factor: float
    minimum: int

    def rows(self, tokens: int, experts: int) -> int:
        # DeepSpeed rounds in fp32, and a capacity that is off by one would drop other tokens.
        share = np.ceil(np.float32(tokens / experts) * np.float32(self.factor))
        return int(max(min(share, 2**62), self.minimum))

    def apply(self, ids: Tensor, priority: Tensor, experts: int, mask: Tensor | None) -> Tensor:
        """Set to -1 the `ids` [T, K] that lose to others of a higher `priority` [T, K], which is positive."""
        tokens = ids.shape[0]
        most = min(self.rows(tokens, experts), tokens)
        chosen = ids.clamp(min=0)
        if mask is not None:
            priority = priority.masked_fill(ids < 0, 0)
        table = priority.new_zeros(tokens, experts).scatter_(1, chosen, priority)
        winners = table.topk(most, dim=0, sorted=mask is not None).indices
        # Ascend scatters floats on its vector cores, but booleans on a slow auxiliary CPU.
        kept = torch.zeros_like(table)
        if mask is None:
            kept.scatter_(0, winners, 1)
        else:
            used = mask.sum().float()
            limit = (used / torch.full_like(used, experts) * self.factor).ceil().clamp(min=min(self.minimum, tokens))
            room = (torch.arange(most, device=ids.device) < limit).to(kept.dtype)
            kept.scatter_(0, winners, room[:, None].expand_as(winners))
        return torch.where(kept.gather(1, chosen) > 0, ids, -1)


def by_position(ids: Tensor) -> Tensor:
    """Priorities that serve all first choices before any second, and earlier tokens first."""
    tokens, k = ids.shape
    return torch.arange(tokens * k, 0, -1, dtype=torch.float32, device=ids.device).view(k, tokens).t()


def masked(ids: Tensor, mask: Tensor | None) -> Tensor:
    return ids if mask is None else torch.where(mask[:, None], ids, -1)


def balancing_loss(probabilities: Tensor, counts: Tensor, mask: Tensor | None, k: int = 1) -> Tensor:
    """E / k times the sum, over the experts, of mean probability times share of the tokens. 0 without tokens."""
    tokens, experts = probabilities.shape
    if mask is None:
        return (probabilities.sum(dim=0) * counts).sum() * (experts / k / max(tokens, 1) ** 2)
    total = (probabilities * mask[:, None]).sum(dim=0)
    return (total * counts).sum() * (experts / k) / mask.sum().clamp(min=1).float().square()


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


@contextlib.contextmanager
def _unseen_by_checkpointing() -> Iterator[None]:
    """Hide saved tensors from checkpointing. A hook may be gone by the recomputation, which then would lack them."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        yield


def as_sparse(routing: Routing, capacity: Tensor) -> tuple[Any, ...]:
    ids, positions, weights = (part.t().contiguous() for part in (routing.ids, _positions(routing), routing.weights))
    return routing.l_aux, capacity, len(routing.counts), ids.int(), positions.int(), weights, routing.counts


@_unseen_by_checkpointing()
def as_dense(routing: Routing, capacity: Tensor) -> tuple[Any, ...]:
    ids, experts, rows = routing.ids, len(routing.counts), int(capacity)
    # A dropped choice goes to a spare column.
    columns = torch.where(ids < 0, experts * rows, ids * rows + _positions(routing))
    weights = routing.weights.new_zeros(len(ids), experts * rows + 1).scatter(1, columns, routing.weights)
    weights = weights[:, :-1].unflatten(1, (experts, rows))
    return routing.l_aux, weights, weights.bool(), routing.counts


@_unseen_by_checkpointing()
def from_deepspeed(result: Any, k: int, mask: Tensor | None) -> Routing:
    """Convert either of DeepSpeed's forms. `k` is the most experts that a token of the dense form may have."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 7):
        raise TypeError(
            "The gate should return 4 or 7 items, as DeepSpeed's TopKGate does. NPUMoE cannot run another kind."
        )
    if len(result) == 7:
        ids, weights = (torch.stack(list(result[item]), dim=1) for item in (3, 5))
    else:
        chosen = result[2].bool().any(dim=2)
        if (chosen.sum(dim=1) > k).any():
            raise ValueError(f"The gate gave a token more than k={k} experts. Set its attribute `k` to the most.")
        kept, ids = chosen.float().topk(k, dim=1)
        ids, weights = torch.where(kept > 0, ids, -1), result[1].sum(dim=2).gather(1, ids)
    ids = masked(ids.long().clamp(min=-1), mask)
    return Routing(ids, weights.masked_fill(ids < 0, 0), result[-1], result[0])


def _positions(routing: Routing) -> Tensor:
    """Each choice's position [T, K]. Up to k=2, all first choices come before any second; above, tokens go in order."""
    by_choice = routing.ids.shape[1] <= 2
    ids = routing.ids.t() if by_choice else routing.ids
    ordered, order = ids.flatten().sort(stable=True)
    runs = torch.arange(len(ordered), device=ids.device) - torch.searchsorted(ordered, ordered)
    positions = torch.empty_like(order).scatter_(0, order, runs).view(ids.shape).masked_fill(ids < 0, 0)
    return positions.t() if by_choice else positions
