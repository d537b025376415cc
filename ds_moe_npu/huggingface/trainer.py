"""Fitting into transformers' Trainer."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from deepspeed.moe.layer import MoE
from transformers import PreTrainedModel, Trainer, TrainerCallback

from ds_moe_npu.config import read_ds_config
from ds_moe_npu.conversion import convert
from ds_moe_npu.dispatch import cores
from ds_moe_npu.engine import report_every
from ds_moe_npu.huggingface.block import ParallelExperts
from ds_moe_npu.huggingface.save import ADVICE, save_pretrained
from ds_moe_npu.intercept import calling, replaced

ROLL_CALL_S = 20.0


class MoECallback(TrainerCallback):
    """Gives Trainer what `initialize` gives a hand-written loop. Pass it in `Trainer(callbacks=[...])`.

    It converts the model with the `moe_npu` section of Trainer's ds_config, moves balancing biases and reports the
    routing statistics after optimizer steps, and makes checkpoints and `save_model` write every expert.
    """

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        convert(model, _ds_config(args))

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        config, trainer = _ds_config(args), calling(Trainer)
        if trainer is None:
            raise RuntimeError("MoECallback works only in transformers' Trainer and its subclasses.")
        if not any(cores(model)):
            raise RuntimeError(
                "MoECallback came too late to convert this model. Pass it in Trainer(callbacks=[...]); with "
                "model_init or add_callback, call ds_moe_npu.convert or hf.from_pretrained yourself."
            )
        convert(model, config)
        # accelerate has overwritten the engine's steps_per_print with infinity.
        interval = read_ds_config(args.deepspeed or {}).get("steps_per_print") or state.logging_steps
        report_every(trainer.model_wrapped, interval)
        layers = [module for module in model.modules() if isinstance(module, MoE)]
        stock = functools.partial(type(trainer).save_model, trainer)
        if layers and all(isinstance(layer, ParallelExperts) for layer in layers):
            # PEFT's adapters are whole on every rank, and Trainer writes nothing else of a model that has them.
            if getattr(model, "peft_config", None):
                return
            if isinstance(model, PreTrainedModel):
                vars(trainer)["save_model"] = functools.partial(_save_whole_model, trainer, stock)
                return
        if any(layer.ep_size > 1 for layer in layers):
            if args.save_only_model:
                raise ValueError("save_only_model would leave this model's checkpoints without weights. Turn it off.")
            vars(trainer)["save_model"] = _save_no_model


def _ds_config(args: Any) -> dict[str, Any]:
    if args.deepspeed_plugin is None:
        raise ValueError("MoECallback needs DeepSpeed. Set TrainingArguments(deepspeed=<your ds_config>).")
    return args.deepspeed_plugin.deepspeed_config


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
    store, key, others = dist.distributed_c10d._get_default_store(), "ds_moe_npu/save_model", dist.get_world_size() - 1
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
