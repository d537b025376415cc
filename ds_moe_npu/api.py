"""The public functions that take a whole model: `convert`, `initialize` and `explain`."""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import deepspeed
from deepspeed import DeepSpeedEngine
from deepspeed.moe.experts import Experts
from deepspeed.moe.layer import MoE
from deepspeed.moe.sharded_moe import MOELayer, TopKGate
from torch import nn

from ds_moe_npu.config import MOE_ARGUMENTS, RUNTIME_KEYS, ConfigLike, MoEConfig, load_section, read_ds_config
from ds_moe_npu.engine.attach import attach_engine, confirm_all_stages
from ds_moe_npu.engine.config_validation import require_adapter
from ds_moe_npu.engine.optimizer import as_groups, moe_groups
from ds_moe_npu.engine.shards import moe_layers, sharded_weights
from ds_moe_npu.experts.module import is_from_transformers, tag
from ds_moe_npu.layer import NPUMoE

Model = TypeVar("Model", bound=nn.Module)
_CONFIG_ARGUMENTS = ("deepspeed_config", "deepscale_config")


def convert(model: Model, config: ConfigLike) -> Model:
    """Make every `MoE` layer of `model` an `NPUMoE`, in place, and apply the `moe_npu` section to all of them.

    Experts that use transformers' experts interface shrink to this rank's shard. All modules and Parameters stay the
    same objects, so hooks and an existing optimizer keep working. If anything is refused, nothing has been changed.

    Args:
        model: any module, or a layer itself.
        config: the ds_config, as anything that `MoEConfig.load` takes.
    """
    layers = {path: layer for path, layer in moe_layers(model).items() if _takes_section(layer)}
    section = load_section(config, MOE_ARGUMENTS if layers else ())
    planned = [(path, layer, *_settings(path, layer, section)) for path, layer in layers.items()]
    if any(is_from_transformers(module) for module in model.modules()):
        from ds_moe_npu.hf.convert import convert_experts  # transformers is optional

        convert_experts(model, config, alone=not layers)
    elif not is_convertible(model):
        raise ValueError(
            f"{type(model).__name__} has no MoE layer to convert: neither DeepSpeed's MoE, nor experts that use "
            "transformers' experts interface."
        )
    for path, layer, settings, explicit in planned:
        if isinstance(layer, NPUMoE):
            layer.configure(settings)
        else:
            layer.__class__ = NPUMoE
            layer.adopt(settings, explicit)
        tag(layer.deepspeed_moe.experts, layer.expert_group_name)
        if path:
            layer.deepspeed_moe.dispatcher.label = f"MoE layer {path!r}"
    return model


def is_convertible(model: nn.Module) -> bool:
    """Whether the model has experts, or is a stage of a pipeline, whose other stages may have some."""
    return _has_experts(model) or hasattr(model, "forward_funcs")


def _has_experts(model: nn.Module) -> bool:
    return any(isinstance(module, MoE) or is_from_transformers(module) for module in model.modules())


def _takes_section(layer: MoE) -> bool:
    """True for a stock layer, and for an `NPUMoE` unless its `deepspeed_moe`, which has the settings, was replaced."""
    if isinstance(layer, NPUMoE):
        return hasattr(layer.deepspeed_moe, "dispatcher")
    return not is_from_transformers(layer)


def _settings(path: str, layer: MoE, section: MoEConfig) -> tuple[MoEConfig, frozenset[str]]:
    """The layer's settings with the section applied, and the keys that the layer has set for itself."""
    if isinstance(layer, NPUMoE):
        current, explicit = layer.deepspeed_moe.dispatcher.settings, layer.own_keys
    else:
        current, explicit = _read_stock(path, layer)
    given = section.given()
    for key, value in given.items():
        if key not in (*RUNTIME_KEYS, *explicit, "use_tutel") and value != getattr(current, key):
            raise ValueError(
                f"moe_npu.{key} is {value!r}, but the layer {path!r} is already built with {getattr(current, key)!r}. "
                "Build it as NPUMoE(..., config=config), or remove the key."
            )
    own = {key: value for key, value in current.given().items() if key in explicit or key not in given}
    return section.for_layer(own), explicit


