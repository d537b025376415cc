"""Turning the stock `MoE` layers of an existing model into `NPUMoE`, and sharding Hugging Face experts."""

from typing import TypeVar

from deepspeed.moe.experts import Experts
from deepspeed.moe.layer import MoE
from deepspeed.moe.sharded_moe import MOELayer, TopKGate
from torch import nn

from ds_moe_npu.config import MOE_ARGUMENTS, RUNTIME_KEYS, ConfigLike, MoEConfig, load_section
from ds_moe_npu.experts.hf_interface import is_from_transformers
from ds_moe_npu.experts.tags import tag
from ds_moe_npu.layer import NPUMoE

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, config: ConfigLike) -> Model:
    """Make every `MoE` layer of `model` an `NPUMoE`, in place, and apply the `moe_npu` section to all of them.

    Experts that use transformers' experts interface shrink to this rank's shard. All modules and Parameters stay the
    same objects, so hooks and an existing optimizer keep working. If anything is refused, nothing has been changed.

    Args:
        model: any module, or a layer itself.
        config: the ds_config, as anything that `MoEConfig.load` takes.
    """
    layers = {path: m for path, m in model.named_modules() if isinstance(m, MoE) and not is_from_transformers(m)}
    # One that has been given another `MOELayer` has no settings left.
    layers = {
        path: m for path, m in layers.items() if not isinstance(m, NPUMoE) or hasattr(m.deepspeed_moe, "dispatcher")
    }
    section = load_section(config, MOE_ARGUMENTS if layers else ())
    planned = [(path, layer, *_settings(path, layer, section)) for path, layer in layers.items()]
    if any(is_from_transformers(module) for module in model.modules()):
        from ds_moe_npu.huggingface.convert import convert_experts  # transformers is optional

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
    has_experts = any(isinstance(module, MoE) or is_from_transformers(module) for module in model.modules())
    return has_experts or hasattr(model, "forward_funcs")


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
