"""Routes as DeepSpeed's gates give them, with a place for each choice in a buffer of C rows for each expert.

Sparse: `(l_aux, C, E, ids [K, T], places [K, T], weights [K, T], counts)`.
Dense: `(l_aux, weights [T, E, C], mask [T, E, C], counts)`.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ds_moe_npu.private import DEEPSPEED
from ds_moe_npu.routing.routes import Routing, masked

# What the installed DeepSpeed's layer passes to its gate after the tokens and the mask.
LAYER_ARGUMENTS = () if DEEPSPEED.is_before("0.19.4") else (True, False)


@contextlib.contextmanager
def _unseen_by_checkpointing() -> Iterator[None]:
    """A hook may be gone by the time of the recomputation, which then saves none of these tensors."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        yield


def as_sparse(routing: Routing, capacity: Tensor) -> tuple[Any, ...]:
    ids, places, weights = (part.t().contiguous() for part in (routing.ids, _places(routing), routing.weights))
    return routing.l_aux, capacity, len(routing.counts), ids.int(), places.int(), weights, routing.counts


@_unseen_by_checkpointing()
def as_dense(routing: Routing, capacity: Tensor) -> tuple[Any, ...]:
    ids, experts, rows = routing.ids, len(routing.counts), int(capacity)
    # A dropped choice goes to a spare column.
    columns = torch.where(ids < 0, experts * rows, ids * rows + _places(routing))
    weights = routing.weights.new_zeros(len(ids), experts * rows + 1).scatter(1, columns, routing.weights)
    weights = weights[:, :-1].unflatten(1, (experts, rows))
    return routing.l_aux, weights, weights.bool(), routing.counts


@_unseen_by_checkpointing()
def read(result: Any, k: int, mask: Tensor | None) -> Routing:
    """Either form as routes. `k` is the most experts that a token of the dense form may have."""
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


def _places(routing: Routing) -> Tensor:
    """[T, K]. Up to k=2 an expert's rows hold all first choices before any second; above, they are in token order."""
    by_choice = routing.ids.shape[1] <= 2
    ids = routing.ids.t() if by_choice else routing.ids
    ordered, order = ids.flatten().sort(stable=True)
    runs = torch.arange(len(ordered), device=ids.device) - torch.searchsorted(ordered, ordered)
    places = torch.empty_like(order).scatter_(0, order, runs).view(ids.shape).masked_fill(ids < 0, 0)
    return places.t() if by_choice else places
