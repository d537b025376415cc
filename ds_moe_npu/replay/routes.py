"""The routes that a caller gives: checking them, and putting them in place of a router's own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Routes(NamedTuple):
    """Those of one layer."""

    ids: Tensor  # [T, K] int64
    mask: Tensor  # [T, 1] bool
    batch: torch.Size  # how the caller had shaped the T tokens

    def over(self, own: Tensor) -> Tensor:
        """The given ids, and outside the mask the router's `own`."""
        return torch.where(self.mask.to(own.device), self.ids.to(own), own.reshape(self.ids.shape)).view(own.shape)

    def check_fit(self, own: Tensor, batch: Sequence[int], path: str) -> None:
        """`batch` is how the layer's input has shaped its tokens."""
        if own.shape != self.ids.shape:
            raise ValueError(
                f"ids has {len(self.ids)} tokens with {self.ids.shape[1]} experts each, but the layer {path!r} routes "
                f"{len(own)} tokens to {own.shape[-1]} each. Give routes for every position of this forward pass, "
                "padding included, and mask those that have none."
            )
        if len(batch) == len(self.batch) > 1 and batch != self.batch:
            raise ValueError(f"ids has {list(self.batch)} tokens, but the layer {path!r} gets them as {list(batch)}.")


def read_routes(ids: Any, mask: Any, num_experts: Sequence[int], device: torch.device) -> list[Routes]:
    """A copy of the caller's `ids` [..., layers, K] and `mask` [...], for layers with these numbers of experts."""
    ids, layers = torch.as_tensor(ids), len(num_experts)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"ids should be integers, not {ids.dtype}.")
    if ids.dim() < 3 or ids.shape[-2] != layers:
        raise ValueError(
            f"ids has shape {list(ids.shape)}, but it should be [tokens, {layers}, K], as the model has {layers} MoE "
            "layers. If a rollout engine has counted the dense layers too, leave those out."
        )
    batch = ids.shape[:-2]
    mask = torch.ones(batch) if mask is None else torch.as_tensor(mask)
    if mask.shape not in (batch, (batch.numel(),)) and (len(batch) > 1 or mask.numel() != batch.numel()):
        raise ValueError(f"mask has shape {list(mask.shape)}, but ids has {list(batch)} tokens.")
    ids, mask = ids.flatten(0, -3).to(device, torch.int64, copy=True), (mask != 0).reshape(-1, 1).to(device)

    def refuse(wrong: Tensor, problem: str) -> None:
        if len(places := (wrong.any(dim=2) & mask).nonzero()):
            token, layer = places[0].tolist()
            raise ValueError(
                f"ids sends token {token} in MoE layer {layer} to the experts {ids[token, layer].tolist()}, "
                f"{problem.format(last=num_experts[layer] - 1)}. If that is padding, leave it out with mask."
            )

    refuse((ids < 0) | (ids >= ids.new_tensor(num_experts)[:, None]), "but their range is 0 to {last}")
    refuse(ids.sort(dim=2).values.diff(dim=2) == 0, "but only a router that cannot replay names one twice")
    return [Routes(each, mask, batch) for each in ids.unbind(1)]


class Steering(TorchFunctionMode):
    """Around a router that is not ours: its `topk` over the experts gives the routes, and the live scores at them."""

    def __init__(self, routes: Routes, num_experts: int) -> None:
        super().__init__()
        self._routes, self._num_experts = routes, num_experts
        self._masked: Any = None  # the latest result of masked_fill
        self._unmasked: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.masked_fill, Tensor.masked_fill) and args:
            self._masked, self._unmasked = result, args[0]
        elif func in (torch.topk, Tensor.topk):
            scores = args[0] if args else kwargs["input"]
            if self._is_the_choice(scores, result.indices):
                # A router that zeroes the scores outside its best groups would have kept the given experts' groups.
                scores = self._unmasked if scores is self._masked else scores
                ids = self._routes.over(result.indices)
                return type(result)((scores.gather(-1, ids), ids))
        return result

    def _is_the_choice(self, scores: Tensor, own: Tensor) -> bool:
        tokens, k = self._routes.ids.shape
        rows = scores.shape[:-1]
        return scores.shape[-1:] == (self._num_experts,) and own.shape == (*rows, k) and rows.numel() == tokens
