"""`MoECallback`, which makes transformers' Trainer convert, step and save a model with sharded experts."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainerCallback

from ds_moe_npu.api import convert
from ds_moe_npu.config import read_ds_config
from ds_moe_npu.dispatch import dispatchers
from ds_moe_npu.engine.attach import report_every
from ds_moe_npu.engine.save_guards import roll_call
from ds_moe_npu.engine.shards import moe_layers, sharded_by_key
from ds_moe_npu.engine.stats import read_stats, summary
from ds_moe_npu.engine.zero3 import is_partitioned
from ds_moe_npu.hf.block import blocks, streamed_blocks
from ds_moe_npu.hf.save import save_pretrained
from ds_moe_npu.utils.patching import calling, replaced

# TRL's and ms-swift's. The self-distillation trainers add one without `sync_ref_model`.
_SYNCING_CALLBACKS = ("SyncRefModelCallback", "PEFTAdapterEMACallback")
_READER = "trainer"  # of the statistics, which each reader counts from its own last reading


class MoECallback(TrainerCallback):
    """Gives Trainer what `initialize` gives a hand-written loop. Pass it in `Trainer(callbacks=[...])`.

    It converts the model with the `moe_npu` section of Trainer's ds_config, moves balancing biases and reports the
    routing statistics after optimizer steps, adds the experts' load to Trainer's log, and makes checkpoints and
    `save_model` write every expert.
    """

    _unlogged: Mapping[str, float] = {}  # for the next entry of Trainer's log

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        convert(model, ds_config_of(args))
        refuse_vllm(model, args)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        config, trainer = ds_config_of(args), calling(Trainer)
        if trainer is None:
            raise RuntimeError("MoECallback works only in transformers' Trainer and its subclasses.")
        if not any(dispatchers(model)):
            raise RuntimeError(
                "MoECallback came too late to convert this model. Pass it in Trainer(callbacks=[...]); with "
                "model_init or add_callback, call ds_moe_npu.convert or hf.from_pretrained yourself."
            )
        convert(model, config)
        _refuse_reference_sync(trainer, model)
        # accelerate has overwritten the engine's steps_per_print with infinity.
        interval = read_ds_config(args.deepspeed or {}).get("steps_per_print") or state.logging_steps
        report_every(trainer.model_wrapped, interval)
        _stream_saves(trainer, model)
        read_stats(model, _READER, True, None)  # so that the first entry counts only this training
        vars(trainer)["log"] = functools.partial(self._log, trainer.log)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        """Add up the ranks' loads if Trainer is about to log. `log` itself may be called by one rank alone."""
        if not control.should_log:
            return
        values = summary(read_stats(model, _READER, True, dist.group.WORLD))
        if timed := [each for *_, each in dispatchers(model) if each.wall_clock_breakdown]:
            values["exchange_ms"] = sum(each.time_falltoall + each.time_salltoall for each in timed)
        self._unlogged = {f"moe/{name}": round(value, 3) for name, value in values.items()}

    on_epoch_end = on_step_end

    def _log(self, stock: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._unlogged)
            self._unlogged = {}
        stock(logs, *args, **kwargs)


def ds_config_of(args: Any) -> dict[str, Any]:
    if args.deepspeed_plugin is None:
        raise ValueError("MoECallback needs DeepSpeed. Set TrainingArguments(deepspeed=<your ds_config>).")
    return args.deepspeed_plugin.deepspeed_config


def _stream_saves(trainer: Any, model: nn.Module) -> None:
    """Make `save_model`, which checkpoints call too, stream the experts. Trainer would gather them in host memory."""
    is_converted = isinstance(model, PreTrainedModel) and moe_layers(model) == blocks(model)
    if is_converted and _trainer_saves_experts(model):
        stock = functools.partial(type(trainer).save_model, trainer)
        vars(trainer)["save_model"] = functools.partial(_save_whole_model, trainer, stock)


def refuse_unsavable(model: nn.Module) -> None:
    """Raise now if Trainer would fail to save the model once it has trained it."""
    if not isinstance(model, PreTrainedModel) and _trainer_saves_experts(model):
        raise ValueError(
            f"Trainer could not save this {type(model).__name__}, which wraps a converted model. Tune adapters, or "
            "use one of transformers' own classes, such as AutoModelForSequenceClassification for a reward model."
        )


def refuse_vllm(model: nn.Module, args: Any) -> None:
    if getattr(args, "use_vllm", False) and _ep_sizes(model):
        raise ValueError("With use_vllm, the trainer would send vLLM only one rank's experts. Turn use_vllm off.")


def _refuse_reference_sync(trainer: Any, model: nn.Module) -> None:
    """Raise if the trainer would move a reference model towards `model`, and miss some of its experts."""
    causes = ["sync_ref_model"] if getattr(trainer.args, "sync_ref_model", False) else []
    for callback in trainer.callback_handler.callbacks:
        if any(kind.__name__ in _SYNCING_CALLBACKS for kind in type(callback).__mro__):
            causes.append(type(callback).__name__)
    if not causes or not _ep_sizes(model):
        return
    if is_partitioned(model):
        raise ValueError(
            f"Under ZeRO-3, {causes[0]} writes the reference model on rank 0 alone, so it would update only rank 0's "
            "experts. Use ZeRO stage 2, set moe_npu.ep_size to 1, or turn it off."
        )
    if (reference := getattr(trainer, "ref_model", None)) is not None and _ep_sizes(reference) != _ep_sizes(model):
        raise ValueError(
            f"{causes[0]} copies weight by weight, but the reference model's experts are not sharded as the policy's "
            "are. Call hf.enable before the trainer is made, or pass a ref_model from hf.from_pretrained."
        )


def _ep_sizes(model: nn.Module) -> list[int]:
    """The `ep_size` of each layer whose experts are sharded."""
    return [layer.ep_size for layer in moe_layers(model).values() if layer.ep_size > 1]


def _trainer_saves_experts(model: nn.Module) -> bool:
    """Whether Trainer would write converted experts. It writes only the adapters, or a value head, if there are any."""
    if not streamed_blocks(model) or getattr(model, "peft_config", None):
        return False
    return not sharded_by_key(model).keys().isdisjoint(model.state_dict())


def _save_whole_model(
    trainer: Any, stock: Callable[..., None], output_dir: str | None = None, _internal_call: bool = False
) -> None:
    if not _internal_call:
        roll_call("trainer.save_model", "Call it, or ds_moe_npu.hf.save_pretrained, on all ranks")
    save_pretrained(trainer.model, trainer.args.output_dir if output_dir is None else output_dir)
    # Trainer still writes the tokenizer and its arguments.
    with (
        replaced(trainer.model, "save_pretrained", lambda *_, **__: None),
        replaced(trainer.accelerator, "get_state_dict", lambda *_, **__: {}),
    ):
        stock(output_dir, _internal_call)
