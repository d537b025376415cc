"""`deepspeed.initialize`, for a model whose MoE layers are to be ours."""

import inspect
from typing import Any

import deepspeed
import torch

from ds_moe_npu.config import read_ds_config
from ds_moe_npu.conversion import convert
from ds_moe_npu.engine.optimizer import moe_groups, regroup
from ds_moe_npu.engine.steps import watch_steps

_ARGUMENTS = ("deepspeed_config", "deepscale_config")


def initialize(*positional: Any, **keywords: Any) -> tuple[Any, Any, Any, Any]:
    """Takes the arguments of `deepspeed.initialize` and returns its results.

    It first converts the model, and gives the experts the optimizer groups that ZeRO needs. The engine then also moves
    balancing biases and sends routing statistics to its monitor. The ds_config may be a dict, a path, JSON text or
    base64.
    """
    call = inspect.signature(deepspeed.initialize).bind(*positional, **keywords).arguments
    if call.get("model") is None:
        raise ValueError("initialize needs a model.")
    args = call.get("args")
    in_args = {name: value for name in _ARGUMENTS if (value := getattr(args, name, None)) is not None}
    config = call["config"] = _read_one(call.get("config"), call.pop("config_params", None), *in_args.values())
    model = convert(call["model"], config)

    # Without ZeRO, the user's optimizer works as it is, and its groups must stay those of the user's checkpoints.
    optimizer, parameters = call.get("optimizer"), call.get("model_parameters")
    if isinstance(optimizer, torch.optim.Optimizer):
        if _uses_zero(config):
            regroup(optimizer, call.get("lr_scheduler"))
    elif ("optimizer" in config) if optimizer is None else _uses_zero(config):
        call["model_parameters"] = moe_groups(model.parameters() if parameters is None else parameters)
    # DeepSpeed refuses a config in two places. It writes to `args`, so that has to be the user's own object.
    try:
        for name in in_args:
            setattr(args, name, None)
        results = deepspeed.initialize(**call)
    finally:
        for name, value in in_args.items():
            setattr(args, name, value)
    watch_steps(results[0])
    return results


def _uses_zero(config: dict[str, Any]) -> bool:
    zero = config.get("zero_optimization")
    return int(zero.get("stage", 0) if isinstance(zero, dict) else bool(zero)) > 0


def _read_one(*sources: Any) -> dict[str, Any]:
    given = [source for source in sources if source is not None]
    if len(given) != 1:
        raise ValueError(f"initialize needs one ds_config, as config= or args.deepspeed_config, but got {len(given)}.")
    return read_ds_config(given[0])