def _read_stock(path: str, layer: MoE) -> tuple[MoEConfig, frozenset[str]]:
    """A stock layer's arguments. Those that differ from the default must have been passed on purpose."""
    routed = layer.deepspeed_moe
    for part, stock in ((layer, MoE), (routed, MOELayer), (routed.gate, TopKGate), (routed.experts, Experts)):
        if type(part) is not stock and not (stock is TopKGate and isinstance(part, TopKGate)):
            raise TypeError(
                f"The layer {path!r} has a {type(part).__name__} in place of DeepSpeed's {stock.__name__}, whose "
                "behaviour a conversion would lose. Derive the layer from NPUMoE instead."
            )
    values = {**vars(routed), **vars(routed.gate), **vars(layer), "hidden_size": routed.gate.wg.in_features}
    defaults = MoEConfig()
    passed = {key: values[key] for key in MOE_ARGUMENTS if values[key] != getattr(defaults, key)}
    return defaults.for_layer(passed), frozenset([*passed, "intermediate_size"])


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
    in_args = {name: value for name in _CONFIG_ARGUMENTS if (value := getattr(args, name, None)) is not None}
    sources = call.get("config"), call.pop("config_params", None), *in_args.values()
    config = call["config"] = amend(_read_one(*sources))
    optimizer, parameters = call.get("optimizer"), call.get("model_parameters")
    will_pack = (
        any(map(is_from_transformers, call["model"].modules())) and load_section(config, MOE_ARGUMENTS).expert_bits
    )
    if will_pack and (optimizer is not None or "optimizer" in config):
        require_adapter(call["model"])  # The engine checks this too, but packing cannot be undone.
    model = convert(call["model"], config)
    confirm_all_stages()

    # Under ZeRO, a function that builds the optimizer is given the finished groups.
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
    attach_engine(results[0])  # in case no layer has found the engine
    return results


def _zero_stage(config: dict[str, Any]) -> int:
    zero = config.get("zero_optimization")
    return int(zero.get("stage", 0) if isinstance(zero, dict) else bool(zero))


def _read_one(*sources: Any) -> dict[str, Any]:
    given = [source for source in sources if source is not None]
    if len(given) != 1:
        raise ValueError(f"initialize needs one ds_config, as config= or args.deepspeed_config, but got {len(given)}.")
    return read_ds_config(given[0])


def explain(model: nn.Module) -> str:
    """For every MoE layer, by its name: which back end, expert path and schedule run, and why no faster one does.

    A layer that does not run on ds_moe_npu is listed with the way to change that. No other rank is needed.

    Args:
        model: any module, or its engine.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain takes a model or its engine, not {type(model).__name__}.")
    if isinstance(model, DeepSpeedEngine):
        model = model.module
    entries = [
        f"{path or type(module).__name__}\n{textwrap.indent(text, '  ')}"
        for path, module in model.named_modules()
        if (text := _explain_layer(model, path, module))
    ]
    return "\n".join(entries) or f"{type(model).__name__} has no MoE layer."


def _explain_layer(model: nn.Module, path: str, module: nn.Module) -> str | None:
    """What `explain` says of this module, or None if it is no MoE layer."""
    if isinstance(module, NPUMoE):
        return module.explain()
    if is_from_transformers(module):
        from ds_moe_npu.hf.convert import explain_experts  # transformers is optional

        return explain_experts(model, module)
    if isinstance(module, MoE):
        return "not on ds_moe_npu: it is DeepSpeed's MoE. Call ds_moe_npu.convert, or use ds_moe_npu.initialize."
    if "experts" in module._modules and not path.endswith("deepspeed_moe") and not _has_experts(module):
        return (
            f"not on ds_moe_npu: {type(module).__name__} cannot be converted. Build the layer as an NPUMoE, or use a "
            "model class with transformers' experts interface."
        )
    return None
