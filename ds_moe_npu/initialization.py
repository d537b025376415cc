"""`deepspeed.initialize`, for a model whose MoE layers are to be ours."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import deepspeed

from ds_moe_npu.config import read_ds_config
from ds_moe_npu.conversion import convert
from ds_moe_npu.engine import confirm_all_stages, take_part
from ds_moe_npu.engine.optimizer import as_groups, moe_groups
from ds_moe_npu.engine.shards import sharded_weights

_ARGUMENTS = ("deepspeed_config", "deepscale_config")


def initialize(*positional: Any, **keywords: Any) -> tuple[Any, Any, Any, Any]:
    """Takes the arguments of `deepspeed.initialize` and returns its results.

    It first converts the model. The ds_config may be a dict, a path, JSON text or base64.
    """
    return initialize_with(deepspeed.initialize, positional, keywords)


def initialize_with(
    stock: Callable[..., Any],
    positional: Sequence[Any],
    keywords: Mapping[str, Any],
    amend: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> tuple[Any, Any, Any, Any]:
    """`initialize` around `stock`, which is DeepSpeed's. `amend` turns the caller's ds_config into the one to use."""
    call = inspect.signature(stock).bind(*positional, **keywords).arguments
    if call.get("model") is None:
        raise ValueError("initialize needs a model.")
    args = call.get("args")
    in_args = {name: value for name in _ARGUMENTS if (value := getattr(args, name, None)) is not None}
    sources = call.get("config"), call.pop("config_params", None), *in_args.values()
    config = call["config"] = amend(_read_one(*sources))
    model = convert(call["model"], config)
    confirm_all_stages()

    # Under ZeRO, a function that builds the optimizer is given the finished groups.
    optimizer, parameters = call.get("optimizer"), call.get("model_parameters")
    if ("optimizer" in config) if optimizer is None else callable(optimizer) and _zero_stage(config):
        if parameters is None:
            # Frozen stacks would decide where the experts' groups are cut, and `reshard` cannot know of them.
            frozen = {each.parameter for each in sharded_weights(model).values() if not each.parameter.requires_grad}
            parameters = [each for each in model.parameters() if each not in frozen or not _zero_stage(config)]
        call["model_parameters"] = as_groups(parameters) if _zero_stage(config) == 3 else moe_groups(parameters)
    # DeepSpeed refuses a config in two places. It writes to `args`, so that has to be the user's own object.
    try:
        for name in in_args:
            setattr(args, name, None)
        results = stock(**call)
    finally:
        for name, value in in_args.items():
            setattr(args, name, value)
    take_part(results[0])  # in case no layer has found the engine
    return results


def _zero_stage(config: dict[str, Any]) -> int:
    zero = config.get("zero_optimization")
    return int(zero.get("stage", 0) if isinstance(zero, dict) else bool(zero))


def _read_one(*sources: Any) -> dict[str, Any]:
    given = [source for source in sources if source is not None]
    if len(given) != 1:
        raise ValueError(f"initialize needs one ds_config, as config= or args.deepspeed_config, but got {len(given)}.")
    return read_ds_config(given[0])
