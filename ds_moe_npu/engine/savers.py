"""Keeping other libraries from saving one rank's experts as the whole model.

Their functions write whatever `state_dict()` gives, and have no hook. So each is wrapped in its class, for the whole
process, and does as before for any other model. No library is imported for that. LoRA's sharded factors are gathered
for them, and anything else that is sharded is refused.
"""

import contextlib
import functools
import inspect
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import deepspeed
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import nn

from ds_moe_npu.checkpoint.names import ExpertKey
from ds_moe_npu.checkpoint.together import together
from ds_moe_npu.dispatch import dispatchers
from ds_moe_npu.engine import shards
from ds_moe_npu.intercept import replaced
from ds_moe_npu.log import warn_once
from ds_moe_npu.private import TORCH, TRANSFORMERS

Arguments = dict[str, Any]
ROLL_CALL_S = 20.0
_gathered_by_trainer: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()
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


def roll_call(saver: str, cure: str) -> None:
    """Raise on rank 0 unless the other ranks call this too. Scripts often save on rank 0 alone, which would hang."""
    deepspeed.init_distributed(verbose=False)
    store, key, others = TORCH.get("_get_default_store")(), "ds_moe_npu/save_model", dist.get_world_size() - 1
    if dist.get_rank() > 0:
        store.add(key, 1)
        return
    deadline = time.monotonic() + ROLL_CALL_S
    while store.add(key, 0) < others:
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"{saver} needs the other ranks' experts, but they have not called it within {ROLL_CALL_S:g} s. "
                f"{cure}. Nothing has been written."
            )
        time.sleep(0.05)
    store.add(key, -others)


def _share(model: nn.Module, keys: Iterable[str] | None = None) -> str | None:
    layers = {f"{path}.".removeprefix("."): layer for path, layer in model.named_modules() if isinstance(layer, MoE)}
    if not (split := [layer.num_experts for layer in layers.values() if layer.ep_size > 1]):
        return None
    keys = model.state_dict() if keys is None else keys
    if found := _stack_shards(model, keys):
        return f"only rank 0's {len(found[0].shard.held)} of {found[0].shard.experts} experts"
    if shards.stray_marks(keys, shards.sharded_by_key(model)):
        return "only rank 0's experts"
    numbers = defaultdict(set)
    for key in filter(None, map(ExpertKey.parse, keys)):
        numbers[key.layer].add(key.number)
    for prefix, present in numbers.items():
        # Wrappers change a layer's name.
        layer = layers.get(prefix) or next((each for path, each in layers.items() if prefix.endswith(f".{path}")), None)
        count = min(split) if layer is None else layer.num_experts
        if len(present) < count and (layer is None or layer.ep_size > 1):
            return f"only rank 0's {len(present)} of {count} experts"
    return None


def _stack_shards(model: nn.Module, keys: Iterable[str]) -> list[shards.ShardedWeight]:
    """The sharded weights among `keys`. If that is a state dict, those that it has whole do not count."""
    state = keys if isinstance(keys, Mapping) else dict.fromkeys(keys)
    return [
        weight
        for name, weight in shards.sharded_by_key(model).items()
        if weight.shard.ep_size > 1 and name in state and getattr(state[name], "shape", None) != weight.whole_shape
    ]


