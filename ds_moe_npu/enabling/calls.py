"""What the wrapped calls do. Each takes the enabled ds_config, the library's own function, and its arguments.

transformers is imported only by the calls that come from it.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ds_moe_npu.api import convert, initialize_with, is_convertible
from ds_moe_npu.config import MOE_ARGUMENTS, SECTION, MoEConfig, load_section, read_ds_config
from ds_moe_npu.dispatch import dispatchers
from ds_moe_npu.enabling import config_from_run, confirm_to_run
from ds_moe_npu.engine.config_validation import engine_config
from ds_moe_npu.engine.parallelism import expert_groups
from ds_moe_npu.engine.shards import moe_layers
from ds_moe_npu.utils.lazy_names import start_back_end
from ds_moe_npu.utils.log import inform_once, warn_once
from ds_moe_npu.utils.patching import calling
from ds_moe_npu.utils.private import DEEPSPEED

_converted = False

start_back_end()


def from_pretrained(config: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from transformers.integrations import deepspeed_config

    from ds_moe_npu.hf.load import load

    config = _with_section(config, deepspeed_config())
    result = load(functools.partial(stock, *args, **kwargs), config, under_run=bool(config_from_run()))
    _report(result[0] if isinstance(result, tuple) else result)
    return result


def trainer(config: Any, stock: Callable[..., None], self: Any, /, *args: Any, **kwargs: Any) -> None:
    from ds_moe_npu.hf.trainer import MoECallback, ds_config_of, refuse_unsavable, refuse_vllm

    stock(self, *args, **kwargs)
    if not is_convertible(self.model):
        return
    if self.args.deepspeed_plugin is None:
        raise ValueError(
            f"ds_moe_npu is enabled, but this Trainer does not use DeepSpeed, which {type(self.model).__name__}'s "
            "experts need. Set the `deepspeed` option to a ds_config."
        )
    convert(self.model, _with_section(config, ds_config_of(self.args)))
    _report(self.model)
    if not any(isinstance(callback, MoECallback) for callback in self.callback_handler.callbacks):
        refuse_unsavable(self.model)
        refuse_vllm(self.model, self.args)
        self.add_callback(MoECallback())


def train(config: Any, stock: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_convertible(self.model):
        tools_own = getattr(self.args.deepspeed_plugin, "deepspeed_config", None)
        _require_conversion(_with_section(config, tools_own), self.model)
    return stock(self, *args, **kwargs)


def initialize(config: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    model = inspect.signature(stock).bind(*args, **kwargs).arguments.get("model")
    if isinstance(model, nn.Module) and is_convertible(model):
        results = initialize_with(stock, args, kwargs, lambda own: _with_section(config, own))
    else:
        results = stock(*args, **kwargs)
    engine = results[0]
    _report(engine)
    # Each of OpenRLHF's Ray actors has a process of its own. Only the policy's has `vllm_engines`, which may be None.
    launcher = sys.modules.get("openrlhf.trainer.ray.launcher")
    actor = launcher and calling(launcher.BaseModelActor)
    if getattr(actor, "vllm_engines", None) and any(layer.ep_size > 1 for layer in moe_layers(engine).values()):
        raise ValueError("OpenRLHF would send vLLM only one rank's experts. Set moe_npu.ep_size to 1 for its PPO.")
    is_policy_elsewhere = actor is not None and not hasattr(actor, "vllm_engines")
    if not (_converted or expert_groups(engine) or is_policy_elsewhere):
        _check_at_each_step(_with_section(config, engine_config(engine)), engine)
    return results


def _check_at_each_step(config: Any, engine: Any) -> None:
    """Put the check off until the engine trains, since a dense critic or reward model may start before the policy."""
    stock = DEEPSPEED.get("_take_model_step", engine)

    def step(*args: Any, **kwargs: Any) -> Any:
        _require_conversion(config, engine.module)
        return stock(*args, **kwargs)

    DEEPSPEED.set("_take_model_step", engine, step)


def _with_section(enabled: Any, own: dict[str, Any] | None) -> Any:
    """The tool's `own` ds_config, such as ms-swift's `zero2`, with those keys of the enabled section that it lacks."""
    if own is None:
        return enabled
    sections: list[Any] = [
        {} if each.get(SECTION) is None else each[SECTION] for each in (read_ds_config(enabled), own)
    ]
    ours, theirs = (MoEConfig.parse(section).model_dump(exclude_unset=True) for section in sections)
    for key in (key for key in theirs if theirs[key] != ours.get(key, theirs[key])):
        inform_once(f"the tool's ds_config has {SECTION}.{key}={theirs[key]!r}, which overrides {ours[key]!r}")
    return own | {SECTION: ours | theirs}


def _report(model: nn.Module) -> None:
    global _converted
    if not (layers := [dispatcher.settings for _, _, dispatcher in dispatchers(model)]):
        return
    _converted = True
    confirm_to_run()
    # The line does not name the model, so it is logged once, however the model is wrapped later.
    counts = dict.fromkeys(f"{each.num_experts // each.ep_size} of {each.num_experts}" for each in layers)
    inform_once(f"converted {len(layers)} MoE layers: each rank holds {' or '.join(counts)} experts")


def _require_conversion(config: Any, model: nn.Module) -> None:
    """Raise if `model` is about to be trained and this process has converted nothing. At `ep_size` 1, only warn."""
    if _converted:
        return
    problem = (
        f"nothing was converted: {type(model).__name__} has neither DeepSpeed's MoE layers, nor experts that use "
        "transformers' experts interface"
    )
    if (ep_size := load_section(config, MOE_ARGUMENTS).ep_size) > 1:
        raise ValueError(
            f"moe_npu.ep_size is {ep_size}, but {problem}. If it has experts, a newer transformers may support "
            "them. To train it as it is, set ep_size to 1."
        )
    if os.environ.get("RANK", "0") == "0":
        warn_once(f"{problem}. It trains as it would without us.")
