"""Making transformers' Trainer save every expert, or refuse to save."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import nn
from transformers import PreTrainedModel

from ds_moe_npu.checkpoint.names import ExpertKey
from ds_moe_npu.huggingface import lora
from ds_moe_npu.huggingface.block import ParallelExperts, blocks
from ds_moe_npu.huggingface.save import ADVICE, save_pretrained
from ds_moe_npu.intercept import replaced
from ds_moe_npu.private import TORCH

ROLL_CALL_S = 20.0


def replace_save_model(trainer: Any, model: nn.Module) -> None:
    """Trainer's own `save_model`, which its checkpoints call too, would write rank 0's experts only."""
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    if layers and all(isinstance(layer, ParallelExperts) for layer in layers):
        if _writes_no_experts(model):
            return
        if isinstance(model, PreTrainedModel):
            stock = functools.partial(type(trainer).save_model, trainer)
            vars(trainer)["save_model"] = functools.partial(_save_whole_model, trainer, stock)
            return
    if any(layer.ep_size > 1 for layer in layers):
        if trainer.args.save_only_model:
            raise ValueError("save_only_model would leave this model's checkpoints without weights. Turn it off.")
        vars(trainer)["save_model"] = _save_no_model


def refuse_unsavable(model: nn.Module) -> None:
    """For a program that cannot be told to save in another way, and would fail only once it has trained."""
    if blocks(model) and not isinstance(model, PreTrainedModel) and not _writes_no_experts(model):
        raise ValueError(
            f"Trainer could not save this {type(model).__name__}, which wraps a converted model. Tune adapters, or "
            "use one of transformers' own classes, such as AutoModelForSequenceClassification for a reward model."
        )


def refuse_partly_frozen(model: nn.Module) -> None:
    """A program that knows only stacks cannot mean that. It has taken an expert's number in a name for a layer's."""
    for path, block in blocks(model).items():
        for name, weights in block.weights().items():
            if len({weight.requires_grad for weight in weights}) > 1:
                raise ValueError(
                    f"Only some of the experts' {name} in {path!r} are frozen. Their names have the expert's number "
                    "in them, so choosing layers by a bare number, as LLaMA-Factory's freeze tuning does, matches "
                    "experts of other layers. Tune in full or with LoRA, or choose by 'layers.N.'."
                )


def refuse_vllm(model: nn.Module, args: Any) -> None:
    if getattr(args, "use_vllm", False) and blocks(model):
        raise ValueError(
            "With use_vllm, the trainer would send vLLM one rank's experts, under names that it does not know. Turn "
            "use_vllm off, or hand over ds_moe_npu.hf.named_weights(model) in a loop of your own."
        )


def _writes_no_experts(model: nn.Module) -> bool:
    """Adapters are whole on every rank. Trainer writes only those, and a value head around them only itself."""
    return lora.has_adapters(model) or not any(map(ExpertKey.parse, model.state_dict()))


def _save_whole_model(
    trainer: Any, stock: Callable[..., None], output_dir: str | None = None, _internal_call: bool = False
) -> None:
    if not _internal_call:
        _roll_call()
    save_pretrained(trainer.model, trainer.args.output_dir if output_dir is None else output_dir)
    # Trainer still writes the tokenizer and its arguments.
    with (
        replaced(trainer.model, "save_pretrained", lambda *_, **__: None),
        replaced(trainer.accelerator, "get_state_dict", lambda *_, **__: {}),
    ):
        stock(output_dir, _internal_call)


def _save_no_model(output_dir: str | None = None, _internal_call: bool = False) -> None:
    """For a model that transformers could not open. A periodic checkpoint has its weights in DeepSpeed's files."""
    if not _internal_call:
        raise RuntimeError(
            "trainer.save_model would write rank 0's experts only, and hf.save_pretrained takes only converted "
            "transformers models. Call trainer.model_wrapped.save_checkpoint(path) on all ranks, then run "
            "ds_moe_npu export."
        )


def _roll_call() -> None:
    """Scripts often save on rank 0 alone, which would wait for the other ranks' experts for ever."""
    store, key, others = TORCH.get("_get_default_store")(), "ds_moe_npu/save_model", dist.get_world_size() - 1
    if dist.get_rank() > 0:
        store.add(key, 1)
        return
    deadline = time.monotonic() + ROLL_CALL_S
    while store.add(key, 0) < others:
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"trainer.save_model needs the other ranks' experts, but they have not called it within "
                f"{ROLL_CALL_S:g} s. {ADVICE}, or trainer.save_model on all ranks. Nothing has been written."
            )
        time.sleep(0.05)
    store.add(key, -others)
