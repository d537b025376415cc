"""A model's MoE layers, as places where routes can be seen and changed."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from deepspeed.moe.layer import MoE
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ds_moe_npu.experts.hf_interface import is_from_transformers, outermost_path
from ds_moe_npu.layer import NPUMoE
from ds_moe_npu.layer.gating import own_gate
from ds_moe_npu.layer.routed import RoutedExperts
from ds_moe_npu.layer.stock import own_part
from ds_moe_npu.replay.routes import Routes, Steering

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


class OurSite(_Site):
    """An `NPUMoE`."""

    def __init__(self, path: str, layer: NPUMoE) -> None:
        if cause := own_part(layer.deepspeed_moe, RoutedExperts) or own_gate(layer.deepspeed_moe.gate):
            raise TypeError(f"The routes of the layer {path!r} are out of reach: {cause}.")
        self.path, self.block, self.num_experts = path, layer, layer.num_experts
        self._gate = layer.deepspeed_moe.gate
        self.device = self._gate.wg.weight.device

    def watch(self, see: Callable[[Tensor], None]) -> RemovableHandle:
        """`see` gets the ids [T, K] of each pass."""
        return self._gate.register_choice_hook(Uncopied(see))

    def steer(self, current: Current) -> list[RemovableHandle]:
        def choose(own: Tensor) -> Tensor | None:
            if (routes := current()) is None:
                return None
            routes.check_fit(own, self._batch, self.path)
            return routes.over(own)

        return [
            self.block.register_forward_pre_hook(Uncopied(self._note_input)),
            self._gate.register_choice_hook(Uncopied(choose), prepend=True),
        ]

    def rest(self) -> None:
        """Undo what an interrupted pass has left."""

    def errors_shared(self) -> contextlib.AbstractContextManager[None]:
        return self.block.deepspeed_moe.dispatcher.errors_shared(self.device)


class TransformersSite(_Site):
    """Experts that use transformers' interface, converted or not, and the module that routes for them."""

    def __init__(self, path: str, block: nn.Module, experts: Any) -> None:
        self.path, self.block, self.num_experts = path, block, experts.num_experts
        self._experts, self._steering = experts, contextlib.ExitStack()
        self.device = next(block.parameters()).device

    def watch(self, see: Callable[[Tensor], None]) -> RemovableHandle:
        # A collection of garbage can remove a hook just before its call, which then comes without `kwargs`.
        def hook(experts: nn.Module, args: Any, kwargs: Any = None) -> None:
            if getattr(experts, "is_in_dummy_pass", False):
                return
            given = (*args, *(kwargs or {}).values())
            see(next(each for each in given if isinstance(each, Tensor) and not each.is_floating_point()))

        return self._experts.register_forward_pre_hook(Uncopied(hook), with_kwargs=True)

    def steer(self, current: Current) -> list[RemovableHandle]:
        def enter(block: nn.Module, args: Any) -> None:
            self._note_input(block, args)
            if (routes := current()) is not None:
                self._steering.enter_context(Steering(routes, self.num_experts))

        return [
            self.block.register_forward_pre_hook(Uncopied(enter)),
            self.watch(functools.partial(self._check_arrival, current)),
            self.block.register_forward_hook(Uncopied(lambda *_: self.rest()), always_call=True),
        ]

    def rest(self) -> None:
        self._steering.close()

    @contextlib.contextmanager
    def errors_shared(self) -> Iterator[None]:
        if hasattr(type(self._experts), "join"):
            self._experts.join()
        dispatcher = vars(self._experts).get("dispatcher")
        with contextlib.nullcontext() if dispatcher is None else dispatcher.errors_shared(self.device):
            yield

    def _check_arrival(self, current: Current, ids: Tensor) -> None:
        self.rest()
        if (routes := current()) is not None:
            with self.errors_shared():
                routes.check_fit(ids, self._batch, self.path)
                if not torch.equal(routes.over(ids), ids):
                    raise ValueError(
                        f"{type(self.block).__name__} cannot replay routes: the experts {self.path!r} got other ids "
                        "than the given ones. Its router does not choose by one topk over all the experts' scores."
                    )


Site = OurSite | TransformersSite


def sites_of(model: nn.Module) -> list[Site]:
    """In the order of `model.modules()`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model should be an nn.Module, not {type(model).__name__}.")
    modules = dict(model.named_modules())
    sites: list[Site] = []
    for path, module in modules.items():
        if isinstance(module, NPUMoE):
            sites.append(OurSite(path, module))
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