def _wrapped(stock: Callable[..., Any], wrapper: Callable[[Callable[..., Any], Arguments], Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = kwargs | signature.bind(*args, **kwargs).arguments
        return wrapper(lambda **changes: stock(*args, **kwargs | changes), given)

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


def _save_pretrained(save: Callable[..., Any], given: Arguments, *, adapters: bool = False) -> Any:
    model, state = given["self"], given.get("state_dict")
    if not _is_ours(model):
        return save()
    if adapters and shards.has_sharded_adapters(model):
        has_factors = state is None or any(weight.is_factor for weight in _stack_shards(model, state))
        if has_factors or shards.stray_marks(state or (), shards.sharded_by_key(model)):
            return _save_gathered_adapters(save, model, state)
    elif _share(model, state):
        refuse_share("save_pretrained", model, _adapter_keys(model) if adapters else state)
    return save()


def _save_gathered_adapters(save: Callable[..., Any], model: nn.Module, state: Any) -> Any:
    """All ranks call this, and rank 0 writes. It can do so alone if Trainer has just gathered the same values."""
    stamp, expected, whole = _gathered_by_trainer.get(model, (None, None, None))
    if stamp and stamp() == expected:
        return save(state_dict=whole) if dist.get_rank() == 0 else None
    roll_call("Saving an adapter", "Call model.save_pretrained(path) on all ranks, and rank 0 will write it")
    whole = shards.whole_adapters(model, state)
    with together("save the adapter"):
        if dist.get_rank() == 0:
            save(state_dict=whole)


def _save_transformer(save: Callable[..., Any], given: Arguments) -> Any:
    model = given["self"]
    return _save_pretrained(save, given, adapters=_is_ours(model) and TRANSFORMERS.get("_hf_peft_config_loaded", model))


def _save_accelerated(save: Callable[..., Any], given: Arguments) -> Any:
    if _is_ours(model := given["model"]):
        refuse_share("accelerator.save_model", model)
    return save()


def _save_trained(save: Callable[[], Any], given: Arguments) -> Any:
    """Trainer's `save_model`. A periodic checkpoint may go without the model, as DeepSpeed's files have it too."""
    trainer = given["self"]
    model = trainer.model
    if _is_ours(model) and shards.has_sharded_adapters(model):
        _gather_wrapped_adapters(trainer, bool(given.get("_internal_call")))
    if _is_ours(model) and shards.has_sharded_adapters(model) and hasattr(model, "save_pretrained"):
        return _save_trained_adapters(save, trainer, bool(given.get("_internal_call")))
    # A converted model's own method decides for itself.
    if not _is_ours(model) or "save_pretrained" in vars(model) or not _share(model):
        return save()
    keys = _adapter_keys(model) if hasattr(model, "save_pretrained") else None
    resumable = given.get("_internal_call") and trainer.is_deepspeed_enabled and not trainer.args.save_only_model
    if resumable and (share := _share(model, keys)):
        return warn_once(f"Trainer's checkpoints get only DeepSpeed's files: its own would have {share}. {_CURE}")
    refuse_share("trainer.save_model", model, keys)
    return save()


def _gather_wrapped_adapters(trainer: Any, is_periodic: bool) -> None:
    """Under a value head, Trainer writes only the head. LLaMA-Factory then saves the adapters from rank 0 alone."""
    inner = next((module for module in trainer.model.modules() if hasattr(type(module), "get_base_model")), None)
    if inner is None or inner is trainer.model:
        return
    if not is_periodic:
        roll_call("trainer.save_model", "Call it on all ranks")
    owner, model = weakref.ref(trainer), weakref.ref(inner)

    def stamp() -> object:
        """It changes on all ranks with each step, and when adapters are loaded or added."""
        factors = shards.sharded_weights(model() or nn.Module()).values()
        state = getattr(owner(), "state", None)
        return (
            id(state),
            getattr(state, "global_step", None),
            [TORCH.get("_version", weight.parameter) for weight in factors],
        )

    _gathered_by_trainer[inner] = stamp, stamp(), shards.whole_adapters(inner)


def _save_trained_adapters(save: Callable[[], Any], trainer: Any, is_periodic: bool) -> Any:
    """All ranks gather the adapters, in place of the state dict that Trainer would take from the engine."""
    if not is_periodic:
        roll_call("trainer.save_model", "Call it on all ranks")
    whole = shards.whole_adapters(trainer.model)
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(trainer.accelerator, "get_state_dict", lambda *_, **__: whole))
        if engine := getattr(trainer, "deepspeed", None):
            stack.enter_context(replaced(engine, "_zero3_consolidated_16bit_state_dict", lambda *_, **__: whole))
        if dist.get_rank() > 0:  # Under save_on_each_node, other ranks would write too.
            stack.enter_context(replaced(trainer.model, "save_pretrained", lambda *_, **__: None))
        return save()


_SAVERS: dict[tuple[str, str, str], Callable[..., Any]] = {
    ("accelerate.accelerator", "Accelerator", "save_model"): _save_accelerated,
    ("huggingface_hub.hub_mixin", "ModelHubMixin", "save_pretrained"): _save_pretrained,
    ("peft.peft_model", "PeftModel", "save_pretrained"): functools.partial(_save_pretrained, adapters=True),
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"): _save_transformer,
    ("transformers.trainer", "Trainer", "save_model"): _save_trained,
}
