"""Reading and replacing the routes of a model's MoE layers. A `Site` does so for one layer, with hooks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed.moe.layer import MoE
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from ds_moe_npu.experts.module import is_from_transformers, outermost_path
from ds_moe_npu.layer import NPUMoE
from ds_moe_npu.layer.custom_parts import custom_gate, custom_part
from ds_moe_npu.layer.moe import RoutedExperts


class Routes(NamedTuple):
    """The routes to replay in one layer."""

    ids: Tensor  # [T, K] int64
    mask: Tensor  # [T, 1] bool
    batch: torch.Size  # the leading sizes of the caller's ids, whose product is T

    def over(self, own: Tensor) -> Tensor:
        """Return the ids to replay where the mask is set, and the router's `own` ids elsewhere."""
        return torch.where(self.mask.to(own.device), self.ids.to(own), own.reshape(self.ids.shape)).view(own.shape)

    def check_fit(self, own: Tensor, batch: Sequence[int], path: str) -> None:
        """Raise unless these routes fit the router's `own` ids, and an input whose leading sizes are `batch`."""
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
        if len(found := (wrong.any(dim=2) & mask).nonzero()):
            token, layer = found[0].tolist()
            raise ValueError(
                f"ids sends token {token} in MoE layer {layer} to the experts {ids[token, layer].tolist()}, "
                f"{problem.format(last=num_experts[layer] - 1)}. If that is padding, leave it out with mask."
            )

    refuse((ids < 0) | (ids >= ids.new_tensor(num_experts)[:, None]), "but their range is 0 to {last}")
    refuse(ids.sort(dim=2).values.diff(dim=2) == 0, "but only a router that cannot replay names one twice")
    return [Routes(each, mask, batch) for each in ids.unbind(1)]


class _ReplayedTopK(TorchFunctionMode):
    """Makes a foreign router's `topk` over the experts return the replayed ids, and the live scores at those ids."""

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


Current = Callable[[], Routes | None]  # the routes for the pass that is running, if it has any
COMPILED = "torch.compile ignores new hooks in code that it has compiled already: convert the model, or run it eagerly."


class Uncopied:
    """A hook that does nothing in a copy of its model, pickled or not."""

    def __init__(self, hook: Callable[..., Any] | None = None) -> None:
        self._hook = hook

    def __call__(self, *args: Any) -> Any:
        return None if self._hook is None else self._hook(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Uncopied, ()


class _Site:
    block: Any  # the module that routes, and runs the experts
    _batch: Sequence[int] = ()

    def _note_input(self, _: nn.Module, args: Any) -> None:
        self._batch = args[0].shape[:-1] if args and isinstance(args[0], Tensor) else ()


class NPUMoESite(_Site):
    """An `NPUMoE`."""

    def __init__(self, path: str, layer: NPUMoE) -> None:
        if cause := custom_part(layer.deepspeed_moe, RoutedExperts) or custom_gate(layer.deepspeed_moe.gate):
            raise TypeError(f"The routes of the layer {path!r} are out of reach: {cause}.")
        self.path, self.block, self.num_experts = path, layer, layer.num_experts
        self._gate = layer.deepspeed_moe.gate
        self.device = self._gate.wg.weight.device

    def watch(self, see: Callable[[Tensor], None]) -> RemovableHandle:
        """Call `see` with the ids [T, K] of each pass."""
        return self._gate.register_choice_hook(Uncopied(see))

    def replay(self, current: Current) -> list[RemovableHandle]:
        """Replace the router's choices with `current()`, in each pass for which that is not None."""

        def choose(own: Tensor) -> Tensor | None:
            if (routes := current()) is None:
                return None
            routes.check_fit(own, self._batch, self.path)
            return routes.over(own)

        return [
            self.block.register_forward_pre_hook(Uncopied(self._note_input)),
            self._gate.register_choice_hook(Uncopied(choose), prepend=True),
        ]

    def end_pass(self) -> None:
        """Undo what an interrupted pass has left."""

    def errors_shared(self) -> contextlib.AbstractContextManager[None]:
        return self.block.deepspeed_moe.dispatcher.errors_shared(self.device)


class TransformersSite(_Site):
    """Experts that use transformers' interface, converted or not, and the module that routes for them."""

    def __init__(self, path: str, block: nn.Module, experts: Any) -> None:
        self.path, self.block, self.num_experts = path, block, experts.num_experts
        self._experts, self._replaying = experts, contextlib.ExitStack()
        self.device = next(block.parameters()).device

    def watch(self, see: Callable[[Tensor], None]) -> RemovableHandle:
        # Garbage collection can remove a hook just before its call, which then comes without `kwargs`.
        def hook(experts: nn.Module, args: Any, kwargs: Any = None) -> None:
            if getattr(experts, "is_in_dummy_pass", False):
                return
            given = (*args, *(kwargs or {}).values())
            see(next(each for each in given if isinstance(each, Tensor) and not each.is_floating_point()))

        return self._experts.register_forward_pre_hook(Uncopied(hook), with_kwargs=True)

    def replay(self, current: Current) -> list[RemovableHandle]:
        def enter(block: nn.Module, args: Any) -> None:
            self._note_input(block, args)
            if (routes := current()) is not None:
                self._replaying.enter_context(_ReplayedTopK(routes, self.num_experts))

        return [
            self.block.register_forward_pre_hook(Uncopied(enter)),
            self.watch(functools.partial(self._check_arrival, current)),
            self.block.register_forward_hook(Uncopied(lambda *_: self.end_pass()), always_call=True),
        ]

    def end_pass(self) -> None:
        self._replaying.close()

    @contextlib.contextmanager
    def errors_shared(self) -> Iterator[None]:
        if hasattr(type(self._experts), "join"):
            self._experts.join()
        dispatcher = vars(self._experts).get("dispatcher")
        with contextlib.nullcontext() if dispatcher is None else dispatcher.errors_shared(self.device):
            yield

    def _check_arrival(self, current: Current, ids: Tensor) -> None:
        """Raise unless the experts are getting the replayed ids."""
        self.end_pass()
        if (routes := current()) is not None:
            with self.errors_shared():
                routes.check_fit(ids, self._batch, self.path)
                if not torch.equal(routes.over(ids), ids):
                    raise ValueError(
                        f"{type(self.block).__name__} cannot replay routes: the experts {self.path!r} got other ids "
                        "than the given ones. Its router does not choose by one topk over all the experts' scores."
                    )


Site = NPUMoESite | TransformersSite


def sites_of(model: nn.Module) -> list[Site]:
    """One site for each MoE layer, in the order of `model.modules()`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model should be an nn.Module, not {type(model).__name__}.")
    modules = dict(model.named_modules())
    sites: list[Site] = []
    for path, module in modules.items():
        if isinstance(module, NPUMoE):
            sites.append(NPUMoESite(path, module))
        elif is_from_transformers(module) and path:
            sites.append(TransformersSite(path, modules[outermost_path(path).rpartition(".")[0]], module))
        elif isinstance(module, MoE) and not is_from_transformers(module):
            raise TypeError(f"The layer {path!r} is DeepSpeed's MoE, whose routes are out of reach. Convert it first.")
    if not sites:
        raise ValueError(
            f"{type(model).__name__} has no MoE layer: neither an NPUMoE, nor a router beside experts that use "
            "transformers' experts interface."
        )
    return sites
