"""`recording_routes`, and putting the passes of transformers' `generate` in the order of its sequences."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ds_moe_npu.dispatch.recomputation import is_recomputation
from ds_moe_npu.replay.sites import COMPILED, sites_of
from ds_moe_npu.utils.patching import replaced
from ds_moe_npu.utils.private import TRANSFORMERS

Passes = dict[str, list[Tensor]]  # for each layer, the ids [T, K] of each time that it ran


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
