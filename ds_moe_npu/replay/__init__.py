"""Recording which experts tokens go to, and sending them there again.

Both work by hooks, which `sites.py` puts on each layer. A replay's hooks outlive its block for as long as a backward
pass may recompute one of its passes.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable

from ds_moe_npu.dispatch.recomputation import has_saved_tensors_hooks, is_recomputation
from ds_moe_npu.engine.zero3 import is_partitioned
from ds_moe_npu.replay.sites import COMPILED, Routes, Site, Uncopied, read_routes, sites_of
from ds_moe_npu.utils.patching import outermost_context, replaced
from ds_moe_npu.utils.private import TORCH, TRANSFORMERS

Passes = dict[str, list[Tensor]]  # for each layer, the ids [T, K] of each time that it ran
_in_a_block: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class Recorded:
    """The routes that `recording_routes` has noted."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes

    @property
    def ids(self) -> Tensor:
        """[tokens, MoE layers, K] int64. The tokens of one pass, or of one `generate`, follow those of the last."""
        if idle := [path for path, passes in self._passes.items() if not passes]:
            raise RuntimeError(
                f"The layer {idle[0]!r} did not run inside recording_routes(). Run the model inside the block, and "
                f"pass only the part of it that runs. {COMPILED}"
            )
        layers = {path: torch.cat(passes) for path, passes in self._passes.items()}
        if len(shapes := {ids.shape: path for path, ids in layers.items()}) > 1:
            found = " and ".join(f"{list(shape)} in {path!r}" for shape, path in shapes.items())
            raise RuntimeError(f"The layers' routes do not fit in one tensor: their [tokens, K] are {found}.")
        device = next(iter(layers.values())).device
        return torch.stack([ids.to(device, torch.int64) for ids in layers.values()], dim=1)


@contextlib.contextmanager
def recording_routes(model: nn.Module) -> Iterator[Recorded]:
    """Note the experts that this rank's tokens choose inside, before any capacity limit. Recomputation is left out.

    A call of `generate` gives the routes of `sequences[:, :-1]`, row by row: the last token has passed no layer.

    Args:
        model: any module that contains the layers, or a DeepSpeed engine.
    """
    passes: Passes = {}
    with contextlib.ExitStack() as stack:
        for site in sites_of(model):
            stack.enter_context(site.watch(functools.partial(_note, passes.setdefault(site.path, []))))
        calls = _GenerateCalls(passes)
        for module in model.modules():
            generator: Any = module
            if hasattr(type(generator), "can_generate") and generator.can_generate():
                prefill = TRANSFORMERS.get("_prefill", generator)
                stack.enter_context(replaced(generator, "_prefill", functools.partial(calls.prefill, prefill)))
                stack.enter_context(replaced(generator, "generate", calls.wrap(generator.generate)))
        yield Recorded(passes)


def _note(passes: list[Tensor], ids: Tensor) -> None:
    if not is_recomputation():
        passes.append(ids)


class _GenerateCalls:
    """Reorders the routes after each call of `generate`. Where one call contains another, only the inner counts."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._prompts: list[tuple[torch.Size, Any]] | None = None  # of the running call, each with its settings
        self._joined = 0

    def prefill(self, stock: Callable[..., Any], input_ids: Tensor, settings: Any, *args: Any, **kwargs: Any) -> Any:
        if self._prompts is None:
            raise RuntimeError("recording_routes() has missed this call. Write model.generate(...) inside its block.")
        self._prompts.append((input_ids.shape, settings))
        return stock(input_ids, settings, *args, **kwargs)

    def wrap(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def generate(*args: Any, **kwargs: Any) -> Any:
            starts, joined = [len(passes) for passes in self._passes.values()], self._joined
            prompts: list[tuple[torch.Size, Any]] = []
            with replaced(self, "_prompts", prompts):
                output = stock(*args, **kwargs)
            if self._joined == joined:
                for passes, start in zip(self._passes.values(), starts, strict=True):
                    steps, passes[start:] = passes[start:], []
                    if steps:
                        passes.append(_by_sequence(steps, prompts, getattr(output, "sequences", output)))
                self._joined += 1
            return output

        return generate


def _by_sequence(steps: list[Tensor], prompts: list[tuple[torch.Size, Any]], sequences: Tensor) -> Tensor:
    """Join one layer's ids from the steps of a `generate`, in the order of one forward pass over its sequences."""
    if len(prompts) == 1:
        (batch, length), settings = prompts[0]
        # Any later pass was a dummy pass, run for other ranks.
        first, *later = steps[: sequences.shape[1] - length]
        due = [batch if settings.use_cache else len(first) + batch * step for step in range(1, len(later) + 1)]
        plain = (settings.num_beams or 1) == (settings.guidance_scale or 1) == 1 and not settings.prefill_chunk_size
        if plain and [len(ids) for ids in later] == due:
            newest = (ids.unflatten(0, (batch, -1))[:, -1:] for ids in later)
            return torch.cat([first.unflatten(0, (batch, -1)), *newest], dim=1).flatten(0, 1)
    raise ValueError(
        "recording_routes() follows generate only where each new token takes one pass through each layer, as in "
        "sampling and greedy search. It cannot follow beams, assistants, guidance or prefill_chunk_size."
    )


