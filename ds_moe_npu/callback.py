"""Our part in transformers' Trainer."""

from typing import Any

from transformers import Trainer, TrainerCallback

from ds_moe_npu.config import read_ds_config
from ds_moe_npu.conversion import convert
from ds_moe_npu.dispatch import dispatchers
from ds_moe_npu.engine import report_every
from ds_moe_npu.huggingface.trainer import refuse_reference_sync, refuse_vllm, replace_save_model
from ds_moe_npu.intercept import calling


class MoECallback(TrainerCallback):
    """Gives Trainer what `initialize` gives a hand-written loop. Pass it in `Trainer(callbacks=[...])`.

    It converts the model with the `moe_npu` section of Trainer's ds_config, moves balancing biases and reports the
    routing statistics after optimizer steps, and makes checkpoints and `save_model` write every expert.
    """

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
        refuse_reference_sync(trainer, model)
        # accelerate has overwritten the engine's steps_per_print with infinity.
        interval = read_ds_config(args.deepspeed or {}).get("steps_per_print") or state.logging_steps
        report_every(trainer.model_wrapped, interval)
        replace_save_model(trainer, model)


def ds_config_of(args: Any) -> dict[str, Any]:
    if args.deepspeed_plugin is None:
        raise ValueError("MoECallback needs DeepSpeed. Set TrainingArguments(deepspeed=<your ds_config>).")
    return args.deepspeed_plugin.deepspeed_config
