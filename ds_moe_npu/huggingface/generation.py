"""`generate` on ranks that need each other's experts: keeping them in step, and using the decode buffer.

A rank whose sequences have ended goes on until its peers' have. transformers' `synced_gpus` is not enough for that.
Trainers turn it off, and it goes on with the finished sequences, which lengthens their cache and fails without one.

`generate` itself stays as it is, since tools look at it, replace it and call that of the class.
"""

import contextlib
import functools
from typing import Any

import torch
import torch.distributed as dist

from ds_moe_npu.decode import decoding
from ds_moe_npu.engine.zero3 import is_partitioned
from ds_moe_npu.huggingface.block import ParallelExperts, blocks
from ds_moe_npu.intercept import is_running, replaced
from ds_moe_npu.log import warn_once
from ds_moe_npu.private import TORCH, TRANSFORMERS


def keep_in_step(model: Any) -> None:
    """Give the model its own version of the methods that every loop of `generate` calls."""
    layers = list(blocks(model).values())
    block = max(layers, key=lambda each: each.ep_size)
    if not model.can_generate():
        return
    for name, method in (("_has_unfinished_sequences", _goes_on), ("_prefill", _prefill)):
        if not hasattr(model, name):
            warn_once(TRANSFORMERS.lacks(name))
        setattr(model, name, functools.partial(method, model, block))
    vars(model).pop("_call_impl", None)
    if any(layer.dispatcher.settings.decode for layer in layers):
        TORCH.set("_call_impl", model, functools.partial(_forward_pass, model, layers))


def _goes_on(
    model: Any, block: ParallelExperts, this_peer_finished: bool, synced_gpus: bool, device: torch.device
) -> bool:
    """Asked before each further forward pass. A rank that has finished stays here, and serves the others' passes."""
    block.join()
    # ZeRO-3 gathers from the whole job, and a caller who asks for that may have wider layers.
    group = None if synced_gpus or is_partitioned(block) else block.dispatcher.group
    while True:
        unfinished = torch.tensor(0.0 if this_peer_finished else 1.0, device=device)
        dist.all_reduce(unfinished, group=group)
        if not this_peer_finished or not unfinished:
            return not this_peer_finished
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=False)


def _prefill(self: Any, block: ParallelExperts, input_ids: torch.Tensor, settings: Any, *args: Any, **more: Any) -> Any:
    """Prompts of different lengths take different numbers of chunks."""
    stock = functools.partial(TRANSFORMERS.get("_prefill", type(self)), self, input_ids, settings, *args, **more)
    if settings.prefill_chunk_size is None:
        return stock()

    def announce(*_: Any) -> None:
        _goes_on(self, block, False, False, input_ids.device)

    with self.register_forward_pre_hook(announce):
        outputs = stock()
    _goes_on(self, block, True, False, input_ids.device)
    return outputs


def _forward_pass(model: Any, layers: list[ParallelExperts], /, *args: Any, **kwargs: Any) -> Any:
    """Every call of the model. Those that `generate` makes after its prefill go through the buffer."""
    with contextlib.ExitStack() as stack:
        _start_decoding(stack, model, layers, (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")))
        return TORCH.get("_call_impl", type(model))(model, *args, **kwargs)


@torch.compiler.disable
def _start_decoding(stack: contextlib.ExitStack, model: Any, layers: list[ParallelExperts], inputs: Any) -> None:
    if is_running(model, "generate") and not is_running(model, "_prefill") and layers[0].dispatcher.decoder is None:
        for layer in layers:
            layer.join()
            stack.enter_context(replaced(layer, "training", False))  # Trainers generate in training mode.
        tokens = next(each for each in inputs if each is not None)
        stack.enter_context(decoding(model, tokens.shape[:2].numel()))