@contextlib.contextmanager
def replaying_routes(model: nn.Module, ids: Any, mask: Any = None) -> Iterator[None]:
    """Inside, each forward pass of `model` sends its tokens to these experts, with weights from the live router.

    The backward pass may come inside the block or after it. Activation checkpointing recomputes with the same routes.

    Args:
        model: any module that contains the layers, or a DeepSpeed engine.
        ids: integers, [tokens, MoE layers, K] or [batch, length, MoE layers, K], for this rank's tokens.
        mask: one value for each token. Tokens with 0 route freely, and their ids may be anything.
    """
    if is_recomputation():
        raise RuntimeError("Enter replaying_routes() around the checkpointed function, and not inside it.")
    sites = sites_of(model)
    # Under ZeRO-3 the other ranks would be waiting for weights, and not in the first layer.
    with contextlib.nullcontext() if is_partitioned(sites[0].block) else sites[0].errors_shared():
        if any(site.block in _in_a_block for site in sites):
            raise RuntimeError("replaying_routes() is already active for this model.")
        routes = read_routes(ids, mask, [site.num_experts for site in sites], sites[0].device)
    replay = _Replay(sites, routes)
    _in_a_block.update(site.block for site in sites)
    try:
        yield
    finally:
        replay.end, was_used, is_unheld = _next_node_number(), replay.was_used, replay.is_unheld
        del replay  # or a traceback would keep its hooks in place
        for site in sites:
            site.end_pass()
            _in_a_block.discard(site.block)
    if not was_used:
        raise RuntimeError(
            f"No MoE layer of this model ran inside replaying_routes(), so nothing was replayed. {COMPILED}"
        )
    if is_unheld:
        raise RuntimeError(
            "No MoE layer in this pass needs a gradient, so a later recomputation could not find its routes. Run the "
            "backward pass inside replaying_routes(), or the forward pass under torch.no_grad()."
        )


class _Replay:
    """The hooks of one `replaying_routes` block, which stay until this object is freed.

    The block keeps it alive, and so do the autograd graphs of the block's passes. Autograd numbers the nodes that a
    thread makes, so a recomputation gets these routes if the number of its node falls within the block.
    """

    def __init__(self, sites: list[Site], routes: list[Routes]) -> None:
        self._routes, self.was_used = routes, False
        self.is_unheld = False  # whether the latest pass may be recomputed, but has no node that keeps this alive
        self._start, self.end, self._thread = _next_node_number(), None, threading.get_ident()
        weakly = weakref.ref(self)

        def current(layer: int) -> Routes | None:
            return None if (replay := weakly()) is None else replay._current(layer)

        def after(_module: nn.Module, _args: Any, output: Any) -> None:
            if (replay := weakly()) is not None and replay.end is None and not is_recomputation():
                replay._stay_for_backward(output)

        hooks = contextlib.ExitStack()
        for layer, site in enumerate(sites):
            for handle in (
                *site.replay(functools.partial(current, layer)),
                site.block.register_forward_hook(Uncopied(after)),
            ):
                hooks.enter_context(handle)
        weakref.finalize(self, hooks.close).atexit = False

    def _current(self, layer: int) -> Routes | None:
        if is_recomputation():
            # A checkpoint inside a reentrant one is made anew in the backward pass, with a later number.
            node = outermost_context() or TORCH.get("_current_autograd_node")()
            number = TORCH.get("_sequence_nr", node)()
            applies = self._start <= number and (self.end is None or number < self.end)
            self.is_unheld &= not applies
        elif (applies := self.end is None) and threading.get_ident() != self._thread:
            raise RuntimeError("Run the model in the thread that has entered replaying_routes().")
        self.was_used |= applies
        return self._routes[layer] if applies else None

    def _stay_for_backward(self, output: Any) -> None:
        """Let the output's autograd nodes keep this object alive until their backward pass has ended."""
        held = [self]

        def release(_: Any) -> None:
            if not TORCH.get("_get_current_graph_task_keep_graph")():
                TORCH.get("_execution_engine", Variable).queue_callback(held.clear)

        # Under reentrant checkpointing the output has no node. A view loses its own when it is changed in place.
        outputs = [each for each in TORCH.get("tree_leaves")(output) if isinstance(each, Tensor)]
        outputs += [base for each in outputs if (base := TORCH.get("_base", each)) is not None]
        nodes = [node for node in (outermost_context(), *(each.grad_fn for each in outputs)) if node is not None]
        for node in nodes:
            node.register_prehook(release)
        self.is_unheld = not nodes and torch.is_grad_enabled() and has_saved_tensors_hooks()


def _next_node_number() -> Any:
    return TORCH.get("_get_sequence_nr")()
