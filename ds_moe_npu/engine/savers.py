"""Keeping other libraries from saving one rank's experts as the whole model.

Their functions write whatever `state_dict()` gives, and have no hook. So each is wrapped in its class, for the whole
process, and does as before for any other model. No library is imported for that.
"""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from deepspeed.moe.layer import MoE
from torch import nn

from ds_moe_npu.checkpoint.names import ExpertKey
from ds_moe_npu.dispatch import dispatchers
from ds_moe_npu.engine.optimizer import is_converted
from ds_moe_npu.log import warn_once
from ds_moe_npu.private import TRANSFORMERS

Arguments = dict[str, Any]
_GUARDED = "_moe_npu_guarded"
_WHOLE = "call ds_moe_npu.hf.save_pretrained(model, path) on all ranks"
_CURE = (
    f"Call engine.save_checkpoint(DIR) and run `ds_moe_npu export DIR OUT_DIR` or, for a Hugging Face model, {_WHOLE}."
)


def guard() -> None:
    """Wrap the savers of the libraries that have been imported by now."""
    for (module, owner, name), wrapper in _SAVERS.items():
        kind = vars(sys.modules[module]).get(owner) if module in sys.modules else None
        if (stock := getattr(kind, name, None)) and not hasattr(stock, _GUARDED):
            setattr(kind, name, _wrapped(stock, wrapper))


def refuse_share(saver: str, model: nn.Module, keys: Iterable[str] | None = None) -> None:
    """Raise if these keys, by default those of the model's state dict, have only some of a layer's experts."""
    if share := _share(model, keys):
        raise RuntimeError(f"{saver} would write {share}. {_CURE} Nothing has been written.")


def _share(model: nn.Module, keys: Iterable[str] | None = None) -> str | None:
    layers = {f"{path}.".removeprefix("."): layer for path, layer in model.named_modules() if isinstance(layer, MoE)}
    if not (split := [layer.num_experts for layer in layers.values() if layer.ep_size > 1]):
        return None
    numbers = defaultdict(set)
    for key in filter(None, map(ExpertKey.parse, model.state_dict() if keys is None else keys)):
        numbers[key.layer].add(key.number)
    for prefix, present in numbers.items():
        # Wrappers change a layer's name.
        layer = layers.get(prefix) or next((each for path, each in layers.items() if prefix.endswith(f".{path}")), None)
        count = min(split) if layer is None else layer.num_experts
        if len(present) < count and (layer is None or layer.ep_size > 1):
            return f"only rank 0's {len(present)} of {count} experts"
    return None


def _wrapped(stock: Callable[..., Any], wrapper: Callable[[Callable[[], Any], Arguments], Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = kwargs | signature.bind(*args, **kwargs).arguments
        return wrapper(lambda: stock(*args, **kwargs), given)

    setattr(call, _GUARDED, True)
    return call


def _is_ours(model: object) -> bool:
    return isinstance(model, nn.Module) and any(dispatchers(model))


def _adapter_keys(model: Any) -> list[str] | None:
    """If the model has PEFT's adapters, `save_pretrained` writes only these."""
    if not (adapters := getattr(model, "peft_config", None)):
        return None
    select = functools.partial(sys.modules["peft"].get_peft_model_state_dict, model, save_embedding_layers=False)
    return [key for name in adapters for key in select(adapter_name=name)]


def _save_pretrained(save: Callable[[], Any], given: Arguments, *, adapters: bool = False) -> Any:
    model, state = given["self"], given.get("state_dict")
    if _is_ours(model) and _share(model, state):
        refuse_share("save_pretrained", model, _adapter_keys(model) if adapters else state)
    return save()


def _save_transformer(save: Callable[[], Any], given: Arguments) -> Any:
    """Even with all experts on each rank, transformers would not find converted ones under their present names."""
    model, state = given["self"], given.get("state_dict")
    if not _is_ours(model):
        return save()
    adapters = TRANSFORMERS.get("_hf_peft_config_loaded", model)
    converted = tuple(f"{path}." for path, module in model.named_modules() if is_converted(module))
    keys = () if adapters or not converted else model.state_dict() if state is None else state
    if any(key.startswith(converted) and ExpertKey.parse(key) for key in keys):
        raise RuntimeError(f"save_pretrained cannot write converted experts, so {_WHOLE}. Nothing has been written.")
    return _save_pretrained(save, given, adapters=adapters)


def _save_accelerated(save: Callable[[], Any], given: Arguments) -> Any:
    if _is_ours(model := given["model"]):
        refuse_share("accelerator.save_model", model)
        if any(map(is_converted, model.modules())):
            warn_once(f"transformers cannot open the experts that accelerator.save_model writes. For that, {_WHOLE}.")
    return save()


def _save_trained(save: Callable[[], Any], given: Arguments) -> Any:
    """Without `MoECallback`. A periodic checkpoint can do without the model, as it has DeepSpeed's files too."""
    trainer = given["self"]
    model = trainer.model
    # A converted model's own method decides for itself.
    if not _is_ours(model) or "save_pretrained" in vars(model) or not _share(model):
        return save()
    keys = _adapter_keys(model) if hasattr(model, "save_pretrained") else None
    resumable = given.get("_internal_call") and trainer.is_deepspeed_enabled and not trainer.args.save_only_model
    if resumable and (share := _share(model, keys)):
        return warn_once(f"Trainer's checkpoints get only DeepSpeed's files: its own would have {share}. {_CURE}")
    refuse_share("trainer.save_model", model, keys)
    return save()


_SAVERS: dict[tuple[str, str, str], Callable[..., Any]] = {
    ("accelerate.accelerator", "Accelerator", "save_model"): _save_accelerated,
    ("huggingface_hub.hub_mixin", "ModelHubMixin", "save_pretrained"): _save_pretrained,
    ("peft.peft_model", "PeftModel", "save_pretrained"): functools.partial(_save_pretrained, adapters=True),
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"): _save_transformer,
    ("transformers.trainer", "Trainer", "save_model"): _save_trained,
}
